import numpy as np
import pandas as pd
import pytest
from dense_terms import check_term, context, covariance, dense, node_covariance
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from test_areal import GRAPH, LABELS, MATRIX, bym2_covariance, car_covariance, icar_covariance

from nestlap.errors import ModelError
from nestlap.terms.areal import spatial_bym2, spatial_car, spatial_icar
from nestlap.terms.gp import spatial_gp
from nestlap.terms.grouped import Grouped
from nestlap.terms.interaction import spatiotemporal
from nestlap.terms.temporal import temporal_ar1, temporal_ou, temporal_rw1, temporal_rw2

SITES = pd.DataFrame(np.random.default_rng(0).random((11, 2)), columns=["x", "y"]).assign(r=LABELS)


def walk_covariance(count, order, ahead=0, cyclic=False):
    """A scaled walk on `count` steps, carried on by further independent increments."""
    identity = np.eye(count)
    steps = np.diff(np.vstack([identity, identity[: order * cyclic]]), order, axis=0)
    root = np.linalg.pinv(steps, rtol=1e-12)
    scale = np.exp(np.log((root**2).sum(axis=1)).mean())
    for _ in range(ahead):
        following = root[-1] if order == 1 else 2 * root[-1] - root[-2]
        root = np.block([[root, np.zeros((len(root), 1))], [following, 1.0]])
    return root @ root.T / scale


def grid(times):
    return SITES.merge(pd.DataFrame({"t": np.arange(times)}), how="cross")


LAGS = np.abs(np.subtract.outer(np.arange(7), np.arange(7)))
SPACES = {
    "iid": ("r", [], np.eye(11)),
    "icar": (spatial_icar("r", GRAPH), [], icar_covariance(MATRIX)),
    "bym2": (spatial_bym2("r", GRAPH), [0.3], bym2_covariance(MATRIX, 0.3)),
    "car": (spatial_car("r", GRAPH), [0.8], car_covariance(MATRIX, 0.8)),
    "gp": (
        spatial_gp(["x", "y"], nu=0.5, approx="exact"),
        [0.6],
        np.exp(-2 / 0.6 * cdist(SITES[["x", "y"]], SITES[["x", "y"]])),
    ),
}
AROUND = np.ix_(np.arange(7) % 5, np.arange(7) % 5)
TIMES = {
    "iid": ("t", [], np.eye(7)),
    "rw1": (temporal_rw1("t"), [], walk_covariance(5, 1, 2)),
    "rw2": (temporal_rw2("t"), [], walk_covariance(5, 2, 2)),
    "cyclic": (temporal_rw2("t", cyclic=True), [], walk_covariance(5, 2, cyclic=True)[AROUND]),
    "ar1": (temporal_ar1("t"), [-0.6], (-0.6) ** LAGS),
    "ou": (temporal_ou("t"), [0.4], np.exp(-0.4 * LAGS)),
}


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("time", TIMES)
def test_the_covariance_is_the_product_at_old_and_new_sites_and_times(space, time):
    (space, space_values, across), (time, time_values, along) = SPACES[space], TIMES[time]
    frame = grid(5).query("r not in ['e', 'j']").sample(frac=0.9, random_state=0)
    term, values = spatiotemporal(space, time).build(context(frame)), [0.7, *space_values, *time_values]
    check_term(term, values, frame)
    assert_allclose(covariance(term, values, grid(7)), 0.49 * np.kron(across, along), atol=1e-6)


@pytest.mark.parametrize("space", ["iid", "icar"])
def test_a_series_longer_than_the_map(space):
    term = spatiotemporal(SPACES[space][0], temporal_rw2("t")).build(context(grid(23)))
    check_term(term, [1.0])
    expected = np.kron(SPACES[space][2], walk_covariance(23, 2, 1))
    assert_allclose(covariance(term, [1.0], grid(24)), expected, atol=1e-7)


def test_many_sites_with_their_own_long_walks_need_no_constraints():
    frame = pd.DataFrame({"r": np.repeat(np.arange(20), 37), "t": np.tile(np.arange(37), 20)})
    term = spatiotemporal("r", temporal_rw2("t")).build(context(frame))
    assert term.constraints is None
    assert list(term.subjects) == list(frame.r)
    assert_allclose(covariance(term, [1.0]), np.kron(np.eye(20), walk_covariance(37, 2)), atol=1e-7)


def test_effects_list_every_site_at_every_time():
    term = spatiotemporal(temporal_rw1("t"), SPACES["icar"][0]).build(context(grid(5)[3:]))
    labels, design = term.effects()
    assert term.name == "icar(r):rw1(t)"
    assert labels.names == ["r", "t"]
    assert list(labels) == list(zip(grid(5).r, grid(5).t, strict=True))
    expected = np.kron(icar_covariance(MATRIX), walk_covariance(5, 1))
    assert_allclose(design @ node_covariance(term, [1.0]) @ dense(design).T, expected, atol=1e-9)
    assert term.constraints.matrix.shape[0] == 3 * 4


@pytest.mark.parametrize("groups", [2, 4])
def test_copies_of_a_varying_coefficient(groups):
    rows = pd.DataFrame({"g": np.arange(groups + 1)}).merge(grid(5), how="cross")
    rows["z"] = np.random.default_rng(1).normal(size=len(rows))
    spec = spatiotemporal(SPACES["bym2"][0], temporal_rw1("t"), group_var="g", by="z")
    frame = rows.query("t < 4 and g < @groups")
    term = spec.build(context(frame))
    check_term(term, [0.7, 0.3], frame)
    single = 0.49 * np.kron(SPACES["bym2"][2], walk_covariance(4, 1, 1))
    expected = np.outer(rows.z, rows.z) * np.kron(np.eye(groups + 1), single)
    assert_allclose(covariance(term, [0.7, 0.3], rows), expected, atol=1e-8)
    assert term.parameters[1].name == "z:bym2(r):rw1(t) | g.mixing"


def test_hyperparameters_go_under_the_interactions_name():
    def names(space):
        term = spatiotemporal(SPACES[space][0], temporal_ar1("t"), name="st").build(context(grid(5)))
        return [parameter.name for parameter in term.parameters]

    assert names("gp") == ["st.sd", "st.range", "st.rho"]
    assert names("car") == ["st.sd", "st.rho[r]", "st.rho[t]"]


def test_constraints_bring_the_main_effects_that_they_remove():
    def added(space, time, **options):
        return [companion.term for companion in spatiotemporal(space, time, **options).companions()]

    icar, walk = SPACES["icar"][0], temporal_rw2("t")
    assert added(icar, walk) == [walk, icar]
    assert added(icar, "t") == [Grouped(("t",))]
    assert added("r", walk) == [Grouped(("r",))]
    assert added(SPACES["car"][0], temporal_ar1("t")) == []
    assert added("r", walk, by="z") == [Grouped(("r",), "0 + z")]
    assert added(icar, walk, by="z") == [temporal_rw2("t", by="z"), spatial_icar("r", GRAPH, by="z")]


def test_interactions_that_cannot_be_built_are_refused():
    with pytest.raises(ModelError, match="Give them to spatiotemporal"):
        spatiotemporal("r", temporal_rw1("t", group_var="g"))
    with pytest.raises(ModelError, match="share a column"):
        spatiotemporal("t", temporal_rw1("t"))
    with pytest.raises(ModelError, match="cannot be a factor"):
        spatiotemporal(["x", "y"], "t")
    with pytest.raises(ModelError, match="more distinct values of t"):
        spatiotemporal("r", temporal_rw2("t")).build(context(grid(2)))
    with pytest.raises(ModelError, match="nodes in iid"):
        spatiotemporal("r", "t").build(context(pd.DataFrame({"r": range(10_000), "t": range(10_000)})))
