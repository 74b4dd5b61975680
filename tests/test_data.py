"""Frames, columns, levels and model matrices."""

import io
from decimal import Decimal

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nestlap.data import Encoder, Levels, as_frame, canonical, numeric
from nestlap.errors import ModelError, ModelWarning


@pytest.fixture(scope="module")
def frame():
    rng, n = np.random.default_rng(0), 200
    columns = {"x": rng.random(n) + 1, "z": rng.normal(size=n), "my x": rng.random(n), "flag": rng.random(n) < 0.5}
    return pd.DataFrame(columns | {"f": rng.choice(list("abc"), n), "g": rng.integers(0, 20, n)})


@pytest.mark.parametrize(
    "text",
    [
        "1",
        "x * f",
        "0 + f:C(g)",
        "C(g) * x + f",
        "f / x + flag",
        "bs(x, df=5) + poly(z, 2):f",
        "bs(x, df=5, include_intercept=True)",
        "C(f, contr.sum) * flag + C(g, Helmert)",
        "C(f, Treatment('b')) + C(g // 5)",
        "C(f, levels=['c', 'b', 'a'])",
        "I(x**2) + np.log(`my x`) + `my x` + {x + z}",
        "scale(x):f + cr(z, df=4) + I(z.abs())",
    ],
)
def test_columns_are_formulaics_and_replay_row_by_row(frame, text):
    encoder, expected = Encoder(text, frame), formulaic.model_matrix(text, frame)
    assert encoder.names == list(expected.columns)
    np.testing.assert_allclose(encoder.matrix, expected.to_numpy(float), atol=1e-12)
    np.testing.assert_allclose(encoder.encode(frame.iloc[[7]]), encoder.matrix[[7]], atol=1e-12)


def test_a_factor_of_many_levels_stays_sparse():
    rows = pd.DataFrame({"f": np.arange(3000) % 500, "x": np.linspace(1, 2, 3000)})
    encoder = Encoder("C(f) * x", rows)
    assert encoder.columns.dense.shape == (3000, 2)
    assert encoder.replay(rows).dummies.nnz == 2 * (3000 - 6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x^2", r"I\(x\*\*2\)"),
        ("I(x^2)", r"\*\*"),
        ("I(x - x.mean())", r"center\(x\)"),
        ("np.cumsum(x)", "cannot be replayed"),
        ("C(pd.qcut(x, 3))", "cannot be replayed"),
        ("log(g)", r"log\(g\) is not finite \(-inf\) in \d+ of the rows"),
        ("local", "no column 'local'.*only from the frame|Unknown column 'local'.*only from the frame"),
        ("I(x * k)", "only from the frame"),
        ("np.maximum(x, local)", "only from the frame"),
        ("lgo(x)", "Unknown function"),
    ],
)
def test_bad_expressions_name_their_cause(frame, text, message):
    with pytest.raises(ModelError, match=message):
        Encoder(text, frame, {"pd": pd, "local": np.ones(len(frame)), "k": 4})


def test_columns_may_share_names_with_functions_and_variables(frame):
    rows = frame.rename(columns={"x": "scale", "f": "C", "z": "I", "my x": "np"})
    encoder = Encoder("scale(scale) + C(C) + I(I * 2) + np.log(np)", rows, {"scale": 3.0, "I": np.eye(2)})
    np.testing.assert_allclose(encoder.matrix, Encoder("scale(x) + f + I(z * 2) + log(`my x`)", frame).matrix)


def test_arithmetic_does_not_overflow_narrow_types():
    rows = pd.DataFrame({"x": np.array([100, 120], dtype=np.int8), "a": [True, True], "b": [True, False]})
    np.testing.assert_array_equal(Encoder("0 + I(x * x) + I(a + b)", rows).matrix, [[10_000, 2], [14_400, 1]])


def test_an_unseen_level_is_named(frame):
    with pytest.raises(ModelError, match="no coefficient for 'q'"):
        Encoder("f", frame).encode(pd.DataFrame({"f": ["a", "q"]}))


@pytest.mark.parametrize(
    "column",
    [
        pd.array([1, None, 3], dtype="Int64"),
        pd.array([1, None, 3], dtype="float64[pyarrow]"),
        np.array([1, None, 3.0], dtype=object),
        np.array([Decimal(1), pd.NA, Decimal(3)], dtype=object),
        [" 1", " ", "3.0"],
        pd.Categorical(["1", "", "3"]),
    ],
)
def test_numbers_in_any_dtype(column):
    np.testing.assert_array_equal(numeric(pd.Series(column)), [1, np.nan, 3])


@pytest.mark.parametrize(
    ("values", "message"),
    [(["1,5", "2,25", "3"], "'1,5'.*decimal=','"), (["1.5", "n/a", "3"], "'n/a'"), ([*"12345678", "9O"], "'9O'")],
)
def test_text_that_is_nearly_numbers_is_no_factor(values, message):
    with pytest.raises(ModelError, match=message):
        Encoder("x", pd.DataFrame({"x": values}))


def test_text_that_may_be_codes():
    assert len(Encoder("x", pd.DataFrame({"x": ["0", "1", "2", "3+"]})).names) == 4
    with pytest.warns(ModelWarning, match="taken as a factor"):
        Encoder("x", pd.DataFrame({"x": ["0", "1", "2"]}))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("y;x\n1,5;2\n2,5;3\n", "sep=';'"),
        ("Survey of 2020,\ny,x\n1,2\n", "title.*skiprows"),
        ("Survey of 2020\ny,x\n1,2\n", "title.*skiprows"),
        ("y, x\n1, 2\n", "' x' has a stray space"),
        ("y,X\n1,2\n", "Did you mean 'X'"),
    ],
)
def test_spreadsheet_faults_are_named(file, message):
    with pytest.raises(ModelError, match=message):
        Encoder("x", pd.read_csv(io.StringIO(file)))


def test_duplicate_names_are_refused_when_read():
    rows = pd.DataFrame([[1, 2, 3]], columns=["x", "x", "z"])
    assert Encoder("z", rows).names == ["Intercept", "z"]
    with pytest.raises(ModelError, match="2 columns named 'x'"):
        Encoder("x", rows)


def test_polars_categories_do_not_depend_on_row_order():
    rows = as_frame(pl.DataFrame({"f": pl.Series(["b", "a"], dtype=pl.Categorical)}))
    assert Encoder("f", rows).names == ["Intercept", "f[T.b]"]


def test_labels_match_across_types_and_stray_spaces():
    levels = Levels(pd.DataFrame({"g": ["1", "2 ", "2", "01"]}))
    assert list(levels.index) == ["01", "1", "2"]
    assert list(levels.locate(pd.DataFrame({"g": [2.0, 9.0, 1.0, 7.0, 9.0]}))) == [2, 4, 1, 3, 4]
    assert list(canonical([1, "1", 1.0, "1.0", 1.5])) == ["1", "1", "1", "1", "1.5"]


PAIRS = st.lists(st.tuples(st.sampled_from(["a", "a:b", "b", ""]).map("p{}".format), st.integers(0, 3)), min_size=1)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(PAIRS, PAIRS)
def test_combinations_are_numbered_in_sorted_order(old, new):
    levels = Levels(pd.DataFrame(old, columns=["a", "b"]))
    order = sorted(set(old)) + sorted(set(new) - set(old))
    assert list(levels.index) == sorted(set(old))
    assert list(levels.codes) == [order.index(pair) for pair in old]
    assert list(levels.locate(pd.DataFrame(new, columns=["a", "b"]))) == [order.index(pair) for pair in new]
