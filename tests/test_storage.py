import dataclasses
import datetime as dt
import enum
import json
import pickle
import subprocess
import sys
import uuid
import zipfile
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from zoneinfo import ZoneInfo

import catalogue
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal
from scipy import stats

import nestlap as nl
from nestlap.results.storage import archive
from nestlap.results.storage.codec import decode, encode
from nestlap.terms.grouped import Grouped

SAVED = Path(__file__).parent / "saved"
DATA = catalogue.frame()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nestlap"


@pytest.fixture(scope="module")
def fit():
    return nl.fit("count ~ x + (1 | g)", DATA, "poisson")


def reloaded(fit, path):
    fit.save(path)
    return nl.load(path)


def assert_same(first, second, newdata=None):
    assert type(first) is type(second)
    assert_frame_equal(first.summary(), second.summary(), check_exact=True)
    assert_frame_equal(first.predict(newdata), second.predict(newdata), check_exact=True)


def edit(path, change):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    document = json.loads(members["nestlap.json"])
    change(document)
    with zipfile.ZipFile(path, "w") as new:
        for name, content in {**members, "nestlap.json": json.dumps(document)}.items():
            new.writestr(name, content)


@pytest.mark.parametrize(
    ("term", "family"),
    [(term, "gaussian") for term in catalogue.TERMS] + [("intercepts", family) for family in catalogue.FAMILIES],
)
def test_every_term_and_family_comes_back(term, family, path):
    fit = catalogue.fit(term, family, mode="laplace")
    loaded = reloaded(fit, path)
    assert_same(fit, loaded, DATA.head(9).assign(g=np.arange(5, 14)))
    assert_frame_equal(fit.hyper(), loaded.hyper(), check_exact=True)


DAYS = pd.date_range("2021-10-30", periods=4, freq="12h")
VALUES = {
    "narrow": np.array([1, 2, 2, 3], dtype=np.uint8),
    "float32": np.array([1.5, np.nan, np.inf, 0], dtype=np.float32),
    "text": pd.Series(["a", None, "é\0", "a"]).array,
    "object text": pd.Series(["a", None, np.nan, "a"], dtype=object),
    "string": pd.array(["a", None, "b", "a"], dtype="string[python]"),
    "arrow string": pd.array(["a", None, "b", "a"], dtype="string[pyarrow]"),
    "mixed": pd.Series([1, 1.0, True, "1"], dtype=object),
    "exotic": pd.Series([Decimal("1.50"), Fraction(1, 3), uuid.UUID(int=5), 2**80], dtype=object),
    "scalars": pd.Series([np.int8(1), np.str_(""), b"\xff", (1, ("a", pd.NA))], dtype=object),
    "moments": pd.Series([DAYS[0], DAYS.tz_localize("Asia/Tokyo")[1], pd.NaT, pd.Period("2020Q1")], dtype=object),
    "clocks": pd.Series(
        [dt.time(1, 2), dt.datetime(2020, 1, 1, tzinfo=dt.UTC), dt.timedelta(1, 2), None], dtype=object
    ),
    "dates": pd.Series(DAYS.date),
    "nullable": pd.array([2**62 + 1, None, 3, 4], dtype="Int64"),
    "nullable float": pd.array([0.5, None, 3, 4], dtype="Float32"),
    "nullable bool": pd.array([True, None, False, True]),
    "arrow": pd.array([1, None, 3, 4], dtype=pd.ArrowDtype(pa.int16())),
    "arrow dates": pd.array(DAYS.date, dtype=pd.ArrowDtype(pa.date32())),
    "categorical": pd.Categorical(["b", None, "a", "b"], ["c", "b", "a"], ordered=True),
    "binned": pd.cut([1, 2, 3, 4], 2),
    "naive": DAYS.as_unit("s"),
    "zoned": DAYS.tz_localize("UTC").tz_convert(ZoneInfo("Europe/Paris")),
    "offset": DAYS.tz_localize(dt.timezone(dt.timedelta(hours=-3))),
    "durations": pd.timedelta_range("1D", periods=4),
    "periods": pd.period_range("2020-01", periods=4, freq="Q-NOV"),
    "sparse": pd.arrays.SparseArray([0, 0, 1, 2]),
    "range": pd.RangeIndex(10, 2, -2),
}


@pytest.mark.parametrize("kind", VALUES)
def test_columns_and_indexes_come_back_exactly(kind):
    values = VALUES[kind]
    index = pd.Index(values, dtype=values.dtype, name=0, tupleize_cols=False)
    for labels in (index, pd.MultiIndex.from_arrays([index, list("wxyz")])):
        frame, arrays = pd.DataFrame({"v": pd.Series(values).reset_index(drop=True)}).set_axis(labels), []
        back = decode(json.loads(json.dumps(encode(frame, arrays), allow_nan=False)), arrays)
        assert_frame_equal(back, frame, check_exact=True, check_index_type=True)
        assert list(map(repr, back["v"])) == list(map(repr, frame["v"]))
        assert not any(array.dtype.hasobject for array in arrays)


def test_awkward_data_priors_and_options_come_back(path):
    days = pd.date_range("2021-03-25", periods=6, tz="Europe/Paris")
    data = DATA.assign(day=days[DATA.t], g=[g or "a" for g in DATA.g], secret="patient")
    data = data.assign(successes=data.successes.astype("Int64").mask(data.x > 2)).set_index(["h", "when"])
    knots = [-0.5, 0.5]  # noqa: F841
    fit = nl.fit(
        "successes ~ x + bs(z, knots=knots, extrapolation='extend') + (1 | g) + ar1(day)",
        data,
        "binomial",
        trials=data.n.to_numpy(),
        priors={"x": stats.norm(0, scale=np.float64(2)), "g.sd": stats.halfcauchy(), "ar1(day).rho": 0.5},
        control=nl.Control(seed=3),
    )
    loaded = reloaded(fit, path)
    assert_same(fit, loaded)
    assert_frame_equal(fit.sample(5), loaded.sample(5), check_exact=True)
    assert b"patient" not in path.read_bytes()
    assert b"patient" not in pickle.dumps(fit)


def test_a_new_process_predicts_the_same(tmp_path):
    fit = nl.fit("binary ~ x + (1 | g) + rw1(t)", DATA, "binomial", mode="ep")
    fit.save(tmp_path / "fit")
    (tmp_path / "pickle").write_bytes(pickle.dumps(fit))
    script = (
        "import pickle, numpy, nestlap;"
        "fits = nestlap.load('fit'), pickle.load(open('pickle', 'rb'));"
        "numpy.save('out', [fit.predict(type='response') for fit in fits])"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (np.load(tmp_path / "out.npy") == fit.predict(type="response").to_numpy()).all()


def test_a_coarse_to_fine_fit_comes_back(path):
    fit = nl.fit("count ~ x + cf(east, north)", DATA, "poisson")
    for other in (reloaded(fit, path), pickle.loads(pickle.dumps(fit))):
        assert_same(fit, other, DATA.assign(east=DATA.east + 0.01))
        assert_frame_equal(fit.scales(), other.scales(), check_exact=True)


def test_own_functions_need_trust_and_the_same_definition(path):
    calls = []

    def bent(x):
        calls.append(1)
        return np.tanh(x)

    fit = nl.fit("real ~ bent(x)", DATA)
    fit.save(path)
    calls.clear()
    with pytest.raises(nl.ModelError, match=r"'bent'.*trusted=True"):
        nl.load(path)
    assert not calls
    assert_same(fit, nl.load(path, trusted=True))
    with pytest.raises(nl.ModelError, match=r"'bent'.*Define or import"):
        (lambda: nl.load(path, trusted=True))()
    with pytest.raises(nl.ModelError, match=r"columns differ.*'bent'"):
        (lambda bent: nl.load(path, trusted=True))(np.sin)


def test_methods_need_trust(path):
    fit = nl.fit("real ~ I(x.abs()) + np.expm1(z) + np.arctanh(x / 9)", DATA)
    with pytest.raises(nl.ModelError, match="trusted=True"):
        reloaded(fit, path)
    assert_same(fit, nl.load(path, trusted=True))


def test_what_a_file_cannot_hold_is_refused_at_save(path):
    @dataclasses.dataclass(frozen=True)
    class Mine(Grouped):
        pass

    class Tent(stats.rv_continuous):
        def _cdf(self, x):
            return x**2

        def _ppf(self, p):
            return p**0.5

        def _pdf(self, x):
            return 2 * x

    colour = enum.Enum("Colour", "red green blue grey")
    for match, fit in {
        "Mine": nl.fit("real ~ x", DATA, latent=Mine(("g",))),
        "Colour": nl.fit("real ~ x", DATA.set_axis(DATA.h.map(lambda h: colour(h + 1)))),
        "g.sd": nl.fit("real ~ (1 | g)", DATA, priors={"g.sd": Tent(a=0, b=1, name="norm")()}),
    }.items():
        with pytest.raises(nl.ModelError, match=f"{match}.*pickle"):
            fit.save(path)
    assert not list(path.parent.iterdir())


def test_a_failed_save_leaves_the_old_file(fit, path, monkeypatch):
    def full(*arguments, **keywords):
        raise OSError("No space left on device")

    fit.save(path)
    before = path.read_bytes()
    monkeypatch.setattr(np, "save", full)
    with pytest.raises(OSError, match="No space"):
        fit.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
    for wrong, match in ((path.parent, "not a file"), (path.parent / "absent" / "fit", "no folder")):
        with pytest.raises(nl.ModelError, match=match):
            fit.save(wrong)


def test_truncated_and_damaged_files_are_refused(fit, path):
    fit.save(path)
    whole = path.read_bytes()
    for length in (0, 2, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(nl.ModelError, match="truncated or damaged"):
            nl.load(path)
    for place in (200, whole.index(b"NUMPY") + 20, whole.index(DATA.x.to_numpy().tobytes()) + 9):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(nl.ModelError, match="truncated or damaged"):
            nl.load(path)


def test_foreign_files_are_refused(fit, tmp_path):
    (tmp_path / "pickle").write_bytes(pickle.dumps(fit))
    DATA.to_csv(tmp_path / "csv")
    np.savez(tmp_path / "arrays.npz", x=DATA.x)
    for path in tmp_path.iterdir():
        with pytest.raises(nl.ModelError, match="not a saved nestlap fit"):
            nl.load(path)


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda document: document.update(format=archive.FORMAT + 1), "newer nestlap"),
        (lambda document: document["content"].update(control={"term.later": []}), "does not know"),
        (lambda document: document["content"].pop("outcome"), "damaged"),
        (lambda document: document["content"]["sizes"]["dict"][1].__setitem__(1, 99), "12 nodes in place of 99"),
        (lambda document: document["content"]["sizes"]["dict"][1].__setitem__(2, 99), "120 sites in place of 99"),
    ],
)
def test_files_that_do_not_match_are_refused(fit, path, change, match):
    fit.save(path)
    edit(path, change)
    with pytest.raises(nl.ModelError, match=match):
        nl.load(path)


@pytest.mark.parametrize("version", range(1, archive.FORMAT + 1))
def test_files_of_every_format_still_open(version):
    folder = SAVED / f"format-{version}"
    expected = json.loads((folder / "expected.json").read_text())
    assert sorted(expected) == sorted(path.stem for path in folder.glob("*.nestlap"))
    for name, numbers in expected.items():
        fit = nl.load(folder / f"{name}.nestlap")
        assert fit.backend == numbers["backend"]
        np.testing.assert_allclose(fit.summary(), numbers["summary"], rtol=1e-4, atol=1e-6)
        np.testing.assert_allclose(fit.predict(numbers["newdata"]), numbers["predictions"], rtol=1e-4, atol=1e-6)
