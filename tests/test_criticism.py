"""Scores against refits and closed forms, residuals against the normal, and checks against planted faults."""

from dataclasses import replace

import catalogue
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import nestlap as nl
from nestlap.results.criticism import groups
from nestlap.results.criticism.checks import check
from nestlap.results.latent_solution import LatentSolution

WIDE = stats.norm(0, 3)


def respond(rng, family, eta):
    if family == "poisson":
        return rng.poisson(np.exp(eta))
    return rng.binomial(1, special.expit(eta)) if family == "binomial" else rng.normal(eta, 0.5)


def panel(family, seed=0, subjects=12, visits=5, level=0.3, sd=0.7, extra=lambda rng, data: 0.0):
    rng = np.random.default_rng(seed)
    row = np.arange(subjects * visits)
    data = pd.DataFrame({"row": row, "g": row // visits, "t": row % visits, "x": rng.normal(size=len(row))})
    data = data.assign(arm=(data.x > 0) * 1.0, lon=rng.random(len(row)), lat=rng.random(len(row)))
    eta = level + 0.4 * data.x + rng.normal(0, sd, subjects)[data.g] + extra(rng, data)
    return data.assign(y=respond(rng, family, eta))


def chains(rng, count, length, rho):
    lags = np.abs(np.subtract.outer(range(length), range(length)))
    return (rng.normal(size=(count, length)) @ np.linalg.cholesky(rho**lags).T).ravel()


# No prior here depends on the data, so log p(some rows | the rest) is a difference of two evidences.
REFITS = {
    "gaussian": ("gaussian", "y ~ x + (1 | g)", {"x": WIDE, "g.sd": stats.expon(), "gaussian.sd": stats.expon()}, {}),
    "counts": ("poisson", "y ~ x + (1 | g)", {"x": WIDE, "g.sd": stats.expon()}, {}),
    "binary": ("binomial", "y ~ x + (1 | g)", {"x": WIDE, "g.sd": stats.expon()}, {}),
    "shared predictors": ("poisson", "y ~ arm + (1 | g)", {"arm": WIDE, "g.sd": 0.7}, {}),
    "narrow likelihood": ("poisson", "y ~ x + (1 | row)", {"x": WIDE, "row.sd": 0.7}, {"level": 9}),
    "chains": ("poisson", "y ~ x + ar1(t, group_var=g)", {"x": WIDE, "ar1(t | g).sd": 0.7, "ar1(t | g).rho": 0.8}, {}),
}


@pytest.mark.parametrize("case", REFITS)
def test_loo_agrees_with_refits(case):
    family, formula, priors, options = REFITS[case]
    data = panel(family, **options)

    def fitted(rows, mode="ep"):
        return nl.fit(formula, rows, family, priors={"Intercept": WIDE, **priors}, mode=mode)

    fit, whole = fitted(data, "auto"), fitted(data).logLik()
    for column, labels, tolerance in (("row", [0, 17, 31, 58], 0.05), ("g", [0, 5, 9], 0.15), ("t", [2], 0.15)):
        score = fit.loo() if column == "row" else fit.loo(column)
        refits = [whole - fitted(data[data[column] != label]).logLik() for label in labels]
        np.testing.assert_allclose(score.pointwise[labels], refits, atol=tolerance)


def known_gaussian():
    """A fit with no free hyperparameter, its data, and the covariance of the response."""
    data = panel("gaussian").sample(frac=0.8, random_state=0)
    priors = {"Intercept": WIDE, "x": WIDE, "g.sd": 0.7, "rw1(t).sd": 0.4, "gaussian.sd": 0.5}
    fit = nl.fit("y ~ x + (1 | g) + rw1(t)", data, priors=priors)
    return fit, data, 9 * (1 + np.outer(data.x, data.x)) + fit.latent_covariance().to_numpy() + 0.25 * np.eye(len(data))


@pytest.mark.parametrize("most_nodes", [0, 200])
@pytest.mark.parametrize("column", ["row", "g", "t", "arm"])
def test_gaussian_groups_are_exact_by_either_route(column, most_nodes, monkeypatch):
    monkeypatch.setattr(groups, "_MOST_NODES", most_nodes)
    fit, data, covariance = known_gaussian()

    def log_density(rows):
        return stats.multivariate_normal(cov=covariance[np.ix_(rows, rows)]).logpdf(data.y[rows])

    found = fit.loo(column).pointwise
    expected = [log_density(np.ones(len(data), bool)) - log_density(data[column] != each) for each in found.index]
    np.testing.assert_allclose(found, expected, atol=1e-7)


def test_gaussian_rows_and_residuals_are_exact():
    fit, data, covariance = known_gaussian()
    precision = np.linalg.inv(covariance)
    z = precision @ data.y / np.sqrt(precision.diagonal())
    np.testing.assert_allclose(fit.residuals(), z, atol=1e-8)
    np.testing.assert_allclose(fit.loo().pointwise, stats.norm.logpdf(z) + 0.5 * np.log(precision.diagonal()))


def test_both_routes_agree_on_counts(monkeypatch):
    fit = nl.fit("y ~ x + (1 | g)", panel("poisson", level=1.5), "poisson")
    dense = fit.loo("g").pointwise
    monkeypatch.setattr(groups, "_MOST_NODES", 0)
    np.testing.assert_allclose(fit.loo("g").pointwise, dense, atol=0.05)


def test_a_count_with_its_own_node_has_the_poisson_lognormal_density():
    y = np.array([0, 1, 3, 20, 400, 20_000])
    data = pd.DataFrame({"y": y, "row": range(len(y)), "level": 2.0})
    fit = nl.fit("y ~ 0 + offset(level) + (1 | row)", data, "poisson", priors={"row.sd": 3.0})
    eta = np.linspace(-20, 24, 44_001)[:, None]
    weights = stats.norm.pdf(eta[:, 0], 2, 3) * 1e-3
    np.testing.assert_allclose(fit.loo().pointwise, np.log(weights @ stats.poisson.pmf(y, np.exp(eta))), atol=2e-3)
    below, at_most = (weights @ stats.poisson.cdf(count, np.exp(eta)) for count in (y - 1, y))
    rank = special.ndtr(fit.residuals().to_numpy())
    assert (rank > below - 1e-3).all() and (rank < at_most + 1e-3).all()


def test_maximum_likelihood_matches_least_squares_without_each_row():
    data = panel("gaussian")
    fit = nl.fit("y ~ x", data, mode="ml")
    design, sd = np.column_stack([np.ones(len(data)), data.x]), fit.hyper().estimate["gaussian.sd"]
    hat = design @ np.linalg.pinv(design)
    kept = 1 - hat.diagonal()
    np.testing.assert_allclose(
        fit.loo().pointwise, stats.norm.logpdf((data.y - hat @ data.y) / kept, 0, sd / np.sqrt(kept)), rtol=1e-6
    )


@pytest.mark.parametrize("mode", ["ml", "laplace"])
def test_single_points_score_near_the_posterior(mode):
    data = panel("poisson", subjects=40)
    point, full = (nl.fit("y ~ x + (1 | g)", data, "poisson", mode=each) for each in (mode, "auto"))
    assert point.loo().elpd == pytest.approx(full.loo().elpd, abs=2)
    assert point.loo("g").elpd == pytest.approx(full.loo("g").elpd, abs=2)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_weights_are_replicates(family):
    data = panel(family).assign(w=lambda frame: 1 + frame.row % 3)
    weighted = nl.fit("y ~ x + (1 | g)", data, family, weights="w")
    repeated = nl.fit("y ~ x + (1 | g)", data.loc[data.index.repeat(data.w)], family)
    for score in (lambda fit: fit.loo(), lambda fit: fit.waic(), lambda fit: fit.loo("t")):
        one, other = score(weighted), score(repeated)
        np.testing.assert_allclose(one.pointwise, other.pointwise.groupby(level=0).sum(), atol=5e-3)
        assert one.se == pytest.approx(other.se, rel=1e-3)
        assert one.elpd == pytest.approx(one.pointwise.sum())


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_waic_agrees_with_draws(family):
    data = panel(family, level=1.5)
    known = {"gaussian.sd": 0.5} if family == "gaussian" else None
    fit = nl.fit("y ~ x + (1 | g)", data, family, priors=known)
    eta = fit.predict_draws(None, 20_000, seed=0)
    density = stats.norm.logpdf(data.y, eta, 0.5) if known else stats.poisson.logpmf(data.y, np.exp(eta))
    expected = special.logsumexp(density, axis=0, b=1 / len(eta)) - density.var(axis=0)
    np.testing.assert_allclose(fit.waic().pointwise, expected, rtol=0.02)


@pytest.mark.parametrize("family", catalogue.FAMILIES)
def test_every_family(family):
    fit = catalogue.fit("intercepts", family, mode="laplace")
    rows = fit.loo()
    np.testing.assert_allclose(fit.loo(np.arange(fit.nobs)).pointwise, rows.pointwise, atol=0.02)
    assert fit.waic().elpd == pytest.approx(rows.elpd, abs=1.0)
    assert 0.75 < fit.residuals().std() < 1.25
    assert list(fit.check().columns) == ["check", "finding", "statistic", "advice"]


def test_results_follow_the_callers_labels():
    data = panel("poisson").set_axis([f"r{i}" for i in range(60)]).assign(name=lambda frame: "s" + frame.g.astype(str))
    data["y"] = data.y.where(data.row != 7)
    fit, shuffled = (nl.fit("y ~ x + (1 | g)", each, "poisson") for each in (data, data.sample(frac=1, random_state=1)))
    assert fit.loo().pointwise.index.equals(data.index.drop("r7"))
    assert fit.residuals().isna().equals(data.y.isna().rename("residual"))
    np.testing.assert_allclose(shuffled.residuals()[data.index], fit.residuals(), atol=1e-3)
    assert not fit.residuals(seed=1).equals(fit.residuals(seed=2))
    named = fit.loo("name")
    assert list(named.pointwise.index) == sorted(set(data.name))
    assert repr(named) == f"Leave-group-out: elpd {named.elpd:.2f} (se {named.se:.2f}) over 12 points"
    for labels in (data.name.tolist(), data.name[::-1], data.name.drop("r7").to_numpy()):
        np.testing.assert_allclose(fit.loo(labels).pointwise, named.pointwise)


def test_bad_groups_are_refused():
    data = panel("gaussian")
    fit = nl.fit("y ~ x", data)
    for group, message in (
        ("subject", "column 'subject'"),
        ([1, 2, 3], "each of the 60 rows"),
        (data.g.where(data.row != 4), "missing in the rows 4"),
        (np.zeros(60), "one label"),
    ):
        with pytest.raises(nl.ModelError, match=message):
            fit.loo(group)


@pytest.mark.parametrize(("family", "level"), [("gaussian", 0), ("poisson", 0), ("poisson", 6), ("binomial", 0)])
def test_residuals_are_normal_when_each_row_has_a_node(family, level):
    data = panel(family, subjects=200, visits=10, level=level, sd=0, extra=lambda rng, _: chains(rng, 200, 10, 0.6))
    residuals = nl.fit("y ~ x + ar1(t, group_var=g)", data, family, mode="laplace").residuals()
    assert stats.kstest(residuals, "norm").pvalue > 0.01
    assert residuals.std() == pytest.approx(1, abs=0.05)


def test_gross_outliers_stay_finite():
    data = panel("poisson")
    data.loc[3, "y"] = 1000
    fit = nl.fit("y ~ arm", data, "poisson")
    assert np.isfinite([*fit.residuals(), fit.loo().elpd, fit.waic().elpd, fit.loo("g").elpd]).all()
    assert fit.residuals()[3] > 7


def study(family, extra=lambda rng, data: 0.0, seed=0, **options):
    return panel(family, seed, **{"subjects": 40, "visits": 10, "level": 1.0, **options}, extra=extra)


@pytest.mark.parametrize("family", ["gaussian", "poisson", "binomial"])
def test_check_is_quiet_on_right_models(family):
    alarms = [len(nl.fit("y ~ x + (1 | g)", study(family, seed=seed), family).check()) > 0 for seed in range(15)]
    assert sum(alarms) <= 1


@pytest.mark.parametrize("rho", [-0.8, 0.8])
def test_check_is_quiet_on_a_right_series(rho):
    data = study("poisson", lambda rng, _: chains(rng, 1, 400, rho), sd=0)
    assert nl.fit("y ~ x + ar1(row)", data, "poisson").check().empty


def test_check_is_not_misled_by_laplaces_mode():
    data = study("poisson", lambda rng, frame: rng.normal(0, 1, len(frame)), subjects=1000, level=0, sd=0)
    assert nl.fit("y ~ x + (1 | row)", data, "poisson", mode="laplace").check().empty


FAULTS = {
    "dispersion": ("poisson", lambda rng, data: rng.normal(0, 0.6, len(data)), "dispersion", "negbin"),
    "zeros": ("poisson", lambda rng, data: 1 - 30.0 * (rng.random(len(data)) < 0.15), "excess zeros", "zero_inflation"),
    "trend": ("poisson", lambda rng, data: 0.4 * np.sin(data.t / 1.5), "temporal correlation", "rw1(t)"),
    "memory": ("gaussian", lambda rng, data: chains(rng, 40, 10, 0.7), "temporal correlation", "ar1(t, group_var=g)"),
    "field": ("gaussian", lambda rng, data: np.sin(9 * data.lon) * data.lat, "spatial correlation", "gp(lon, lat)"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_check_finds_planted_faults(fault):
    family, extra, name, remedy = FAULTS[fault]
    findings = nl.fit("y ~ x + (1 | g)", study(family, extra), family).check().set_index("check")
    assert remedy in findings.advice[name]


def test_check_reads_dates_and_passes_over_what_only_looks_like_a_time():
    data = study("gaussian", lambda rng, data: np.sin(data.row / 30), sd=0)
    data = data[["x", "y"]].assign(seen=pd.date_range("2020-01-01", periods=400), visit="first", week=np.nan)
    data.loc[5, "seen"] = pd.NaT
    (finding,) = nl.fit("y ~ x", data).check().finding
    assert "close in 'seen'" in finding


def test_check_finds_a_map_that_changes():
    ring = {i: [(i + 1) % 40] for i in range(40)}
    data = study("gaussian", lambda rng, data: np.sin(data.g / 3 + 2.0 * data.t), sd=0)
    findings = nl.fit("y ~ x", data, spatial=nl.spatial_icar("g", ring)).check().set_index("check")
    assert "change with t" in findings.advice["spatial correlation"]


def test_check_finds_an_intercept_beside_a_slow_process():
    data = study("gaussian", lambda rng, data: chains(rng, 40, 10, 0.95), sd=0.5)
    findings = nl.fit("y ~ x + (1 | g) + ou(t, group_var=g)", data).check()
    assert findings.finding.str.contains("cannot tell g.sd from ou(t | g).sd", regex=False).any()


def test_check_finds_a_posterior_that_is_its_prior():
    data = panel("gaussian", subjects=3, visits=10, sd=0)
    findings = nl.fit("y ~ x + (1 + x | g)", data).check()
    assert findings.finding.str.contains("do not identify g.corr").any()


@pytest.mark.parametrize("mode", ["auto", "ml"])
def test_check_finds_bounds(mode):
    data = study("gaussian", sd=0).assign(count=lambda frame: 4 + frame.row % 3)
    data["y"] -= data.groupby("g").y.transform("mean")
    assert list(nl.fit("y ~ 1 + (1 | g)", data, mode=mode).check().check) == ["boundary"]
    findings = nl.fit("count ~ 1", data[["count"]], "negbin", mode=mode).check().set_index("check")
    assert "infinity" in findings.finding["boundary"]
    assert "underdispersed" in findings.finding["dispersion"]


def test_check_reports_a_search_that_did_not_converge():
    solution = nl.fit("y ~ x + (1 | g)", study("gaussian"))._solution
    stopped = LatentSolution(solution.model, solution.control, replace(solution.posterior, converged=False))
    assert list(check(stopped).check) == ["convergence"]


def test_groups_of_a_model_with_nothing_to_estimate_are_independent():
    data = panel("poisson")
    densities = pd.Series(stats.poisson.logpmf(data.y, np.exp(data.x)))
    fit = nl.fit("y ~ 0 + offset(x)", data, "poisson")
    np.testing.assert_allclose(fit.loo("g").pointwise, densities.groupby(data.g).sum())


def test_only_fits_of_one_response_are_compared():
    data = panel("binomial").assign(other=lambda rows: rows.y.to_numpy()[::-1], n=3)
    fit, shuffled = nl.fit("y ~ x", data, "binomial"), data.sample(frac=1, random_state=0, ignore_index=True)
    assert nl.compare_models(a=fit, b=nl.fit("y ~ x", shuffled, "binomial")).delta.max() < 1e-3
    for rival in (nl.fit("other ~ arm", data, "binomial"), nl.fit("y ~ x", data, "binomial", trials="n")):
        with pytest.raises(nl.ModelError, match="different rows or responses"):
            nl.compare_models(a=fit, b=rival)


def test_check_reads_a_map_with_an_island_and_an_unobserved_region():
    edges = pd.DataFrame({"a": range(38), "b": range(1, 39)})
    data = study("gaussian", lambda rng, data: np.sin(data.g / 3 + 2.0 * data.t), sd=0)
    fit = nl.fit("y ~ x", data.assign(y=data.y.where(data.g != 5)), spatial=nl.spatial_icar("g", edges))
    assert "spatial correlation" in set(fit.check().check)
