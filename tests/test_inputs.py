"""Data as users bring them: each gives the clean fit, or an error that names the cause."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from catalogue import frame
from numpy.testing import assert_allclose
from scipy import stats

import nestlap as nl
from nestlap import ModelError, ModelWarning

ROWS = frame().assign(kind=lambda rows: np.array(["low dose", "high", "none", "é"])[rows.h])
ROWS["site"] = "s" + ROWS.g.astype(str)
FORMULA = "count ~ x + kind + offset(log(n)) + (1 | site)"
CHAIN = pd.DataFrame([(i, i + 1) for i in range(7)])  # region 8 is an island
CHAIN_LISTS = {**{i: [i + 1] for i in range(7)}, 8: []}


def assert_same(found, wanted):
    assert found.logLik() == pytest.approx(wanted.logLik(), abs=1e-6)
    assert_allclose(found.predict(), wanted.predict(), atol=1e-6)


@pytest.fixture(scope="module")
def clean():
    return nl.fit(FORMULA, ROWS, "poisson")


def with_odd_spaces(rows):
    odd = rows.kind.str.replace(" ", "\xa0").str.replace("é", "e\u0301") + "\u200b"
    return rows.assign(kind=rows.kind.where(rows.x > 0, odd), site=rows.site.where(rows.z > 0, " " + rows.site))


DRESSES = {
    "nullable": lambda rows: rows.convert_dtypes(),
    "arrow": lambda rows: rows.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda rows: rows.astype(object),
    "text": lambda rows: rows.assign(x=rows.x.map(repr).str.replace("-", "−"), count=rows["count"].astype(str)),
    "unused categories": lambda rows: rows.assign(site=pd.Categorical(rows.site, ["new", *rows.site.unique()])),
    "odd spaces": with_odd_spaces,
    "tabs and line breaks": lambda rows: rows.assign(
        kind=rows.kind.where(rows.x > 0, rows.kind.str.replace(" ", "\t") + "\r\n")
    ),
    "rounding noise": lambda rows: rows.assign(count=rows["count"] / 49 * 49),
    "repeated index": lambda rows: rows.set_index("kind", drop=False),
    "big-endian": lambda rows: {**dict(rows), "x": rows.x.to_numpy(">f8"), "count": rows["count"].to_numpy(">i4")},
    "polars": lambda rows: pl.from_pandas(rows).with_columns(pl.col("kind").cast(pl.Categorical)),
}


@pytest.mark.parametrize("dress", DRESSES)
def test_any_dress_gives_the_clean_fit_and_prediction(clean, dress):
    dressed = DRESSES[dress](ROWS)
    assert_same(nl.fit(FORMULA, dressed, "poisson"), clean)
    assert_allclose(clean.predict(dressed), clean.predict(), atol=1e-8)


def test_polars_needs_no_pyarrow(monkeypatch):
    days = pd.Series(pd.date_range("2021-03-25", periods=6, tz="Europe/Paris")[ROWS.t])
    rows = ROWS.assign(day=days, id=(ROWS.g + 2**60).astype("Int64").mask(ROWS.index < 2), real=ROWS.real[2:])
    table = pl.from_pandas(rows).with_columns(pl.col("kind").cast(pl.Enum(sorted(set(ROWS.kind)))))
    monkeypatch.delattr(pl.DataFrame, "to_pandas")
    monkeypatch.delattr(pl.Series, "to_pandas")
    formula = "real ~ kind + (1 | id) + rw1(day)"
    assert_same(nl.fit(formula, table), nl.fit(formula, rows))


@pytest.mark.parametrize("name", ["s", "gp", "C", "I", "scale", "offset", "yield", "lambda", "a.b"])
def test_any_name_is_a_name(name):
    formula = "real ~ scale({0}) + I({0}**2) + C(h) + offset(log({0})) + (0 + {0} | g)"
    renamed = nl.fit(formula.format(name), ROWS.rename(columns={"n": name}))
    assert_same(renamed, nl.fit(formula.format("n"), ROWS))
    assert renamed.coef().index[1] == f"scale({name})"


@pytest.mark.parametrize(
    ("formula", "column", "message"),
    [
        ("real ~ v", ROWS.x.round(3).astype(str) + " kg", "numbers with units"),
        ("real ~ v", pd.date_range("2020", periods=len(ROWS)).date, "holds dates"),
        ("real ~ s(v)", ROWS.x.round(2).astype(str).str.replace(".", ","), "decimal=','"),
        ("real ~ v", (1e4 * ROWS.positive).map("{:,.2f}".format), "thousands=','"),
        ("real ~ I(v == 'High')", ROWS.kind, "never equals 'High', but holds 'high'"),
        ("real ~ I(v == '1')", ROWS.h, "never equals the text '1'"),
        ("real ~ np.isin(t, v)", ROWS.h, "depends on the other rows"),
        ("v ~ x + v", ROWS.real, "on the right of the formula too"),
        ("real ~ rw1(v)", pd.Categorical((ROWS.t + 7).astype(str), ordered=True), "sorted as text"),
        ("real ~ rw1(v)", np.array([202050, 202051, 202052, 202053, 202101, 202102])[ROWS.t], "a year and a week"),
        ("real ~ icar(v, CHAIN)", ROWS.region.astype(str).replace("8", "03"), "leading zeros.*'03' and 3"),
        ("real ~ icar(v, CHAIN)", ROWS.region.astype(str) + np.where(ROWS.x > 1, " ", ""), "case or spaces"),
    ],
)
def test_what_would_mislead_is_refused(formula, column, message):
    with pytest.raises(ModelError, match=message):
        nl.fit(formula, ROWS.assign(v=column))


@pytest.mark.parametrize("family", ["gaussian", "gamma", "beta", "lognormal", "tweedie"])
def test_a_constant_continuous_response_is_refused(family):
    with pytest.raises(ModelError, match="is constant"):
        nl.fit("v ~ x", ROWS.assign(v=0.3), family)


def test_a_misspelled_keyword_lists_the_valid_ones(clean):
    with pytest.raises(ModelError, match=r"Did you mean 'cyclic'.*'period'"):
        nl.temporal_rw1("t", cyclical=True)
    with pytest.raises(TypeError, match=r"Did you mean 'type'.*'interval'"):
        clean.predict(typ="response")
    with pytest.raises(ModelError, match=r"Did you mean 'family'"):
        nl.fit("count ~ x", ROWS, famly="poisson")
    with pytest.raises(ModelError, match=r"Did you mean 'threads'"):
        nl.Control(thread=1)
    with pytest.raises(ModelError, match="seed must be a whole number"):
        clean.sample(2, seed="a")


@pytest.mark.parametrize(
    "spelling",
    ["%Y%m%d", "%d.%m.%Y", "%m/%d/%y", "%d %b %Y", "%A, %B %d, %Y", "%d-%b-%y", "%Y/%m/%d %H:%M", "%m/%d/%Y %I:%M %p"],
)
def test_dates_in_a_file_count_elapsed_days(spelling):
    rows = ROWS.assign(t=np.array([0, 1, 2, 3, 6, 8])[ROWS.t])
    dated = rows.assign(t=(pd.Timestamp("2020-12-29") + pd.to_timedelta(rows.t, "D")).dt.strftime(spelling))
    found, wanted = (nl.fit("real ~ rw1(t)", each) for each in (pd.read_csv(io.StringIO(dated.to_csv())), rows))
    assert_same(found, wanted)
    assert_allclose(found.predict({"t": ["2021-01-10"]}), wanted.predict({"t": [12]}), atol=1e-6)


def test_a_year_and_month_in_one_number_count_months():
    months = np.array([202010, 202011, 202012, 202101, 202102, 202103])
    found, wanted = nl.fit("real ~ ar1(t)", ROWS.assign(t=months[ROWS.t])), nl.fit("real ~ ar1(t)", ROWS)
    assert_same(found, wanted)
    assert_allclose(found.predict({"t": [202105]}), wanted.predict({"t": [7]}), atol=1e-6)


def test_counts_held_as_categories_are_not_yes_and_no():
    rows = ROWS.assign(v=2 * ROWS.binary)
    assert_same(*(nl.fit("v ~ x", each, "binomial", trials=3) for each in (rows.astype({"v": "category"}), rows)))


def test_trials_bernoulli_rows_and_weighted_rows_agree():
    pairs = pd.concat([ROWS.assign(y=1, w=ROWS.successes), ROWS.assign(y=0, w=ROWS.n - ROWS.successes)])
    pairs = pairs.reset_index(drop=True)
    single = pairs.loc[pairs.index.repeat(pairs.w)]
    fits = [
        nl.fit("successes ~ x + (1 | g)", ROWS, "binomial", trials="n"),
        nl.fit("cbind(successes, n - successes) ~ x + (1 | g)", ROWS, "binomial"),
        nl.fit("y ~ x + (1 | g)", pairs, "binomial", weights="w"),
        nl.fit("y ~ x + (1 | g)", single.assign(y=single.y.map({1: "Yes", 0: "NO"})), "binomial"),
    ]
    for other in fits[1:]:
        assert_allclose(other.summary(), fits[0].summary(), atol=1e-5)
        assert_allclose(other.hyper(), fits[0].hyper(), atol=1e-5)


@pytest.mark.parametrize("silent", [[8], [3], [0, 8]])
def test_regions_with_no_response_still_match_an_edge_list(silent):
    rows = ROWS.assign(real=ROWS.real.mask(ROWS.region.isin(silent)))
    wanted = nl.fit("real ~ bym2(region, CHAIN_LISTS)", rows)
    assert_same(nl.fit("real ~ bym2(region, CHAIN)", rows), wanted)
    matrix = np.diag([1.0] * 7 + [0.0], k=1)
    assert_same(nl.fit("real ~ 1", rows, spatial=nl.spatial_bym2("region", matrix + matrix.T)), wanted)


def test_missing_values_in_disguise_are_missing():
    rows = ROWS.assign(site=ROWS.site.mask(ROWS.index < 3, "nan"))
    with pytest.warns(ModelWarning, match="3 in 'site', 2 in 'weights='"):
        result = nl.fit("real ~ (1 | site)", rows, weights=np.ma.masked_array(ROWS.n, ROWS.index > 117))
    assert result.logLik() == pytest.approx(nl.fit("real ~ (1 | site)", ROWS[3:118], weights="n").logLik())


def test_unfitted_rows_that_cannot_be_predicted_give_nan():
    unsurveyed = (ROWS.kind == "none") | (ROWS.index < 4)
    rows = ROWS.assign(count=ROWS["count"].mask(unsurveyed), n=ROWS.n.mask(ROWS.index < 4, 0))
    result = nl.fit(FORMULA, rows, "poisson")
    with pytest.warns(ModelWarning, match="cannot be predicted"):
        table = result.predict()
    assert table.estimate.isna().equals(unsurveyed)
    assert_allclose(table.dropna(), result.predict(rows[~unsurveyed]))
    with pytest.raises(ModelError, match="no coefficient for 'none'"):
        result.predict(rows)


def test_rows_with_unknown_trials_are_predicted_but_not_simulated():
    rows = ROWS.assign(failures=ROWS.n - ROWS.successes, successes=ROWS.successes[5:])
    result = nl.fit("cbind(successes, failures) ~ x", rows, "binomial")
    assert result.predict(type="response").notna().all(axis=None)
    assert np.isnan(result.simulate()[0]).tolist() == rows.successes.isna().tolist()


@pytest.mark.parametrize(
    ("new", "message"),
    [(ROWS.rename(columns={"site": "site "}), "stray space"), (ROWS.set_index("site"), "reset_index")],
)
def test_a_misplaced_group_column_is_not_taken_for_the_population(clean, new, message):
    with pytest.raises(ModelError, match=message):
        clean.predict(new)
    assert_allclose(clean.predict(new, effects="none"), clean.predict(ROWS.drop(columns="site")))


def test_a_marginal_prediction_needs_the_slopes_but_not_the_groups():
    result = nl.fit("count ~ (0 + z | site)", ROWS, "poisson")
    new = pd.DataFrame({"z": [1.0, 1.0, np.nan], "site": pd.Categorical(["other", None, "other"])})
    means = result.predict(new, type="response", effects="marginal")["mean"]
    assert means[0] == pytest.approx(means[1])
    assert np.isnan(means[2])


@pytest.mark.parametrize("name", ["exposure", "catalogue_size"])
def test_an_exposure_without_its_log_is_pointed_out(name):
    with pytest.warns(ModelWarning, match=rf"offset\(log\({name}\)\)"):
        result = nl.fit(f"count ~ offset({name})", ROWS.assign(**{name: 6.0 * (ROWS.n - 1)}), "poisson")
    assert np.isfinite(result.summary()).all(axis=None)


@pytest.mark.parametrize("largest", [200, 1e5])
def test_a_raw_exposure_does_not_overflow(largest):
    rows = ROWS.assign(area=np.linspace(0.1, 1, len(ROWS)) * largest)
    with pytest.warns(ModelWarning, match=r"offset\(log\(area\)\)"):
        result = nl.fit("count ~ x + offset(area)", rows, "poisson")
    assert np.isfinite(result.summary()).all(axis=None)


EXTREMES = {
    "all zero": ("poisson", 0),
    "huge counts": ("negbin", np.random.default_rng(0).poisson(1e7 * np.exp(0.5 * ROWS.x + 0.1 * ROWS.g))),
    "many magnitudes": ("gamma", np.random.default_rng(0).gamma(2, np.exp(8 * ROWS.x + ROWS.g))),
    "no overdispersion": ("negbin", np.random.default_rng(0).poisson(3, len(ROWS))),
}


@pytest.mark.parametrize("case", EXTREMES)
def test_extreme_responses_converge(case):
    family, response = EXTREMES[case]
    result = nl.fit("v ~ x + (1 | g)", ROWS.assign(v=response), family)
    assert result.converged
    assert np.isfinite(pd.concat([result.summary(), result.hyper(), result.predict()])).all(axis=None)


@pytest.mark.parametrize("mode", ["laplace", "ml"])
def test_negbin_on_huge_counts_is_gamma(mode):
    rng = np.random.default_rng(0)
    rows = ROWS.assign(count=np.round(1e12 * np.exp(0.5 * ROWS.x + np.sin(ROWS.g)) * rng.gamma(2, 0.5, len(ROWS))))
    negbin, gamma = (nl.fit("count ~ x + (1 | g)", rows, family, mode=mode) for family in ("negbin", "gamma"))
    assert negbin.logLik() == pytest.approx(gamma.logLik(), abs=1e-3)
    assert_allclose(negbin.summary(), gamma.summary(), atol=2e-3)


def test_an_aliased_zero_column_is_dropped_and_named():
    aliased, plain = (nl.fit("count ~ x", ROWS, "poisson", zero_inflation=zero) for zero in ("~ z + I(2 * z)", "~ z"))
    assert_same(aliased, plain)
    assert "Dropped 'zero_inflation.I(2 * z)'" in str(aliased)


def test_an_offset_alone_fixes_the_zero_inflation():
    rows = ROWS.assign(odds=-1.5)
    by_offset = nl.fit("count ~ x", rows, "negbin", zero_inflation="~ 0 + offset(odds)", mode="ml")
    fixed = nl.fit(
        "count ~ x", rows, "negbin", zero_inflation="~ 1", priors={"zero_inflation.Intercept": -1.5}, mode="ml"
    )
    assert_same(by_offset, fixed)


def test_a_group_sd_of_zero_is_the_model_without_the_term():
    fixed = nl.fit("count ~ x + (1 | g)", ROWS, "poisson", priors={"g.sd": 0})
    assert_allclose(fixed.coef(), nl.fit("count ~ x", ROWS, "poisson").coef(), atol=1e-4)


def test_a_model_with_no_parameters_can_be_compared():
    table = nl.compare_models(
        empty=nl.fit("count ~ 0", ROWS, "poisson"), groups=nl.fit("count ~ 0 + (1 | g)", ROWS, "poisson")
    )
    assert table.logLik["empty"] == pytest.approx(stats.poisson(1).logpmf(ROWS["count"]).sum())
