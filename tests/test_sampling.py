import sys

import catalogue
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import nestlap as nl
from nestlap.results.sampling import joint_draws

DATA = catalogue.frame()


def test_draws_have_the_dense_joint_covariance():
    priors = {"Intercept": stats.norm(1, 2), "x": stats.norm(0, 3), "g.sd": 0.7, "gaussian.sd": 0.5}
    draws = nl.fit("real ~ x + (1 | g)", DATA, priors=priors).sample(20000)
    names = ["Intercept", "x", *(f"g[{g}]" for g in range(10))]
    design, prior = np.column_stack([np.ones(120), DATA.x, np.eye(10)[DATA.g]]), np.diag(1 / np.r_[4, 9, [0.49] * 10])
    covariance = np.linalg.inv(prior + design.T @ design / 0.25)
    mean, sd = covariance @ (design.T @ DATA.real / 0.25 + prior[0]), np.sqrt(covariance.diagonal())
    np.testing.assert_allclose((draws[names].mean() - mean) / sd, 0, atol=0.03)
    np.testing.assert_allclose((draws[names].cov() - covariance) / np.outer(sd, sd), 0, atol=0.04)
    assert (draws["g.sd"] == 0.7).all()


def test_hyperparameters_go_with_their_effects_and_points_keep_their_weights():
    fit = nl.fit("binary ~ x + (1 | g) + (1 | h)", DATA, "binomial")
    draws = joint_draws(fit._solution, 20000, np.random.default_rng(0))
    shares = np.bincount(draws.points, minlength=len(fit.weights)) / 20000
    np.testing.assert_allclose(shares, fit.weights, atol=0.01)
    for name in ("g", "h"):
        assert stats.spearmanr(draws.scalars[f"{name}.sd"], draws.effects[name][1].std(axis=1)).statistic > 0.6


def test_draws_are_as_lopsided_as_the_table():
    fit = nl.fit("y ~ x", DATA.assign(y=DATA.x > 0), "binomial")
    draws, row = fit.sample(20000)["x"], fit.summary().loc["x"]
    assert stats.skew(draws) > 0.3
    np.testing.assert_allclose(draws.quantile([0.025, 0.975]), row[["lower", "upper"]], atol=0.08 * row.std_error)


def test_names_are_the_users_own():
    data = DATA.assign(g=DATA.g.map("abcdefghij".__getitem__))
    draws = nl.fit("real ~ x + (1 | g) + (0 + x | g) + ar1(t, group_var=h)", data, mode="laplace").sample(2, seed=1)
    assert {"x", "g.sd", "g.sd[x]", "g[a, Intercept]", "g[j, x]", "ar1(t | h)[3, 5]"} < set(draws)
    assert draws.columns.is_unique


def test_shares_equal_those_of_the_draws():
    data = DATA.assign(w=1 + np.arange(120) % 3, level=1e6 + DATA.real)
    fit = nl.fit("level ~ x + C(h) + offset(z) + (1 + x | g) + rw1(t)", data, weights="w")
    rows, draws = data.loc[data.index.repeat(data.w)], fit.sample(20000)

    def at(pattern, labels):
        return draws[[pattern.format(label) for label in labels]].to_numpy()

    draws["C(h)[T.0]"], x = 0.0, rows.x.to_numpy()
    parts = {
        "fixed": np.outer(draws.x, x) + at("C(h)[T.{}]", rows.h),
        "g": at("g[{}, Intercept]", rows.g) + at("g[{}, x]", rows.g) * x,
        "rw1(t)": at("rw1(t)[{}]", rows.t),
    }
    variances = pd.DataFrame({name: part.var(axis=1) for name, part in parts.items()})
    shares = variances.div(variances.sum(axis=1), axis=0)
    table = sum(fit.variance_shares(level=0.8, seed=seed) for seed in range(5)) / 5
    assert table.index.tolist() == list(parts)
    expected = np.column_stack([shares.mean(), shares.std(), shares.quantile(0.1), shares.quantile(0.9)])
    np.testing.assert_allclose(table, expected, atol=0.01)


@pytest.mark.parametrize(
    ("formula", "shares"),
    [("real ~ 1", [1]), ("real ~ 0 + offset(x)", [1]), ("real ~ (1 | g)", [0, 1]), ("real ~ 0 + (1 | g)", [0, 1])],
)
def test_a_constant_fixed_part(formula, shares):
    fit = nl.fit(formula, DATA)
    np.testing.assert_allclose(fit.variance_shares().estimate, shares, atol=1e-9)
    assert len(fit.sample(1)) == 1


@pytest.mark.filterwarnings(r"ignore:\s*ArviZ is undergoing:FutureWarning")
def test_arviz_gets_coherent_draws():
    arviz = pytest.importorskip("arviz")
    fit = nl.fit("count ~ I(x / 2) + (1 | g)", DATA.assign(count=DATA["count"].mask(DATA.index == 0)), "poisson")
    exported = fit.to_arviz(500)
    posterior, rows = exported.posterior, DATA[1:]
    eta = posterior["Intercept"].values.T + posterior["I(x ÷ 2)"].values.T * rows.x.to_numpy() / 2
    eta += posterior["g"].sel(g_level=rows.g.astype(str).to_numpy()).values[0]
    densities = exported.log_likelihood["count"].values[0]
    assert np.abs(densities - stats.poisson.logpmf(rows["count"], np.exp(eta))).mean() < 0.01
    assert exported.posterior_predictive["count"].shape == (1, 500, 119)
    assert exported.observed_data["count"].values.tolist() == rows["count"].tolist()
    assert {"g.sd", "g[9]"} < set(arviz.summary(exported, kind="stats").index)


def test_without_arviz_the_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "arviz", None)
    with pytest.raises(nl.ModelError, match="pip install arviz"):
        nl.fit("real ~ x", DATA).to_arviz()
