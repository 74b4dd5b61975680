from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from dense_terms import check_term, context, covariance, dense, node_covariance
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import nestlap as nl
from nestlap.errors import ModelError
from nestlap.terms.grouped import Grouped

rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "g": np.tile(["b", "c", "a"], 6),
        "h": np.repeat([2, 1], 9),
        "f": np.repeat(["u", "v", "w"], 6),
        "x": rng.normal(3, 2, 18),
        "z": rng.normal(-1, 5, 18),
        "w": rng.normal(size=18),
    }
)
NEW = pd.DataFrame({"g": ["q", "a", "q", "p"], "x": [1.0, 2, -3, 4], "z": [0.0, 1, 2, 3], "w": [1.0, 0, 2, -1]})


def build(effects="1", correlated=True, frame=FRAME, **options):
    return Grouped(("g",), effects, correlated).build(context(frame, **options))


def reported_covariance(term, values, columns):
    report = term.report(np.array(values))
    sds = np.array([report["g.sd" if column == "Intercept" else f"g.sd[{column}]"] for column in columns])
    upper = np.array([[report.get(f"g.corr[{a}, {b}]", 0.0) for b in columns] for a in columns])
    return np.outer(sds, sds) * (upper + upper.T + np.eye(len(columns)))


@pytest.mark.parametrize(
    ("effects", "correlated", "columns", "values"),
    [
        ("1", True, ["Intercept"], [0.7]),
        ("0 + x", True, ["x"], [0.7]),
        ("1 + x", False, ["Intercept", "x"], [0.7, 0.2]),
        ("1 + x", True, ["Intercept", "x"], [0.7, 1.2, -0.4]),
        ("0 + x + z", True, ["x", "z"], [0.7, 1.2, 0.9]),
        ("x + z + w", True, ["Intercept", "x", "z", "w"], [0.7, 1.2, 0.3, 2, 0.5, -0.6, 0.1, 0.8, -0.3, 0.4]),
    ],
)
def test_rows_and_effects_have_the_reported_covariance(effects, correlated, columns, values):
    term = build(effects, correlated)
    check_term(term, values, FRAME)
    block, rows = reported_covariance(term, values, columns), pd.concat([FRAME, NEW])
    matrix, groups = rows.assign(Intercept=1.0)[columns].to_numpy(), rows.g.to_numpy()
    assert_allclose(
        covariance(term, values, rows), (groups[:, None] == groups) * (matrix @ block @ matrix.T), atol=1e-9
    )
    to_user = dense(term.effects().design)
    assert_allclose(to_user @ node_covariance(term, values) @ to_user.T, np.kron(np.eye(3), block), atol=1e-9)


def test_effects_are_indexed_by_the_observed_labels():
    assert list(build().effects().labels) == ["a", "b", "c"]
    assert list(build("x").effects().labels[:3]) == [("a", "Intercept"), ("a", "x"), ("b", "Intercept")]
    nested = Grouped(("h", "f"), "x").build(context(FRAME))
    assert nested.name == "h:f"
    assert list(nested.effects().labels[1::2]) == [(1, "v", "x"), (1, "w", "x"), (2, "u", "x"), (2, "v", "x")]
    assert list(build().subjects[:3]) == [1, 2, 0]


@given(st.floats(-2000, 2000), st.floats(1e-3, 1e3))
def test_the_default_prior_ignores_the_origin_and_unit_of_a_slope(shift, unit):
    moved, values = build("x", frame=FRAME.assign(x=unit * (FRAME.x + shift))), [0.7, 1.2, -0.4]
    assert_allclose(covariance(moved, values), covariance(build("x"), values), atol=1e-8)


def test_a_given_prior_puts_the_bar_on_the_users_scale():
    term = build("x", given_priors=frozenset({"g.sd[x]"}), scale=2.0)
    assert_allclose(list(term.report(np.array([0.7, 1.2, -0.4])).values()), [0.7, 1.2, -0.4])
    assert_allclose([parameter.prior.mean for parameter in term.parameters[:2]], [2, 2 / np.sqrt(np.mean(FRAME.x**2))])
    check_term(term, [0.7, 1.2, -0.4], FRAME)


@pytest.mark.parametrize("given", [["x, z"], ["Intercept, w", "z, w"]])
def test_correlations_that_share_any_column_are_parameters_themselves(given):
    given = [f"g.corr[{pair}]" for pair in given]
    term, values = build("x + z + w", given_priors=frozenset(given)), [0.7, 1.2, 0.3, 2, 0.5, -0.6, 0.1, 0.8, -0.3, 0.4]
    check_term(term, values, FRAME)
    own, report = dict(zip([p.name for p in term.parameters], values, strict=True)), term.report(np.array(values))
    for name in [*given, "g.sd", "g.sd[x]", "g.sd[z]", "g.sd[w]"]:
        assert report[name] == pytest.approx(own[name])
    block = reported_covariance(term, values, ["Intercept", "x", "z", "w"])
    assert_allclose(node_covariance(term, values)[:4, :4], block * np.outer(term.units, term.units))


def test_numbers_may_fix_every_correlation():
    rows, sds = FRAME.assign(y=FRAME.w), {"g.sd": 0.7, "g.sd[x]": 0.2, "g.sd[z]": 0.1}
    correlations = {"g.corr[Intercept, x]": 0.5, "g.corr[Intercept, z]": -0.3, "g.corr[x, z]": 0.4}
    fit = nl.fit("y ~ (1 + x + z | g)", rows, priors=sds | correlations)
    scaled, groups = np.column_stack([np.full(18, 0.7), 0.2 * rows.x, 0.1 * rows.z]), rows.g.to_numpy()
    wanted = scaled @ np.array([[1, 0.5, -0.3], [0.5, 1, 0.4], [-0.3, 0.4, 1]]) @ scaled.T
    assert_allclose(fit.latent_covariance(rows), wanted * (groups[:, None] == groups), atol=1e-9)
    with pytest.raises(ModelError, match="positive definite"):
        nl.fit("y ~ (1 + x + z | g)", rows, priors=dict.fromkeys(correlations, -0.9))


def test_every_correlation_has_the_marginal_of_a_uniform_correlation_matrix():
    term = build("0 + x + z + w + h")
    normals = np.random.default_rng(1).standard_normal((10, 4000))
    report = term.report(np.column_stack([p.prior.value(z) for p, z in zip(term.parameters, normals, strict=True)]))
    for name in list(report)[4:]:
        assert stats.kstest(report[name], stats.beta(2, 2, loc=-1, scale=2).cdf).pvalue > 1e-3


def test_the_precision_is_accurate_near_a_correlation_of_one():
    rho = 1 - 2e-12
    gap = float(1 - Fraction(rho) ** 2)
    precision = build("x").precision(np.array([1.0, 1.0, rho]))
    assert_allclose(precision.entries[:3], np.array([1, -rho, 1]) / gap, rtol=1e-12)
    assert_allclose(precision.d_entries[2, :3], np.array([2 * rho, -1 - rho**2, 2 * rho]) / gap**2, rtol=1e-12)
    assert_allclose(precision.log_det, -3 * np.log(gap), rtol=1e-12)


def test_a_double_bar_gives_each_column_of_a_factor_an_sd():
    term = build("0 + f", correlated=False)
    assert [parameter.name for parameter in term.parameters] == ["g.sd[f[u]]", "g.sd[f[v]]", "g.sd[f[w]]"]
    same = (FRAME.g.to_numpy()[:, None] == FRAME.g.to_numpy()) & (FRAME.f.to_numpy()[:, None] == FRAME.f.to_numpy())
    assert_allclose(covariance(term, [1, 2, 3]), same * np.repeat([1, 4, 9], 6), atol=1e-12)


def test_bars_that_cannot_be_fitted_are_refused():
    with pytest.raises(ModelError, match="'x' has the same value"):
        build("x", frame=FRAME.assign(x=0.1))
    with pytest.raises(ModelError, match="Nothing varies"):
        build("0")
    with pytest.raises(ModelError, match=r"g\.corr\[z, w\].*share one column"):
        build("x + z + w", given_priors=frozenset({"g.corr[Intercept, x]", "g.corr[z, w]"}))
    with pytest.raises(ModelError, match=r"with \|\|"):
        build("C(x)")
