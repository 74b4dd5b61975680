import pickle
import threading

import catalogue
import joblib
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy import special, stats
from scipy.spatial.distance import cdist

import nestlap as nl
from nestlap.families import Observations
from nestlap.inference.marginals import Marginals
from nestlap.results.held_out import log_predictive
from nestlap.workflows.folds import make_folds
from nestlap.workflows.jobs import prepare, run

DATA = catalogue.frame().set_axis([f"r{i}" for i in range(120)])


def folds_of(scheme, data=DATA):
    return make_folds(scheme, data, np.arange(len(data)), np.random.default_rng(0))


@pytest.mark.parametrize("noise", [1.0, 1e-3])
def test_gaussian_scores_equal_the_dense_formula(noise):
    priors = {"Intercept": stats.norm(0, 2), "g.sd": 0.7, "gaussian.sd": noise}
    data = DATA.assign(y=np.sin(DATA.g) + noise * DATA.z, half=np.where(DATA.g < 2, 0, DATA.h))
    found = nl.cross_validate("y ~ (1 | g)", data, folds="half", priors=priors)
    g, y = data.g.to_numpy(), data.y.to_numpy()
    covariance, means, sds = 4 + 0.49 * (g[:, None] == g) + noise**2 * np.eye(120), np.empty(120), np.empty(120)
    for fold in range(4):
        test = data.half.to_numpy() == fold
        gain = np.linalg.solve(covariance[np.ix_(~test, ~test)], covariance[np.ix_(~test, test)]).T
        means[test] = gain @ y[~test]
        sds[test] = np.sqrt(np.diag(covariance[np.ix_(test, test)] - gain @ covariance[np.ix_(~test, test)]))
    expected = stats.norm.logpdf(y, means, sds)
    np.testing.assert_allclose(found.pointwise, expected, atol=1e-4)
    np.testing.assert_allclose(found.predictions.predicted, means, atol=1e-6)
    assert found.pointwise.index.equals(data.index)
    assert found.se == pytest.approx(np.sqrt(120) * expected.std(ddof=1), rel=1e-4)
    assert found.rmse == pytest.approx(np.sqrt(np.mean((y - means) ** 2)))
    assert found.elpd == pytest.approx(found.folds.elpd.sum())
    assert (found.folds.n_train + found.folds.n_test == 120).all()


@pytest.mark.parametrize(
    ("family", "values", "y", "trials", "density"),
    [
        ("poisson", [], [0, 1, 40, 20000], 1, lambda y, eta: stats.poisson.logpmf(y, np.exp(eta))),
        ("binomial", [], [0, 1, 300, 1000], 1000, lambda y, eta: stats.binom.logpmf(y, 1000, special.expit(eta))),
        ("binomial", [], [0, 1], 1, lambda y, eta: special.log_expit((2 * y - 1) * eta)),
        ("gamma", [400.0], [0.01, 3.0], 1, lambda y, eta: stats.gamma.logpdf(y, 400, scale=np.exp(eta) / 400)),
        ("student_t", [0.01, 3.0], [1.0, -9.0], 1, lambda y, eta: stats.t.logpdf(y, 3, eta, 0.01)),
    ],
)
@pytest.mark.parametrize(("sd", "shape"), [(0.1, 0), (0.5, 0), (4.0, 0), (3.0, 3), (3.0, -2)])
def test_the_predictive_density_equals_a_fine_grid(family, values, y, trials, density, sd, shape):
    y, ones, predictor = np.array(y, dtype=float), np.ones(len(y)), stats.skewnorm(shape, 0.5, sd)
    if shape == -2:
        y, ones = y[y < 100], ones[y < 100]  # further out, the table of the skew-normal has a Gaussian tail
    mean, variance, skew = predictor.stats("mvs")
    eta = Marginals(np.ones(1), mean * ones[None], variance * ones[None], np.outer(ones, [skew, np.inf]))
    rows = nl.family(family).bind(Observations(y, trials * ones, ones), 1.0, 1.0)
    grid, step = np.linspace(-30, 30, 30001, retstep=True)
    expected = special.logsumexp(density(y[:, None], grid) + predictor.logpdf(grid), axis=1) + np.log(step)
    tolerance = {"atol": 0.02, "rtol": 0.01} if shape else {"atol": 2e-3}
    np.testing.assert_allclose(log_predictive(eta, rows, np.array([values])), expected, **tolerance)


def test_arrays_follow_their_rows_and_weights_are_repeats():
    data = DATA.assign(successes=DATA.successes.mask(DATA.x > 2), w=np.arange(120) % 3)
    options = {"family": "binomial", "mode": "laplace"}
    formula, arrays = "successes ~ x + (1 | g)", {"trials": data.n.to_numpy(), "weights": data.w.to_numpy()}
    weighted = nl.cross_validate(formula, data, folds=data.h.to_numpy(), **arrays, **options)
    repeated = nl.cross_validate(formula, data.loc[data.index.repeat(data.w)], folds="h", trials="n", **options)
    for score in ("elpd", "se", "rmse"):
        assert getattr(weighted, score) == pytest.approx(getattr(repeated, score), rel=1e-4)
    assert weighted.pointwise.index.equals(data.index[data.successes.notna() & (data.w > 0)])


def test_a_held_out_island_is_predicted():
    edges = pd.DataFrame({"a": range(4), "b": range(1, 5)})  # noqa: F841 (the formula names it)
    rows = DATA.assign(region=np.arange(len(DATA)) % 6)
    found = nl.cross_validate("count ~ icar(region, edges)", rows, "poisson", folds="region")
    assert np.isfinite(found.pointwise).all()
    assert (found.folds.n_train == 100).all()


def test_random_folds_are_seeded_and_even():
    first, again, other = (nl.cross_validate("real ~ x", DATA, folds=3, seed=seed) for seed in (None, None, 1))
    assert first.elpd == again.elpd != other.elpd
    assert first.folds.n_test.tolist() == [40, 40, 40]
    assert f"{first.elpd:.2f}" in repr(first)


def test_spatial_blocks_keep_sites_whole_and_apart():
    points = DATA[["east", "north"]].to_numpy()
    for scheme in (nl.spatial_blocks(["east", "north"], 4), nl.spatial_blocks(["east", "north"], 4, size=0.3)):
        codes = pd.Series(folds_of(scheme).codes)
        assert (codes.groupby(points[:, 0]).nunique() == 1).all()
        assert set(codes) == {0, 1, 2, 3}
    folds = folds_of(nl.spatial_blocks(["east", "north"], 4, buffer=0.2))
    assert np.bincount(folds.codes).tolist() == [30] * 4
    for fold in range(4):
        assert (folds.training(fold) == (cdist(points, points[folds.codes == fold]).min(axis=1) >= 0.2)).all()


def test_rolling_origins_see_only_the_past():
    data = DATA.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(DATA.t, "D"))
    found = nl.cross_validate("real ~ x + rw1(day)", data, folds=nl.rolling_origin("day", 2))
    assert found.folds.index.tolist() == [pd.Timestamp("2020-01-05"), pd.Timestamp("2020-01-06")]
    forecast = nl.fit("real ~ x + rw1(day)", data[data.t < 4]).predict(data[data.t == 4])
    np.testing.assert_allclose(found.predictions.loc[forecast.index, ["link", "link_sd"]], forecast.iloc[:, :2])
    assert folds_of(nl.rolling_origin("t", 2, horizon=2)).codes.tolist() == (DATA.t // 2 - 1).tolist()


def test_held_out_scores_compare_a_coarse_to_fine_model():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.random((400, 2)), columns=["u", "v"])
    data["y"] = rng.poisson(np.exp(1 + np.sin(6 * data.u) * np.cos(4 * data.v)))
    field, flat = (nl.cross_validate(formula, data, "poisson", folds=2) for formula in ("y ~ cf(u, v)", "y ~ 1"))
    assert field.elpd > flat.elpd + 50
    assert field.rmse < flat.rmse


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"folds": 1}, "at least 2"),
        ({"folds": 121}, "121 rows"),
        ({"folds": 2.5}, "folds= takes"),
        ({"folds": [0, 1]}, "each of the 120 rows"),
        ({"folds": "H"}, "Did you mean 'h'"),
        ({"folds": DATA.h[::-1]}, "another order"),
        ({"folds": DATA.h.mask(DATA.index == "r7")}, "missing in the rows 'r7'"),
        ({"folds": np.zeros(120)}, "2 labels"),
        ({"folds": nl.rolling_origin("t", 6)}, "7 times"),
        ({"folds": nl.spatial_blocks(["east", "north"], size=5)}, "Lower size"),
        ({"folds": nl.spatial_blocks(["east", "north"], buffer=5)}, "no site to fit"),
        ({"folds": "h"}, "failed in the fold 0.*h"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"famly": "poisson"}, "Did you mean 'family'"),
        ({"mode": "fast"}, "^Unknown mode"),
    ],
)
def test_bad_requests_name_their_cause(options, match):
    with pytest.raises(nl.ModelError, match=match):
        nl.cross_validate("real ~ C(h)", DATA, **options)


def test_fit_by_equals_separate_fits_and_survives_a_failure():
    data = DATA.assign(successes=DATA.successes.mask(DATA.h == 2, 99))
    with pytest.warns(nl.ModelWarning, match=r"1 of 4 groups \(2\)"):
        fits = nl.fit_by("h", "successes ~ x", data, "binomial", trials=data.n.to_numpy())
    assert list(fits) == [0, 1, 3]
    assert "99" in fits.failures[2]
    assert "Failed for 2" in repr(fits)
    with pytest.raises(KeyError, match="could not be fitted"):
        fits[2]
    alone = nl.fit("successes ~ x", data[data.h == 3], "binomial", trials="n")
    assert_frame_equal(fits[3].predict(), alone.predict())
    assert_frame_equal(fits.summary().loc[3], alone.summary(), check_names=False)
    with pytest.raises(nl.ModelError, match="No group of 'h'"):
        nl.fit_by("h", "real ~ x", DATA, "poisson")


def test_fit_by_takes_several_columns_gaps_and_a_dot():
    data = DATA.assign(side=np.where(DATA.z > 0, "up", "down"), h=(DATA.h % 2).mask(DATA.index == "r0"))
    with pytest.warns(nl.ModelWarning, match="1 of 120 rows"):
        fits = nl.fit_by(["side", "h"], "real ~ x", data)
    assert fits.summary().index.names == ["side", "h", "coefficient"]
    assert fits["up", 1].nobs == ((data.side == "up") & (data.h == 1)).sum()
    assert nl.fit_by("side", "real ~ .", data[["real", "x", "side"]])["up"].coef().index.tolist() == ["Intercept", "x"]


def test_only_what_the_formula_uses_travels():
    scope = {"W": catalogue.W, "df": 4, "bent": np.arctanh, "region": threading.Lock(), "log": threading.Lock()}
    job, recipe = prepare("real ~ bent(x) + log(n) + bs(z, df=df) + icar(region, W)", DATA, {}, scope, None)
    assert set(pickle.loads(pickle.dumps(job)).scope) == {"W", "df", "bent"}
    assert set(recipe.data) == {"real", "x", "n", "z", "region"}


def test_parallel_fits_share_the_cores():
    job, _ = prepare("real ~ x", DATA, {}, {}, None)
    with joblib.parallel_config("threading"):
        outcomes = run(lambda job: job.control.threads, job, pd.RangeIndex(4), [()] * 4, n_jobs=2)
    assert {outcome.value for outcome in outcomes} == {max(joblib.cpu_count() // 2, 1)}


def both_workflows(**options):
    def bent(x):
        return np.tanh(x)

    ring, unpicklable = {h: [(h + 1) % 9] for h in range(9)}, threading.Lock()  # noqa: F841
    formula, data = "real ~ bent(x) + icar(region, ring)", DATA.assign(x=DATA.x.mask(DATA.index == "r3"))
    with pytest.warns(nl.ModelWarning, match=f"For h {DATA.h['r3']}: Left out 1 of 30"):
        fits = nl.fit_by("h", formula, data, **options)
    assert fits[0]._solution.control == nl.Control()
    return fits.summary(), fits[1].predict(DATA), nl.cross_validate(formula, DATA, folds=3, **options).predictions


def test_processes_give_the_serial_answer():
    for found, expected in zip(both_workflows(n_jobs=2), both_workflows(), strict=True):
        assert_frame_equal(found, expected)


def test_a_dask_cluster_gives_the_serial_answer():
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, **loopback) as cluster,
        cluster.get_client() as client,
    ):
        with joblib.parallel_config("dask"):
            results = both_workflows()
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) >= 2
    for found, expected in zip(results, both_workflows(), strict=True):
        assert_frame_equal(found, expected)
