"""The model: its rows, response, priors, companions, new rows and recipe."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse, stats

from nestlap.errors import ModelError, ModelWarning
from nestlap.model import Model
from nestlap.terms.grouped import Grouped

N = 240
W = {0: [1], 1: [2], 2: [3]}


@pytest.fixture
def rows():
    rng = np.random.default_rng(1)
    numbers = {"y": rng.normal(3, 2, N), "x": rng.random(N), "z": rng.normal(size=N), "w": rng.integers(1, 4, N)}
    labels = {"f": rng.choice(list("abc"), N), "g": np.arange(N) % 4, "many": np.arange(N) % 24}
    counts = {"k": rng.binomial(5, 0.4, N), "n": np.full(N, 5), "b": rng.integers(0, 2, N)}
    return pd.DataFrame(numbers | labels | counts | {"t": 2001 + np.arange(N) // 40})


def dense(blocks):
    return np.hstack([block.toarray() if sparse.issparse(block) else block for block in blocks])


def node_precision(fixed):
    lower = np.zeros((fixed.size, fixed.size))
    lower[fixed.pattern] = fixed.precision(np.zeros(0)).entries
    return lower + np.tril(lower, -1).T


def coefficient_covariance(fixed):
    return fixed.to_user @ np.linalg.solve(node_precision(fixed), fixed.to_user.T)


def assert_same(model, clean):
    assert model.fixed.names == clean.fixed.names
    np.testing.assert_allclose(dense(model.fixed.blocks), dense(clean.fixed.blocks), atol=1e-10)
    np.testing.assert_allclose(model.offset, clean.offset)
    np.testing.assert_array_equal(model.likelihood.observations.y, clean.likelihood.observations.y)
    for term, twin in zip(model.terms, clean.terms, strict=True):
        np.testing.assert_allclose(dense([term.design]), dense([twin.design]))


@pytest.mark.parametrize("fixed", ["x * f", "0 + x + z", "x + C(many) + z", "0 + C(many)"])
def test_the_default_prior_is_its_definition(rows, fixed):
    model = Model(f"y ~ {fixed} + offset(z / 2)", rows, weights="w")
    x, shares, net = model.linear.encoder.matrix, rows.w.to_numpy() / rows.w.sum(), (rows.y - rows.z / 2).to_numpy()
    gram, level = x.T @ (shares[:, None] * x), shares @ net
    variance = shares @ (net - level) ** 2
    np.testing.assert_allclose(model.fixed.centre, np.linalg.solve(gram, x.T @ shares * level), atol=1e-9)
    np.testing.assert_allclose(coefficient_covariance(model.fixed), 25 * variance * np.linalg.inv(gram), atol=1e-7)
    np.testing.assert_allclose(dense(model.fixed.blocks), x @ model.fixed.to_user, atol=1e-10)
    np.testing.assert_allclose(model.offset, rows.z / 2 + x @ model.fixed.centre)
    assert model.fixed.precision([]).log_det == pytest.approx(np.linalg.slogdet(node_precision(model.fixed))[1])


def test_coefficients_with_their_own_priors_leave_the_default(rows):
    model, rest = Model("y ~ x + z + f", rows, priors={"x": stats.norm(1, 0.1), "z": 2}), Model("y ~ f", rows)
    covariance = coefficient_covariance(model.fixed)
    np.testing.assert_allclose(model.fixed.centre[1:3], [1, 2])
    np.testing.assert_allclose(covariance[1:3], [[0, 0.01, 0, 0, 0], [0] * 5], atol=1e-12)
    np.testing.assert_allclose(covariance[np.ix_([0, 3, 4], [0, 3, 4])], coefficient_covariance(rest.fixed))
    assert model.fixed.precision([]).log_det == pytest.approx(np.linalg.slogdet(node_precision(model.fixed))[1])


def test_raw_years_and_their_squares_are_well_conditioned(rows):
    columns = dense(Model("y ~ t + I(t**2)", rows).fixed.blocks)
    np.testing.assert_allclose(columns.T @ columns / N, np.eye(3), atol=1e-6)


@pytest.mark.parametrize(
    ("fixed", "dropped"),
    [
        ("x + I(2 * x + 1) + z", ["I(2 * x + 1)"]),
        ("I(0 * x) + z + n", ["I(0 * x)", "n"]),
        ("C(many) + I(many**2) + x", ["I(many ** 2)"]),
        ("I(many**2) + C(many) + x", ["C(many)[T.23]"]),
        ("C(many) + C(many // 1 + 1) + x", [f"C(many // 1 + 1)[T.{i}]" for i in range(2, 25)]),
    ],
)
def test_later_aliased_columns_are_dropped_and_named(rows, fixed, dropped):
    model = Model(f"y ~ {fixed}", rows)
    assert model.linear.aliased == dropped
    assert dropped[0] in model.notes[0]
    np.testing.assert_allclose(dense(model.place(rows).fixed(np.arange(5))[0]), dense(model.fixed.blocks)[:5])


def test_priors_on_hyperparameters(rows):
    priors = {"rw1(t).precision": stats.gamma(2), "g.sd": 0, "gaussian.sd": 1.5}
    group, walk, noise = Model("y ~ (1 | g) + rw1(t)", rows, priors=priors).parameters
    factor, exponent = walk.aliases["rw1(t).precision"]
    assert factor * walk.prior.value(1.0) ** exponent == pytest.approx(stats.gamma(2).ppf(stats.norm.cdf(1)))
    assert 0 < group.fixed < 1e-5
    assert noise.fixed == 1.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priors": {"g.sdd": 1}}, "Did you mean 'g.sd'"),
        ({"priors": {"g.sd": -1}}, "between 0 and inf"),
        ({"priors": {"g.sd": stats.norm}}, "frozen"),
        ({"priors": {"g.sd": stats.uniform(-2, 1)}}, "no mass"),
        ({"priors": {"x": stats.t(3)}}, "must be scipy.stats.norm"),
        ({"priors": {"x": stats.norm()}, "maximum_likelihood": True}, "no prior distribution"),
        ({"weights": "x"}, "fractional"),
        ({"weights": [1, 2]}, "each of the 240 rows"),
        ({"trials": "n"}, "takes no trials"),
        ({"temporal": "t"}, "takes a term"),
        ({"family": "poisson", "zero_inflation": "~ (1 | g)"}, "only fixed effects"),
    ],
)
def test_bad_arguments_name_their_cause(rows, options, message):
    with pytest.raises(ModelError, match=message):
        _ = Model("y ~ x + (1 | g)", rows, **options).parameters


def test_a_constant_response_is_refused(rows):
    with pytest.raises(ModelError, match="'n' is constant"):
        Model("n ~ x", rows)


@pytest.mark.parametrize(
    "dress",
    [
        lambda rows: rows.convert_dtypes(),
        lambda rows: rows.convert_dtypes(dtype_backend="pyarrow"),
        lambda rows: rows.astype(object),
        lambda rows: rows.astype({"x": str, "y": str}),
        lambda rows: rows.assign(f=pd.Categorical(rows.f, ["unused", "a", "b", "c"])),
        lambda rows: rows.assign(f=np.where(rows.x > 0.5, rows.f + " ", rows.f)),
        lambda rows: rows.set_axis(["same"] * N),
        lambda rows: rows.convert_dtypes().reindex(range(-2, N + 2)),
        lambda rows: {name: rows[name].to_numpy() for name in rows},
        pl.from_pandas,
    ],
)
def test_any_dress_gives_the_clean_model(rows, dress):
    formula = "y ~ log(x) + x * f + C(g) + (z | many)"
    assert_same(Model(formula, dress(rows)), Model(formula, rows))


def test_one_mask_covers_all_inputs_and_transforms_learn_inside_it(rows):
    gappy, weights = rows.assign(f=rows.f.mask(rows.index == 3, " ")), np.ones(N)
    gappy.loc[0, "y"] = gappy.loc[[1, 2], "x"] = weights[4] = np.nan
    weights[5] = 0
    with pytest.warns(ModelWarning, match="4 of 239 rows.*2 in 'x', 1 in 'f', 1 in 'weights='"):
        model = Model("y ~ scale(x) + (1 | f)", gappy, weights=weights)
    assert_same(model, Model("y ~ scale(x) + (1 | f)", rows[6:]))
    assert list(np.flatnonzero(~model.place().complete(model.specs))) == [1, 2, 3]


@pytest.mark.parametrize("formula", ["y ~ log(x)", "y ~ (log(x) | g)", "y ~ offset(log(x))"])
def test_errors_quote_the_callers_row_labels(rows, formula):
    rows.loc[9, "x"] = 0
    with pytest.raises(ModelError, match="rows: 'row9'"):
        _ = Model(formula, rows.rename(index="row{}".format)).terms


@pytest.mark.parametrize(
    ("labels", "success"),
    [([False, True], "True"), (["no", "YES"], "'YES'"), (pd.Categorical(["well", "ill"], ["well", "ill"]), "'ill'")],
)
def test_binary_responses(rows, labels, success):
    model = Model("b ~ x", rows.assign(b=pd.Series(labels).take(rows.b).array), "binomial")
    assert_same(model, Model("b ~ x", rows, "binomial"))
    assert success in model.notes[0]


def test_other_text_is_no_binary_response(rows):
    with pytest.raises(ModelError, match=r"I\(f == 'c'\)"):
        Model("f ~ x", rows, "binomial")
    np.testing.assert_array_equal(Model("I(f == 'c') ~ x", rows, "binomial").response.values, rows.f == "c")


def test_new_rows_need_their_own_trials(rows):
    model, first = Model("cbind(k, n - k) ~ x", rows, "binomial"), np.array([0])
    assert_same(model, Model("k ~ x", rows, "binomial", trials="n"))
    assert model.place({"x": [0.5], "n": [9]}).observations(first, response=False).trials == [9]
    with pytest.raises(ModelError, match="lacks 'n'"):
        model.place({"x": [0.5]}).observations(first, response=False)
    with pytest.raises(ModelError, match="from an array"):
        Model("k ~ x", rows, "binomial", trials=rows.n).place(rows).observations(first, response=False)


def test_offsets_act_in_their_own_formula(rows):
    model = Model("k ~ offset(log(w))", rows, "poisson", zero_inflation="~ x + offset(z)")
    np.testing.assert_allclose(model.user_offset, np.log(rows.w))
    np.testing.assert_allclose(model.place(rows).observations(np.arange(N), response=True).zero_offset, rows.z)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("k ~ offset(t)", r"offset\(log\(t\)\)"),
        ("k ~ C(g) + (1 | g)", r"fixed effect C\(g\) and the grouped term \(1 \| g\)"),
        ("k ~ cased", "differ only in case"),
    ],
)
def test_warnings_are_given_once(rows, formula, message):
    with pytest.warns(ModelWarning, match=message):
        model = Model(formula, rows.assign(cased=np.where(rows.b, "a", "A")), "poisson")
    assert_same(Model.from_recipe(model.recipe), model)


@pytest.mark.parametrize(
    ("terms", "added"),
    [
        ("z:rw1(t)", ["the fixed effect z"]),
        ("scale(z) + z:rw1(t)", []),
        ("rw1(t, group_var=g)", ["(1 | g)"]),
        ("C(g) + rw1(t, group_var=g)", []),
        ("(1 | g) + rw2(t, group_var=g)", ["(0 + t | g)"]),
        ("(1 + I(t - 2000) | g) + rw2(t, group_var=g)", []),
        ("icar(g, W):rw1(t)", ["rw1(t)", "icar(g)"]),
        ("C(t) + bym2(g, W) + icar(g, W):rw1(t)", []),
    ],
)
def test_companions_are_added_unless_present(rows, terms, added):
    model = Model(f"y ~ {terms}", rows, scope={"W": W})
    assert [note.removeprefix("Added ").partition(": ")[0] for note in model.notes] == added
    assert_same(Model.from_recipe(model.recipe), model)


def test_a_panel_of_dates_gets_the_same_companions(rows):
    dated = rows.assign(t=pd.to_datetime(rows.t.astype(str)))
    assert [term.size for term in Model("y ~ (1 | g) + rw2(t, group_var=g)", dated).terms][::2] == [4, 4]


def test_the_recipe_keeps_only_what_the_model_uses(rows):
    scope = {"W": W, "df": 4, "numpy": np, "unused": lambda: None}
    model = Model("y ~ bs(x, df=df) + numpy.sin(z) + icar(g, W)", rows, scope=scope)
    rows["x"] = 0.0
    recipe = pickle.loads(pickle.dumps(model.recipe))
    assert (set(recipe.data.columns), recipe.functions) == ({"y", "x", "z", "g"}, {"df": 4})
    assert recipe.is_plain()
    assert_same(Model.from_recipe(recipe), model)


@pytest.mark.parametrize(
    "change",
    [
        {"fixed": "1 + I(x.abs())"},
        {"fixed": "1 + np.nan_to_num(x)"},
        {"response": "k.abs()"},
        {"offsets": ("x[::1]",)},
        {"weights": "k.abs()"},
        {"zero_inflation": "~ I([v for v in x])"},
        {"specs": (Grouped(("k",), "0 + I(x.abs())"),)},
    ],
)
def test_any_other_code_makes_a_recipe_not_plain(rows, change):
    recipe = Model("k ~ sqrt(x) + I(x**2 / 3)", rows, "poisson").recipe
    assert recipe.is_plain()
    assert not replace(recipe, **change).is_plain()


@pytest.mark.parametrize("seed", range(5))
def test_a_bar_far_from_its_origin_still_starts_a_panel_walk(seed):
    rng = np.random.default_rng(seed)
    data = {"y": rng.normal(size=30), "x": rng.normal(2000, 0.003, 30), "g": np.arange(30) % 5, "t": np.arange(30) // 5}
    assert len(Model("y ~ (1 + x | g) + rw1(t, group_var=g)", data).specs) == 2
