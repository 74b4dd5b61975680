"""The coarse-to-fine fitter, against dense algebra and against the truth in simulations."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import BSpline
from scipy.special import expit

from nestlap.errors import ModelError
from nestlap.families import Observations, family
from nestlap.multiscale import MultiscaleFit, fit_multiscale
from nestlap.multiscale.lattice import Lattice, basis, sum_of_squares
from nestlap.multiscale.smoother import Smoother
from nestlap.terms.coarse_to_fine import spatial_cf
from nestlap.terms.protocol import Context

RESPONSES = {
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta)),
    "binomial": lambda rng, eta: rng.binomial(1, expit(eta)),
    "negbin": lambda rng, eta: rng.poisson(rng.gamma(3, np.exp(eta) / 3)),
    "gamma": lambda rng, eta: rng.gamma(3, np.exp(eta) / 3),
    "gaussian": lambda rng, eta: rng.normal(eta, 0.5),
}


def matern(rng, points, range_, waves=200):
    """A Matérn field (ν = 3/2, variance 1), as a sum of waves drawn from its spectrum."""
    frequencies = rng.normal(size=(waves, 2)) / np.sqrt(rng.chisquare(3, (waves, 1))) * np.sqrt(12) / range_
    return np.cos(points @ frequencies.T + rng.uniform(0, 2 * np.pi, waves)).sum(axis=1) * np.sqrt(2 / waves)


def simulate(name, rows, seed=0, points=None):
    """Sites, a design whose covariate is half spatial, η and the response."""
    rng = np.random.default_rng(seed)
    points = rng.random((rows, 2)) if points is None else points
    design = np.column_stack([np.ones(rows), (matern(rng, points, 0.3) + rng.normal(size=rows)) / 2])
    eta = design @ [0.5, 0.7] + matern(rng, points, 0.3)
    return points, design, eta, RESPONSES[name](rng, eta)


def bind(name, y, offset, weights=None):
    ones = np.ones(len(y))
    observations = Observations(np.asarray(y, dtype=float), ones, ones if weights is None else weights)
    scale = family(name).scales(observations, offset)[0]
    return family(name).bind(observations, scale, scale), scale


def fit(name, points, design, y, offset=None, weights=None, **options):
    offset = np.zeros(len(y)) if offset is None else offset
    likelihood, scale = bind(name, y, offset, weights)
    return fit_multiscale(points, design, offset, likelihood, scale=scale, **options)


@pytest.fixture(scope="module")
def counts():
    points, design, _, y = simulate("poisson", 600)
    return points, design, y, fit("poisson", points, design, y)


def test_splines_are_scipys():
    points = np.random.default_rng(0).random((400, 2))
    knots = Lattice(points, 30).knots[2]
    across, along = (BSpline.design_matrix(axis, np.arange(-2, 7) / 4, 2).toarray() for axis in points.T)
    expected = (across[:, :, None] * along[:, None, :]).reshape(len(points), -1)
    assert_allclose(basis(points, 2, knots).toarray(), expected, atol=1e-14)
    assert_allclose(sum_of_squares(points, 2), (expected**2).sum(axis=1))


def test_smoother_solves_the_dense_system_on_clustered_sites():
    rng = np.random.default_rng(1)
    points = rng.choice(rng.uniform(0.2, 0.8, (4, 2)), 200) + rng.normal(0, 0.02, (200, 2))
    lattice = Lattice(points, 100)
    design, weights = np.column_stack([np.ones(200), rng.normal(size=200)]), rng.exponential(5, 200)
    variances = rng.uniform(0.05, 1, len(lattice.layers))
    columns = np.hstack([design, *(basis(points, r, knots).toarray() for r, knots in enumerate(lattice.knots))])
    prior = np.diag(np.r_[0.1, 0.1, 1 / lattice.per_knot(variances)])
    target = rng.normal(size=(len(prior), 3))
    found = Smoother(lattice, variances, weights, design, prior[:2, :2]).solve(target, np.zeros_like(target), 1e-18)
    assert_allclose(found, np.linalg.solve(columns.T @ (columns * weights[:, None]) + prior, target), atol=1e-7)


@pytest.mark.parametrize("repeats", [1, 3])
def test_gaussian_fit_is_dense_kriging_at_the_fitted_variances(repeats):
    rng = np.random.default_rng(2)
    sites = rng.random((300, 2))
    points, design, _, y = simulate("gaussian", 300 * repeats, points=np.repeat(sites, repeats, axis=0))
    y += (repeats > 1) * np.repeat(rng.normal(0, 0.4, 300), repeats)
    result = fit("gaussian", points, design, y)

    everywhere = np.vstack([points, rng.uniform(-0.02, 1.02, (300, 2))])
    x = np.vstack([design, np.column_stack([np.ones(300), rng.normal(size=300)])])
    unit = (everywhere - result.corner) / result.bandwidths[0]
    covariance = (repeats > 1) * result.variances[-1] * (everywhere[:, :1] == everywhere[:, 0])
    for level, variance in enumerate(result.variances[:-1]):
        knots = np.arange(-3, 2**level + 4) / 2**level
        across, along = (BSpline.design_matrix(axis, knots, 2).toarray() for axis in unit.T)
        covariance = covariance + variance / 0.55**2 * (across @ across.T) * (along @ along.T)
    n = len(y)
    inverse = np.linalg.inv(covariance[:n, :n] + result.family_values[0] ** 2 * np.eye(n))
    beta_covariance = np.linalg.inv(design.T @ inverse @ design)
    beta = beta_covariance @ design.T @ inverse @ y
    kriging = covariance[:, :n] @ inverse
    left = x - kriging @ design
    variance = (
        covariance.diagonal() - (kriging * covariance[:, :n]).sum(axis=1) + (left @ beta_covariance * left).sum(1)
    )
    variance += (repeats == 1) * result.variances[-1]

    found_mean, found_variance = result.predict(everywhere, x)
    assert_allclose(result.covariance, beta_covariance, rtol=0.01, atol=1e-5)
    assert np.all(np.abs(result.coefficients - beta) < 0.05 * np.sqrt(beta_covariance.diagonal()))
    assert np.all(np.abs(found_mean - kriging @ y - left @ beta) < 0.1 * np.sqrt(variance))
    assert_allclose(np.sqrt(found_variance), np.sqrt(variance), rtol=0.25)
    assert np.mean(found_variance / variance) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("name", "dispersion"), [("poisson", []), ("binomial", []), ("negbin", [3]), ("gamma", [3]), ("gaussian", [0.5])]
)
def test_families_recover_the_truth_with_honest_intervals(name, dispersion):
    covered, slope_scores, values, errors = [], [], [], []
    for seed in range(6):
        points, design, eta, y = simulate(name, 2000, seed)
        result = fit(name, points[:1500], design[:1500], y[:1500])
        mean, variance = result.predict(points[1500:], design[1500:])
        assert result.converged
        covered.append(np.abs(mean - eta[1500:]) < 1.96 * np.sqrt(variance))
        errors.append(mean - eta[1500:])
        slope_scores.append((result.coefficients[1] - 0.7) / np.sqrt(result.covariance[1, 1]))
        values.append(result.family_values)
    assert 0.92 < np.mean(covered) < 0.98
    assert np.sqrt(np.mean(np.square(errors))) < (0.6 if name == "binomial" else 0.4)
    assert np.sum(np.square(slope_scores)) < 22.5  # the 99.9% point of χ² on 6 degrees of freedom
    assert_allclose(np.mean(values, axis=0), dispersion, rtol=0.12)


def test_intervals_hold_between_sites_when_there_is_little_noise():
    rng = np.random.default_rng(3)
    points, ones = rng.random((3000, 2)), np.ones((3000, 1))
    field = matern(rng, points, 0.1, waves=1000)
    result = fit("gaussian", points[:2000], ones[:2000], rng.normal(field[:2000], 0.01))
    mean, variance = result.predict(points[2000:], ones[2000:])
    assert 0.9 < np.mean(np.abs(mean - field[2000:]) < 1.96 * np.sqrt(variance)) < 0.99


def test_extra_poisson_variation_goes_to_the_sites():
    rng = np.random.default_rng(4)
    points, design, eta, _ = simulate("poisson", 2000)
    offset = rng.normal(2, 1.5, 2000)
    eta += rng.normal(0, 0.5, 2000)
    result = fit("poisson", points, design, rng.poisson(np.exp(eta + offset)), offset)
    mean, variance = result.predict(points, design)
    assert np.sqrt(result.variances[-1]) == pytest.approx(0.5, abs=0.06)
    assert 0.92 < np.mean(np.abs(mean - eta) < 1.96 * np.sqrt(variance)) < 0.98


def test_windows_of_zero_counts_do_not_drag_the_field_down():
    rng = np.random.default_rng(5)
    points, ones = rng.random((5000, 2)), np.ones((5000, 1))
    eta = -2.5 + 1.5 * matern(rng, points, 0.3)
    y = rng.poisson(np.exp(eta))
    assert (np.histogram2d(*points.T, bins=10, weights=y)[0] == 0).sum() >= 10
    mean, variance = fit("poisson", points, ones, y).predict(points, ones)
    assert np.all(np.abs(mean - eta) < np.minimum(3, 4.5 * np.sqrt(variance)))


def test_a_region_where_counts_are_impossible_does_not_harm_the_rest():
    rng = np.random.default_rng(5)
    points, ones = rng.random((3000, 2)), np.ones((3000, 1))
    y = rng.poisson(3, 3000) * (points[:, 0] > 0.4)
    result = fit("poisson", points, ones, y)
    mean, variance = result.predict(points, ones)
    empty, full = points[:, 0] < 0.3, points[:, 0] > 0.5
    assert result.converged
    assert np.exp(mean + 1.96 * np.sqrt(variance))[empty].max() < 0.1
    assert np.sqrt(np.mean((mean[full] - np.log(3)) ** 2)) < 0.2
    assert variance[empty].min() > np.median(variance[full])


def test_hold_out_adds_layers_only_for_a_field_that_has_them():
    rng = np.random.default_rng(6)
    points, ones = rng.random((4000, 2)), np.ones((4000, 1))
    smooth, rough = (fit("gaussian", points, ones, rng.normal(matern(rng, points, r), 0.2)) for r in (1.0, 0.04))
    assert len(rough.bandwidths) > len(smooth.bandwidths)
    assert len(rough.validation) == len(rough.bandwidths) + 1
    assert rough.validation.argmin() == len(rough.bandwidths)
    assert rough.default_cuts()[0] < smooth.default_cuts()[1]


def test_knots_follow_the_sites_whatever_their_layout():
    rng = np.random.default_rng(7)
    uniform = rng.random((2000, 2))
    layouts = [uniform, uniform * [1, 1e-4], np.round(uniform, 1), rng.choice(uniform[:5], 2000) + 1e-3 * uniform]
    sizes = [len(fit("poisson", points, np.ones((2000, 1)), rng.poisson(2, 2000)).keys) for points in layouts]
    assert max(sizes) < 1.5 * sizes[0]


def test_variance_grows_away_from_the_data_up_to_the_fields(counts):
    *_, result = counts
    away = np.column_stack([[0.5, 1.05, 1.2, 1.6, 50, 1e300], np.full(6, 0.5)])
    variance = result.predict(away, np.tile([1.0, 0.0], (6, 1)))[1]
    assert np.all(np.diff(variance[:5]) > 0)
    assert_allclose(variance[4:], result.variances.sum() + result.covariance[0, 0])
    assert_array_equal(result.bands(away[4:]), 0)


def test_a_row_does_not_depend_on_its_batch(counts):
    points, design, _, result = counts
    rng = np.random.default_rng(8)
    many = np.vstack([rng.uniform(-1, 2, (70_000, 2)), points])
    x = np.resize(design, many.shape)
    together = np.array(result.predict(many, x))
    for row in (0, 65_536, len(many) - 1):
        assert_allclose(np.ravel(result.predict(many[[row]], x[[row]])), together[:, row], rtol=1e-12)
    assert result.predict(many[:0], x[:0])[0].shape == (0,)


@pytest.mark.parametrize(("cuts", "count"), [(None, 3), ([], 1), (0.1, 2), ([0.01, 0.3, 5], 4)])
def test_bands_add_up_to_the_field(counts, cuts, count):
    points, design, _, result = counts
    points = np.vstack([points[:300], points[300:] + 0.01])
    bands = result.bands(points, cuts)
    assert bands.shape[1] == count
    assert_allclose(bands.sum(axis=1), result.predict(points, 0 * design)[0], atol=1e-12)


def test_default_bands_recover_three_parts():
    rng = np.random.default_rng(9)
    points = rng.random((8000, 2))
    parts = [matern(rng, points, range_) for range_ in (0.6, 0.15, 0.04)]
    parts = [part / part.std() / np.sqrt(3) for part in parts]
    bands = fit("poisson", points, np.ones((8000, 1)), rng.poisson(np.exp(0.5 + sum(parts)))).bands(points)
    correlations = [np.corrcoef(band, part)[0, 1] for band, part in zip(bands.T, parts, strict=True)]
    assert np.all(np.greater(correlations, [0.7, 0.35, 0.55]))


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.floats(-6, 6), st.floats(-1000, 1000), st.booleans())
def test_order_and_units_and_origin_do_not_matter(seed, log_unit, origin, gridded):
    points = np.column_stack(np.divmod(np.arange(289), 17)) / 16 if gridded else None
    points, design, _, y = simulate("poisson", 289, seed, points)
    order, unit = np.random.default_rng(seed).permutation(289), 10**log_unit
    moved = (points + origin) * unit
    first, second = fit("poisson", points, design, y), fit("poisson", moved[order], design[order], y[order])
    assert_allclose(second.predict(moved, design), first.predict(points, design), atol=1e-6)
    assert_allclose(second.default_cuts(), unit * first.default_cuts(), rtol=1e-6)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_units_of_a_gaussian_response_do_not_matter(unit):
    points, design, _, y = simulate("gaussian", 300)
    (mean, variance), scaled = (fit("gaussian", points, design, y * k).predict(points, design) for k in (1, unit))
    assert_allclose([scaled[0] / unit, scaled[1] / unit**2], [mean, variance], atol=1e-6)


@pytest.mark.parametrize("name", ["poisson", "negbin", "gaussian"])
def test_weights_are_repeated_rows(name):
    points, design, _, y = simulate(name, 300, points=np.tile(np.random.default_rng(1).random((150, 2)), (2, 1)))
    weights = np.random.default_rng(0).integers(1, 4, 300)
    rows = np.repeat(np.arange(300), weights)
    weighted = fit(name, points, design, y, weights=weights.astype(float))
    repeated = fit(name, points[rows], design[rows], y[rows])
    assert_allclose(weighted.predict(points, design), repeated.predict(points, design), atol=1e-6)
    assert_allclose(weighted.validation, repeated.validation)


def test_the_seed_decides_the_result_but_matters_little(counts):
    points, design, y, result = counts
    again, other = (fit("poisson", points, design, y, seed=seed) for seed in (0, 1))
    assert_array_equal(again.values, result.values)
    assert not np.array_equal(other.validation, result.validation)
    mean, variance = result.predict(points, design)
    assert np.mean((other.predict(points, design)[0] - mean) ** 2 / variance) < 0.02


def test_result_is_rebuilt_from_its_arrays(counts, tmp_path):
    points, design, _, result = counts
    np.savez(tmp_path / "fit.npz", **dataclasses.asdict(result))
    with np.load(tmp_path / "fit.npz") as stored:
        assert_array_equal(MultiscaleFit(**stored).predict(points, design), result.predict(points, design))


def test_a_fixed_dispersion_and_a_prior_on_the_coefficients_are_kept():
    points, design, _, y = simulate("gaussian", 300)
    likelihood, scale = bind("gaussian", y, np.zeros(300))
    likelihood.parameters = (dataclasses.replace(likelihood.parameters[0], fixed=0.4),)
    result = fit_multiscale(points, design, np.zeros(300), likelihood, precision=np.diag([0, 1e8]), scale=scale)
    assert result.family_values == [0.4]
    assert abs(result.coefficients[1]) < 1e-4
    assert result.covariance[1, 1] == pytest.approx(1e-8, rel=1e-3)


def test_no_fixed_effects(counts):
    points, design, y, full = counts
    offset = design @ full.coefficients
    result = fit("poisson", points, design[:, :0], y, offset)
    mean, variance = full.predict(points, design)
    assert np.mean((offset + result.predict(points, design[:, :0])[0] - mean) ** 2 / variance) < 0.02


def test_columns_that_only_one_row_has(counts):
    points, design, y, full = counts
    result = fit("poisson", points, np.column_stack([design, np.eye(600, 12)]), y)
    assert np.isfinite(result.values).all()
    assert result.coefficients[1] == pytest.approx(full.coefficients[1], abs=np.sqrt(full.covariance[1, 1]))


def test_an_exact_fit_is_finite():
    points, design, *_ = simulate("gaussian", 200)
    result = fit("gaussian", points, design, design @ [1, 2])
    assert_allclose(result.predict(points, design), [design @ [1, 2], np.zeros(200)], atol=1e-5)


def test_too_few_sites_are_refused():
    with pytest.raises(ModelError, match=r"have 4\. Use gp"):
        fit("poisson", np.tile([[0.0, 0], [0, 1], [1, 0], [1, 1]], (5, 1)), np.ones((20, 1)), np.arange(20))


@pytest.mark.parametrize("cuts", [[0], [-1, 1], [np.nan], [0.1, 0.1], "wide", [[1, 2]], [True]])
def test_bad_cuts_are_refused(counts, cuts):
    with pytest.raises(ModelError, match="cuts must be"):
        counts[-1].bands(counts[0], cuts)


def test_the_term_names_gp_when_it_is_combined():
    term = spatial_cf(["x", "y"])
    assert (term.label, spatial_cf(["x", "y"], name="map").label) == ("cf(x, y)", "map")
    with pytest.raises(ModelError, match=r"gp\(x, y\)"):
        term.build(Context(pd.DataFrame(), np.ones(0)))


@pytest.mark.parametrize("arguments", [("xy",), (["x"],), (["x", "x"],), (["x", "y"], "yes"), (["x", "y"], None, "")])
def test_bad_terms_are_refused(arguments):
    with pytest.raises(ModelError):
        spatial_cf(*arguments)
