"""The Matérn field in every representation, against dense algebra on its Bessel-function covariance."""

import numpy as np
import pandas as pd
import pytest
from dense_terms import check_term, context, covariance, dense
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, sparse, special
from scipy.sparse.linalg import splu
from scipy.spatial.distance import cdist

import nestlap as nl
from nestlap.data.sites import EARTH_RADIUS, Coordinates, distinct_sites
from nestlap.errors import ModelError, ModelWarning
from nestlap.terms.gp import spatial_gp
from nestlap.terms.gp.layout import Places
from nestlap.terms.gp.matern import Matern
from nestlap.terms.gp.neighbours import Neighbourhoods
from nestlap.terms.gp.spde import Stencil

XY = ["x", "y"]
VARIANCE_ERROR = 0.05  # half of what an error of 5% in the sds allows
SMALL = {"exact": {}, "nngp": {"neighbours": 6}, "spde": {"resolution": 5}, "hsgp": {"resolution": 5}}


def scatter(count, seed=0, columns=XY):
    return pd.DataFrame(np.random.default_rng(seed).random((count, len(columns))), columns=columns)


def matern(a, b, nu, sd, range_):
    x = np.maximum(np.sqrt(8 * nu) / range_ * cdist(a, b), 1e-30)
    return sd**2 * 2 ** (1 - nu) / special.gamma(nu) * x**nu * special.kv(nu, x)


def build(frame, *arguments, columns=XY, **options):
    return spatial_gp(columns, *arguments, **options).build(context(frame))


def posterior(term, values, y, noise, new):
    """The log evidence of Gaussian data, without its 2π, and the field's means and sds at new rows."""
    precision, extension = term.precision(values), term.extend(new)(values)
    lower = sparse.csc_array((precision.entries, term.pattern), shape=(term.size, term.size))
    hessian = sparse.csc_array(lower + sparse.tril(lower, -1).T + term.design.T @ term.design / noise**2)
    factor = splu(hessian, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    score, rows = term.design.T @ y / noise**2, dense(extension.design)
    mean = factor.solve(score)
    log_ratio = precision.log_det - np.log(factor.U.diagonal()).sum()
    evidence = (log_ratio - y @ y / noise**2 + score @ mean) / 2 - len(y) * np.log(noise)
    return evidence, rows @ mean, np.sqrt((rows.T * factor.solve(rows.T)).sum(axis=0) + extension.variance)


@pytest.mark.parametrize("nu", [0.5, 1, 1.5, 2.5])
def test_correlation_is_the_bessel_function(nu):
    distances = np.concatenate([[0], np.geomspace(1e-9, 100, 3000)])
    values, _ = Matern(nu).correlation(distances, 0.7)
    assert_allclose(values, matern([[0]], distances[:, None], nu, 1, 0.7)[0], atol=1e-11, rtol=0)


@pytest.mark.parametrize("group_var", [None, "g"])
@pytest.mark.parametrize(("nu", "columns"), [(1, XY), (1.5, XY), (2.5, XY), (1, ["x"])])
@pytest.mark.parametrize("approx", SMALL)
def test_log_determinant_and_derivatives(approx, nu, columns, group_var):
    frame = scatter(20).iloc[np.arange(26) % 20].assign(g=list("ab") * 13)
    term = build(frame, nu, approx, columns=columns, group_var=group_var, **SMALL[approx])
    check_term(term, [0.7, 0.2], frame)


@pytest.mark.parametrize("approx", ["exact", "nngp"])
@pytest.mark.parametrize(("nu", "columns"), [(0.5, ["x"]), (1, XY), (1.5, XY), (2.5, ["x", "y", "z"])])
def test_covariance_at_fitted_and_new_sites_and_groups(approx, nu, columns):
    frame = scatter(30, columns=columns).assign(g=np.arange(30) % 2)
    new = scatter(9, 1, columns).assign(g=np.arange(9) % 3)
    rows = pd.concat([frame, new, new[:3], frame[:4].assign(g=[1, 0, 5, 5])])
    term = build(frame, nu, approx, columns=columns, group_var="g")
    expected = matern(rows[columns], rows[columns], nu, 1.3, 0.4) * np.equal.outer(*[rows.g.to_numpy()] * 2)
    assert_allclose(covariance(term, [1.3, 0.4], rows), expected, atol=1e-7)
    assert_array_equal(term.subjects, frame.g)


@pytest.mark.parametrize("approx", ["spde", "hsgp"])
def test_a_basis_has_the_covariance_inside_and_outside_its_box(approx):
    frame = scatter(40).assign(y=lambda f: f.x + 0.2 * f.y, g=0)
    rows = pd.concat([frame, (2 * scatter(30, 1) - 0.5).assign(g=np.arange(30) % 2)])
    term = build(frame, 2.5, approx, group_var="g", resolution=20)
    expected = matern(rows[XY], rows[XY], 2.5, 1, 0.4) * np.equal.outer(*[rows.g.to_numpy()] * 2)
    assert_allclose(covariance(term, [1, 0.4], rows), expected, atol=VARIANCE_ERROR)


@pytest.mark.parametrize(
    ("approx", "nu", "range_", "columns"),
    [
        ("nngp", 0.5, 0.3, XY),
        ("nngp", 2.5, 0.6, XY),
        ("spde", 1, 0.6, XY),
        ("spde", 1.5, 0.3, XY),
        ("spde", 2.5, 1.5, XY),
        ("spde", 1, 0.1, ["x"]),
        ("hsgp", 2.5, 0.4, XY),
        ("hsgp", 1.5, 0.1, ["x"]),
        ("auto", 1, 0.2, XY),
    ],
)
def test_approximations_agree_with_the_exact_posterior(approx, nu, range_, columns):
    frame, new = scatter(600, columns=columns), 1.2 * scatter(60, 1, columns) - 0.1
    values, noise = np.array([1, range_]), 0.4
    factor = linalg.cholesky(matern(frame, frame, nu, *values) + noise**2 * np.eye(600), lower=True)
    white = np.random.default_rng(2).normal(size=600)
    across = linalg.solve_triangular(factor, matern(frame, new, nu, *values), lower=True)
    exact_sd = np.sqrt(1 - (across**2).sum(axis=0))

    term = build(frame, nu, approx, columns=columns)
    if approx in ("spde", "hsgp") and (finer := term.refined(values, np.full(600, noise**-2))):
        term = finer.build(context(frame))
        assert term.refined(values, np.full(600, noise**-2)) is None
    evidence, mean, sd = posterior(term, values, factor @ white, noise, new)
    assert evidence == pytest.approx(-np.log(factor.diagonal()).sum() - white @ white / 2, abs=1)
    assert np.sqrt(np.mean(((mean - white @ across) / exact_sd) ** 2)) < 0.1
    assert_allclose(sd, exact_sd, rtol=0.05)


@pytest.mark.parametrize(("nu", "dimensions", "order"), [(1, 1, 3), (2.5, 1, 3), (1, 2, 3), (1.5, 2, 3), (2.5, 2, 4)])
def test_the_mesh_precision_is_positive_at_any_range(nu, dimensions, order):
    stencil = Stencil(Matern(nu), dimensions, order)
    axis = np.concatenate([[0], np.geomspace(1e-12, 1, 40), np.linspace(1, 4, 15)])
    eigenvalues = np.stack(np.meshgrid(*[axis] * dimensions), axis=-1).reshape(-1, 1, dimensions)
    monomials = (eigenvalues**stencil.powers).prod(axis=2)
    for range_ in np.geomspace(1e-4, 1e7, 30):
        assert (monomials @ stencil.coefficients(range_)[0]).min() > 0


def test_auto_chooses_by_size_and_checks_its_mesh():
    frame = scatter(6000)
    assert "exact" in build(frame[:200]).notes[0]
    assert "neighbours" in build(frame[:1000]).notes[0]
    assert "neighbours" in build(frame, 0.5).notes[0]
    term = build(frame, 1.5)
    assert "mesh" in term.notes[0]
    assert term.refined(np.array([1, 0.4]), np.full(6000, 11.0)) is None
    assert term.refined(np.array([1, 0.02]), np.full(6000, 11.0)).approx == "nngp"
    assert term.refined(np.array([1, 0.4]), np.full(6000, 1e4)).approx == "nngp"
    assert term.refined(np.array([1, 3.0]), np.full(6000, 11.0)).buffer > term.buffer


def test_a_basis_that_would_be_too_dear_gives_way():
    values = np.array([1, 0.002])
    for sites, approx in (20, "exact"), (1200, "auto"):
        assert build(scatter(sites), 1.5, "hsgp").refined(values, np.full(sites, 11.0)).approx == approx


def test_a_mesh_that_cannot_be_refined_enough_says_so(monkeypatch):
    monkeypatch.setattr("nestlap.terms.gp.spde.MeshField.most_nodes", 8000)
    frame, values, information = scatter(1200), np.array([1, 0.002]), np.full(1200, 11.0)
    finest = build(frame, 1.5, "spde").refined(values, information).build(context(frame))
    with pytest.warns(ModelWarning, match="too coarse.*nngp"):
        assert finest.refined(values, information) is None


@pytest.mark.parametrize("approx", SMALL)
@settings(max_examples=4, deadline=None, derandomize=True)
@given(unit=st.floats(1e-3, 1e4), origin=st.floats(-1e3, 1e3), seed=st.integers(0, 99))
def test_row_order_units_and_origin_do_not_matter(approx, unit, origin, seed):
    grid = pd.DataFrame(np.indices((7, 6)).reshape(2, -1).T / 6, columns=XY)
    rows = pd.concat([grid[:5], grid[10:14] + 1 / 12, grid[-3:] + 0.5])
    moved = unit * (grid.sample(frac=1, random_state=seed) + origin)
    term, other = (build(frame, 1.5, approx, **SMALL[approx]) for frame in (grid, moved))
    expected = covariance(term, [1, 0.5], rows)
    assert_allclose(covariance(other, [1, 0.5 * unit], unit * (rows + origin)), expected, atol=1e-7)
    assert other.parameters[1].start == pytest.approx(unit * term.parameters[1].start)


@pytest.mark.parametrize("approx", SMALL)
def test_one_row_is_its_row_of_a_batch_and_far_rows_have_the_prior(approx):
    term, values = build(scatter(80), 1.5, approx, **SMALL[approx]), np.array([2, 0.3])
    new = 1.6 * scatter(8, 1) - 0.3
    batch = term.extend(new)(values)
    for i in range(len(new)):
        one = term.extend(new[i : i + 1])(values)
        assert_allclose(dense(one.design)[0], dense(batch.design)[i], atol=1e-10)
        assert one.variance[0] == pytest.approx(batch.variance[i])
    assert term.extend(new[:0])(values).design.shape == (0, term.size)
    with pytest.warns(ModelWarning, match="same units"):
        far = term.extend(new + 1e3)(values)
    assert_allclose(far.variance, 4)
    assert_allclose(dense(far.design), 0)


def test_joint_draws_at_many_sites_have_the_conditional_covariance():
    frame, new = scatter(60), scatter(2100, 1)
    root = build(frame, 1, "exact").extend(new)(np.array([1, 0.4])).root()
    rows = dense(root)[:200]
    across = matern(frame, new[:200], 1, 1, 0.4)
    expected = matern(new[:200], new[:200], 1, 1, 0.4) - across.T @ np.linalg.solve(
        matern(frame, frame, 1, 1, 0.4), across
    )
    assert_allclose(rows @ rows.T, expected, atol=0.005)


def test_neighbours_are_the_nearest_earlier_sites_of_the_same_group():
    rng = np.random.default_rng(0)
    points, groups = rng.normal(size=(700, 2)) ** 3, np.sort(rng.choice(3, 700, p=[0.005, 0.3, 0.695]))
    search = Neighbourhoods(Places(points, groups), np.ptp(points))
    assert_array_equal(np.sort(search.order), np.arange(700))
    rank = np.argsort(search.order)
    distances = np.where((rank < rank[:, None]) & (groups == groups[:, None]), cdist(points, points), np.inf)
    found = search.earlier(7)
    reached = np.where(found >= 0, np.take_along_axis(distances, found, axis=1), np.inf)
    assert_allclose(reached, np.sort(distances, axis=1)[:, :7], atol=1e-5)


@pytest.mark.parametrize("approx", SMALL)
def test_close_and_collinear_sites_of_a_smooth_field(approx):
    along = np.concatenate([np.linspace(0, 1, 40), np.linspace(0, 1, 40) + 1e-11, 0.5 + 1e-6 * np.arange(5)])
    frame = pd.DataFrame({"x": along, "y": 2 * along})
    term = build(frame, 2.5, approx)
    assert len(term.effects().labels) == 45
    y = np.sin(6 * along)
    _, mean, sd = posterior(term, np.array([1, 1.5]), y, 0.05, frame)
    prior = matern(frame, frame, 2.5, 1, 1.5)
    assert_allclose(mean, prior @ np.linalg.solve(prior + 0.05**2 * np.eye(85), y), atol=0.005)
    assert np.all((sd > 0) & (sd < 0.05))


def test_effects_and_priors_use_the_distinct_sites():
    frame = pd.DataFrame({"x": [3, 0, 0, 0, 0], "y": [0, 4, 0, 0, 0], "year": [2, 1, 2, 1, 1]})
    term = build(frame, group_var="year")
    labels, design = term.effects()
    assert labels.names == ["year", "x", "y"]
    assert list(labels) == [(1, 0, 0), (1, 0, 4), (2, 0, 0), (2, 3, 0)]
    assert_array_equal(dense(design)[[3, 1, 2, 0, 0]], dense(term.design))
    assert [parameter.name for parameter in term.parameters] == ["gp(x, y | year).sd", "gp(x, y | year).range"]
    assert term.parameters[1].prior.median == pytest.approx(np.sqrt(3 * 2 * np.hypot(1, 8 / 3)))


def test_longitude_and_latitude_give_chords_across_the_date_line():
    frame = pd.DataFrame({"Latitude": [0, 0, 1, 1], "site_lon": [179.5, -179.5, 180, -180]})
    coordinates = Coordinates(frame, ["Latitude", "site_lon"])
    points = coordinates.points
    assert np.linalg.norm(points[0] - points[1]) == pytest.approx(2 * EARTH_RADIUS * np.sin(np.radians(0.5)))
    assert len(distinct_sites(points, coordinates.extent).points) == 3
    planar = coordinates.planar(points)
    assert_allclose(cdist(planar, planar), cdist(points, points), rtol=1e-4, atol=1e-6)
    assert_allclose(coordinates.from_planar(planar), points, atol=1e-8)
    assert not Coordinates(1000 * frame, ["site_lon", "Latitude"]).lonlat
    assert not Coordinates(frame.set_axis(["plate", "along"], axis=1), ["along", "plate"]).lonlat
    with pytest.raises(ModelError, match="'x' is read as degrees of latitude"):
        Coordinates(frame.set_axis(["y", "x"], axis=1), ["y", "x"], lonlat=True)


def test_a_mesh_on_longitude_and_latitude():
    frame = scatter(30, columns=["lon", "lat"]) * [4, 2] + [178, 59]
    rows = pd.concat([frame, frame[:5] + np.array([3, 0])])
    points = Coordinates(rows, ["lon", "lat"]).points
    term = build(frame, 2.5, "spde", columns=["lon", "lat"], resolution=16)
    assert_allclose(covariance(term, [1, 120], rows), matern(points, points, 2.5, 1, 120), atol=VARIANCE_ERROR)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nu": 2}, "0.5, 1, 1.5 or 2.5"),
        ({"nu": "y"}, "in one list"),
        ({"approx": "vecchia"}, "'nngp'"),
        ({"nu": 0.5, "approx": "spde"}, "too rough.*'nngp', 'exact'"),
        ({"neighbours": 10}, "belongs to approx='nngp'"),
        ({"approx": "hsgp", "resolution": 2.5}, "whole number"),
        ({"lonlat": "yes"}, "True or False"),
        ({"columns": ["x", "x"]}, "different coordinate columns"),
        ({"columns": ["x"], "lonlat": True}, "two columns"),
        ({"columns": ["x", "y", "z"], "approx": "spde"}, "three dimensions"),
        ({"columns": ["same"]}, "no field to fit"),
        ({"columns": ["x", "endless"]}, "'endless'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ModelError, match=message):
        build(scatter(9, columns=["x", "y", "z"]).assign(same=1.0, endless=np.inf), **options)


def test_an_exact_field_too_large_for_memory_is_refused():
    with pytest.raises(ModelError, match=r"200,000 sites would need about .* GiB.*nngp"):
        build(scatter(200_000), approx="exact")


def test_a_fit_refines_its_mesh_and_agrees_with_the_exact_one():
    frame, new, rng = scatter(150), scatter(30, 1), np.random.default_rng(3)
    field = linalg.cholesky(matern(frame, frame, 2.5, 1, 0.35), lower=True) @ rng.normal(size=150)
    frame = frame.assign(response=field + 0.4 * rng.normal(size=150))
    exact = nl.fit("response ~ gp(x, y, nu=2.5)", frame, mode="laplace")
    mesh = nl.fit("response ~ gp(x, y, nu=2.5, approx='spde', resolution=6)", frame, mode="laplace")
    assert mesh.logLik() == pytest.approx(exact.logLik(), abs=1)
    wanted, found = exact.predict(new), mesh.predict(new)
    assert np.sqrt(np.mean(((found.estimate - wanted.estimate) / wanted.std_error) ** 2)) < 0.1
    assert_allclose(found.std_error, wanted.std_error, rtol=0.05)
