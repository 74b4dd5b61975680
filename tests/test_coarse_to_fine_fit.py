"""The result of a coarse-to-fine model, through the public interface."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import nestlap as nl
from nestlap.multiscale.lattice import basis


def frame(rows=1000, seed=0):
    rng = np.random.default_rng(seed)
    x, y = rng.random((2, rows))
    z, effort = rng.normal(50, 10, rows), rng.uniform(0.5, 2, rows)
    field = np.sin(4 * x) + 0.5 * np.sin(14 * x) * np.cos(14 * y)
    eta = -2 + 0.05 * z + field
    columns = {
        "gaussian": eta + rng.normal(0, 0.5, rows),
        "poisson": rng.poisson(effort * np.exp(eta)),
        "negbin": rng.negative_binomial(4, 4 / (4 + np.exp(eta))),
        "gamma": rng.gamma(5, np.exp(eta) / 5),
        "binomial": rng.binomial(5, expit(eta)),
    }
    known = {"x": x, "y": y, "z": z, "effort": effort, "n": 5, "g": np.arange(rows) % 5, "field": field, "eta": eta}
    return pd.DataFrame(columns | known, index=np.arange(rows)[::-1] + 10)


DATA = frame()


@pytest.fixture(scope="module")
def fit():
    return nl.fit("gaussian ~ z + cf(x, y)", DATA)


@pytest.mark.parametrize(
    ("family", "extra", "options"),
    [
        ("gaussian", "", {}),
        ("poisson", "+ offset(log(effort))", {}),
        ("negbin", "", {}),
        ("gamma", "", {}),
        ("binomial", "", {"trials": "n"}),
    ],
)
def test_each_family_recovers_the_truth(family, extra, options):
    fit = nl.fit(f"{family} ~ z {extra}", DATA, family, spatial=nl.spatial_cf(["x", "y"]), **options)
    assert isinstance(fit, nl.CoarseToFineFit) and fit.converged and fit.backend == "coarse_to_fine"
    slope = fit.summary().loc["z"]
    assert abs(slope.estimate - 0.05) < 3 * slope.std_error < 0.015
    new = frame(seed=1).assign(effort=1.0)
    predicted = fit.predict(new)
    assert np.sqrt(np.mean((predicted.estimate - new.eta) ** 2)) < 0.25
    assert new.eta.between(predicted.lower, predicted.upper).mean() > 0.9
    oracle = nl.fit(f"{family} ~ z + offset(field) {extra}", DATA, family, mode="ml", **options).hyper()
    assert fit.hyper().estimate[1:].between(oracle.lower, oracle.upper).all()
    assert fit.simulate(3).shape == (3, len(DATA))


def test_scales_and_fixed_effects_add_up_to_the_prediction(fit):
    fixed = fit.coef()["Intercept"] + fit.coef()["z"] * DATA.z
    np.testing.assert_allclose(fit.predict(effects="none").estimate, fixed, atol=1e-9)
    for cuts, count in [(None, 3), ([0.2], 2), (0.2, 2), ([0.1, 0.4, 0.10001], 4), ([], 1)]:
        bands = fit.scales(cuts=cuts)
        assert bands.columns.nunique() == count and bands.index.equals(DATA.index)
        np.testing.assert_allclose(bands.sum(axis=1) + fixed, fit.predict().estimate, atol=1e-9)
    assert list(fit.scales(cuts=[0.05, 0.2])) == ["above 0.2", "0.05 to 0.2", "below 0.05"]
    np.testing.assert_allclose(fit.bandwidths[1:] / fit.bandwidths[:-1], 0.5)


def test_scales_need_only_coordinates(fit):
    bands = fit.scales(pd.DataFrame({"x": [0.5, None], "y": [0.5, 0.5]}, index=["a", "b"]))
    assert bands.loc["a"].notna().all() and bands.loc["b"].isna().all()
    assert fit.scales(DATA[:0]).shape == (0, 3)
    with pytest.raises(nl.ModelError, match="lacks 'y'"):
        fit.scales(DATA[["x"]])
    with pytest.raises(nl.ModelError, match="cuts"):
        fit.scales(cuts=[-1])


def test_draws_have_the_marginals_and_share_the_field(fit):
    new = pd.DataFrame({"x": [0.3, 0.3, 0.305, 0.8, 2.5], "y": [0.3, 0.3, 0.3, 0.8, 2.5], "z": 50.0})
    draws, table = fit.predict_draws(new, 20_000, seed=1), fit.predict(new)
    assert (np.abs(draws.mean(axis=0) - table.estimate) < 0.03 * table.std_error).all()
    np.testing.assert_allclose(draws.std(axis=0), table.std_error, rtol=0.02)
    np.testing.assert_allclose(draws[:, 0], draws[:, 1])
    assert np.corrcoef(draws.T)[0, 2] > 0.7 and abs(np.corrcoef(draws.T)[0, 3]) < 0.1
    assert fit.contrast(new[2:4], new[:1]).std_error.item() == pytest.approx(
        np.std(draws[:, 2:4].mean(axis=1) - draws[:, 0]), rel=0.02
    )


def test_a_contrast_of_a_covariate_is_its_coefficient(fit):
    contrast = fit.contrast(DATA.assign(z=DATA.z + 1), DATA)
    np.testing.assert_allclose(contrast.iloc[0], fit.summary().loc["z"], rtol=1e-6)


@pytest.mark.parametrize("side", [0.1, 0.25, 0.5, 1.0])
def test_regional_averages_are_about_as_uncertain_as_dense_kriging_says(fit, side):
    solution, field = fit._solution, fit._solution.field
    unit = (solution.points_of(DATA) - field.corner) / field.bandwidths[0]
    prior = 1e4 * (1 + np.outer(DATA.z, DATA.z)) + field.variances[-1] * np.eye(len(DATA))
    for level, variance in enumerate(field.variances[:-1]):
        splines = basis(unit, level, field.keys[field.starts[level] : field.starts[level + 1]]).toarray()
        prior += variance / (11 / 20) ** 2 * splines @ splines.T
    noise = field.family_values[0] ** 2 - field.variances[-1]  # the sites' effects lie hidden in the noise
    inside = ((DATA[["x", "y"]] - 0.5).abs().max(axis=1) <= side / 2).to_numpy()
    shares = inside / inside.sum()
    exact = noise * shares @ (shares - noise * np.linalg.solve(prior + noise * np.eye(len(DATA)), shares))
    ratio = fit.predict_draws(DATA[inside], 2000).mean(axis=1).std() / np.sqrt(exact)
    assert 0.85 < ratio < 1.15


def test_priors_on_coefficients_and_a_fixed_dispersion_are_honoured(fit):
    held = nl.fit("gaussian ~ z + cf(x, y)", DATA, priors={"z": 0.04, "gaussian.sd": 0.6})
    assert held.summary().loc["z"].tolist() == pytest.approx([0.04, 0, 0.04, 0.04])
    assert held.hyper().estimate["gaussian.sd"] == 0.6
    estimate, error = fit.summary().loc["z", ["estimate", "std_error"]]
    pulled = nl.fit("gaussian ~ z + cf(x, y)", DATA, priors={"z": stats.norm(estimate + 2 * error, error)})
    assert pulled.coef()["z"] == pytest.approx(estimate + error, abs=0.1 * error)


def test_a_field_alone():
    fit = nl.fit("gaussian ~ 0 + cf(x, y)", DATA[:300])
    assert fit.summary().empty and fit.predict_draws(n=2).shape == (2, 300)
    np.testing.assert_allclose(fit.scales().sum(axis=1), fit.predict().estimate)


def test_degrees_give_bandwidths_in_kilometres(fit):
    degrees = nl.fit("gaussian ~ z + cf(lon, lat)", DATA.assign(lon=DATA.x + 30, lat=DATA.y - 0.5))
    assert degrees.bandwidths[0] == pytest.approx(111.2 * fit.bandwidths[0], rel=1e-3)
    assert np.abs(degrees.predict().estimate - fit.predict().estimate).max() < 0.1


def test_it_pickles(fit):
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(fit)).predict(), fit.predict())


@pytest.mark.parametrize("name", ["logLik", "loo", "waic", "check", "effect", "sample", "theta", "modes", "weights"])
def test_members_of_the_grid_name_gp(fit, name):
    with pytest.raises(nl.ModelError, match=rf"no {name}\. .*gp\(x, y\)"):
        getattr(fit, name)
    assert not hasattr(fit, name)


@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        ("poisson ~ cf(x, y) + (1 | g)", {}, "also has 'g'"),
        ("poisson ~ rw1(g) + cf(x, y)", {}, "other latent"),
        ("poisson ~ cf(x, y)", {"mode": "ml"}, "mode='ml'"),
        ("poisson ~ cf(x, y)", {"mode": "ep"}, "mode='ep'"),
        ("poisson ~ cf(x, y)", {"family": "poisson", "zero_inflation": "~ 1"}, "zero_inflation"),
        ("gamma ~ cf(x, y)", {"family": "lognormal"}, "not 'lognormal'"),
        ("gaussian ~ cf(x, y)", {"priors": {"cf(x, y).sd": 1.0}}, "not for 'cf"),
        ("gaussian ~ cf(x, y)", {"priors": {"gaussian.sd": stats.expon()}}, "not for 'gaussian.sd'"),
    ],
)
def test_what_it_cannot_fit_names_gp(formula, options, cause):
    with pytest.raises(nl.ModelError, match=rf"{cause}.*gp\(x, y\)"):
        nl.fit(formula, DATA, **options)
