"""Whole fits against posteriors that quadrature or a closed form gives exactly."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, log_expit, logsumexp

import nestlap as nl


def summarised(grid, log_density):
    """The mean, the sd and the distribution function of a density on a grid."""
    mass = np.exp(log_density - logsumexp(log_density))
    mean = mass @ grid
    return mean, np.sqrt(mass @ (grid - mean) ** 2), lambda at: np.interp(at, grid, np.cumsum(mass) - mass / 2)


def assert_marginal(row, grid, log_density, *, hyperparameter=False):
    mean, sd, cdf = summarised(grid, log_density)
    if hyperparameter:
        assert cdf(row["estimate"]) == pytest.approx(0.5, abs=0.03)
    else:
        assert row["estimate"] == pytest.approx(mean, abs=0.06 * sd)
        assert row["std_error"] == pytest.approx(sd, rel=0.05)
    assert cdf(row["lower"]) == pytest.approx(0.025, abs=0.008)
    assert cdf(row["upper"]) == pytest.approx(0.975, abs=0.008)


@pytest.mark.parametrize("sd", [0.0, 1.5])
def test_one_way_layout_with_few_groups(sd):
    rng, (groups, size) = np.random.default_rng(1), (5, 4)
    y = rng.normal(0, sd, (groups, 1)) + rng.normal(size=(groups, size))
    fit = nl.fit("y ~ 1 + (1 | g)", {"y": y.ravel(), "g": np.repeat(range(groups), size)})

    s, means = y.std(), y.mean(axis=1)
    grids = (np.arange(400) + 0.5) * s / 50, (np.arange(100) + 0.5) * s / 40, y.mean() + s * np.linspace(-6, 6, 241)
    between, within, level = np.meshgrid(*grids, indexing="ij", sparse=True)
    log_joint = stats.norm.logpdf(level, y.mean(), 5 * s) - (between + within) / s - 2 * np.log(s)
    log_joint = log_joint + sum(
        stats.norm.logpdf(mean, level, np.hypot(between, within / np.sqrt(size))) for mean in means
    )
    log_joint -= groups * ((size - 1) * np.log(np.sqrt(2 * np.pi) * within) + 0.5 * np.log(size))
    log_joint -= 0.5 * ((y - means[:, None]) ** 2).sum() / within**2

    cell = np.prod([grid[1] - grid[0] for grid in grids])
    assert fit.logLik() == pytest.approx(logsumexp(log_joint) + np.log(cell), abs=0.03)
    assert_marginal(fit.hyper().loc["g.sd"], grids[0], logsumexp(log_joint, (1, 2)), hyperparameter=True)
    assert_marginal(fit.hyper().loc["gaussian.sd"], grids[1], logsumexp(log_joint, (0, 2)), hyperparameter=True)
    assert_marginal(fit.summary().loc["Intercept"], grids[2], logsumexp(log_joint, (0, 1)))


def test_a_dozen_hyperparameters():
    """Separate studies with known noise and no coefficients have independent sds, each with a posterior on a line."""
    rng, studies, groups = np.random.default_rng(7), 12, 8
    y = rng.normal(size=(studies, groups)) * np.hypot(np.resize([0.0, 1.0, 3.0], studies), 1)[:, None]
    data = pd.DataFrame({"y": y.ravel()})
    for study in range(studies):
        data[f"g{study}"] = np.tile(range(groups), studies)
        data[f"in{study}"] = np.repeat(np.arange(studies) == study, groups).astype(float)
    formula = "y ~ 0 + " + " + ".join(f"(0 + in{study} | g{study})" for study in range(studies))
    names = [f"g{study}.sd[in{study}]" for study in range(studies)]
    fit = nl.fit(formula, data, priors={"gaussian.sd": 1.0} | dict.fromkeys(names, stats.expon(scale=2)))

    grid = (np.arange(3000) + 0.5) / 100
    log_joints = stats.norm.logpdf(y[..., None], 0, np.hypot(grid, 1)).sum(axis=1) + stats.expon.logpdf(grid, scale=2)
    assert fit.converged
    assert fit.logLik() == pytest.approx((logsumexp(log_joints, axis=1) + np.log(0.01)).sum(), abs=0.15)
    for name, log_joint in zip(names, log_joints, strict=True):
        assert_marginal(fit.hyper().loc[name], grid, log_joint, hyperparameter=True)


@pytest.fixture(scope="module")
def binary_panel():
    """A few binary visits a subject, where Laplace's method fails, with the exact posterior on a grid."""
    rng, (subjects, visits) = np.random.default_rng(2), (80, 5)
    dose = np.linspace(-0.5, 0.5, visits)
    y = rng.random((subjects, visits)) < expit(-1.5 + dose + rng.normal(0, 3, (subjects, 1)))
    data = pd.DataFrame({"y": y.ravel(), "dose": np.tile(dose, subjects), "id": np.repeat(range(subjects), visits)})
    level, sd, eta = np.linspace(-6, 2, 161), np.linspace(1, 8, 141), np.linspace(-45, 45, 901)
    by_subject = y @ log_expit(eta + dose[:, None]) + ~y @ log_expit(-eta - dose[:, None])
    population = stats.norm.pdf(eta, level[:, None, None], sd[:, None]) * 0.1
    mass = population @ np.exp(by_subject).T
    centre = np.log((y.sum() + 0.5) / (y.size - y.sum() + 0.5))
    log_joint = np.log(mass).sum(axis=2) - sd + stats.norm.logpdf(level, centre, 5)[:, None] + 2 * np.log(0.05)
    quiet = int(np.flatnonzero(~y.any(axis=1))[0])
    others = np.exp(log_joint - log_joint.max()) / mass[..., quiet]
    own = np.log(np.tensordot(others, population, 2)) + by_subject[quiet]
    return data, level, sd, log_joint, (quiet * visits + visits // 2, eta, own)


def test_binary_panel_is_right_by_default(binary_panel):
    data, level, sd, log_joint, (row, eta, own) = binary_panel
    fit = nl.fit("y ~ 1 + offset(dose) + (1 | id)", data, family="binomial")
    assert fit.backend == "ep"
    assert "subject by subject" in fit.selection_reason
    assert fit.logLik() == pytest.approx(logsumexp(log_joint), abs=0.15)
    assert_marginal(fit.summary().loc["Intercept"], level, logsumexp(log_joint, 1))
    assert_marginal(fit.hyper().loc["id.sd"], sd, logsumexp(log_joint, 0), hyperparameter=True)
    assert_marginal(fit.predict().iloc[row], eta, own)


def test_laplace_alone_misses_the_binary_panel(binary_panel):
    data, _, _, log_joint, _ = binary_panel
    fit = nl.fit("y ~ 1 + offset(dose) + (1 | id)", data, family="binomial", mode="nested_laplace")
    assert abs(fit.logLik() - logsumexp(log_joint)) > 1


def test_auto_keeps_laplace_where_it_is_accurate():
    rng = np.random.default_rng(3)
    g, x = np.repeat(range(20), 30), rng.normal(size=600)
    data = {"y": rng.poisson(np.exp(3 + 0.2 * x + rng.normal(0, 0.5, 20)[g])), "x": x, "g": g}
    assert nl.fit("y ~ x + (1 | g)", data, family="poisson").backend == "nested_laplace"


@pytest.mark.parametrize("jitter", [0.0, 0.3])
def test_a_level_of_zeros_is_one_sided(jitter):
    rng = np.random.default_rng(4)
    level, offset = np.repeat(["a", "b", "none"], 40), jitter * rng.normal(size=120)
    y = rng.poisson(2 * np.exp(offset)) * (level != "none")
    fit = nl.fit("y ~ 0 + level + offset(o)", {"y": y, "level": level, "o": offset}, family="poisson")

    grid = np.linspace(-60, 5, 6501)
    centre = np.log((y.sum() + 0.5) / 120) - offset.mean()
    log_density = stats.norm.logpdf(grid, centre, 5 * np.sqrt(3)) - np.exp(offset[80:]).sum() * np.exp(grid)
    assert_marginal(fit.summary().loc["level[none]"], grid, log_density)
    new = {"level": ["none"], "o": [0.0]}
    mean_count = np.exp(logsumexp(log_density + grid) - logsumexp(log_density))
    assert fit.predict(new, type="response")["mean"].item() == pytest.approx(mean_count, rel=0.4)
    draws = fit.predict_draws(new, 20_000, seed=0)[:, 0]
    np.testing.assert_allclose(np.quantile(draws, [0.025, 0.975]), fit.predict(new).iloc[0, 2:], rtol=0.03)


def test_one_huge_count_among_small_ones():
    y = np.r_[10_000, np.tile([1, 2, 3], 20)[1:]]
    fit = nl.fit("y ~ 0 + arm", {"y": y, "arm": np.repeat(["a", "b"], 30)}, family="poisson")
    np.testing.assert_allclose(fit.coef(), np.log(y.reshape(2, 30).mean(axis=1)), atol=0.02)


def test_a_level_with_one_event_has_its_limits():
    y, level = np.r_[np.tile([1, 2, 3], 10), 1, np.zeros(29)], np.repeat(["common", "rare"], 30)
    fit = nl.fit("y ~ 0 + level", {"y": y, "level": level}, family="poisson")
    grid = np.linspace(-30, 3, 3301)
    log_density = stats.norm.logpdf(grid, np.log(61.5 / 60), 5 * np.sqrt(2)) + grid - 30 * np.exp(grid)
    assert_marginal(fit.summary().loc["level[rare]"], grid, log_density)


def test_maximum_likelihood_of_a_balanced_layout_has_its_closed_form():
    rng, (groups, size) = np.random.default_rng(5), (12, 6)
    y = rng.normal(0, 2, (groups, 1)) + rng.normal(size=(groups, size))
    fit = nl.fit("y ~ 1 + (1 | g)", {"y": y.ravel(), "g": np.repeat(range(groups), size)}, mode="ml")
    within, total = y.var(axis=1, ddof=1).mean(), y.mean(axis=1).var()
    np.testing.assert_allclose(fit.hyper()["estimate"] ** 2, [total - within / size, within], rtol=1e-3)
    np.testing.assert_allclose(fit.summary().iloc[0, :2], [y.mean(), np.sqrt(total / groups)], rtol=1e-3)


def test_a_variance_of_zero_is_reached():
    rng = np.random.default_rng(6)
    y = rng.normal(size=(8, 5))
    data = {"y": (y - 0.9 * y.mean(axis=1, keepdims=True)).ravel(), "g": np.repeat(range(8), 5)}
    fit, without = nl.fit("y ~ 1 + (1 | g)", data, mode="ml"), nl.fit("y ~ 1", data, mode="ml")
    assert fit.converged
    assert fit.hyper().loc["g.sd", "estimate"] == pytest.approx(0, abs=1e-12)
    assert fit.logLik() == pytest.approx(without.logLik(), abs=1e-5)
    np.testing.assert_allclose(fit.summary(), without.summary(), atol=1e-4)


def test_many_coefficients_have_the_full_hessian_s_errors(monkeypatch):
    rng = np.random.default_rng(8)
    data = pd.DataFrame({"level": rng.integers(40, size=2000), "g": np.arange(2000) // 4})
    data["y"] = rng.logistic(np.sin(data.level) + rng.normal(0, 1.5, 500)[data.g]) > 0
    probed = nl.fit("y ~ C(level) + (1 | g)", data, "binomial", mode="ml").summary()
    monkeypatch.setattr("nestlap.inference.maximum_likelihood._FEW_COEFFICIENTS", 40)
    full = nl.fit("y ~ C(level) + (1 | g)", data, "binomial", mode="ml").summary()
    np.testing.assert_allclose(probed.std_error, full.std_error, rtol=0.02)
