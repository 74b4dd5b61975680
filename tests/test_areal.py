import pickle

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from dense_terms import check_term, context, covariance, dense, node_covariance
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from nestlap.errors import ModelError, ModelWarning
from nestlap.terms.areal import adjacency_from_polygons, spatial_bym2, spatial_car, spatial_icar
from nestlap.terms.grouped import Grouped

# A pair, an island, a component of five and a triangle.
LABELS = list("abcdefghijk")
EDGES = pd.DataFrame([list(pair) for pair in ["ab", "de", "ef", "fg", "gd", "gh", "df", "ij", "jk", "ki"]])
GRAPH = nx.Graph(EDGES.to_numpy().tolist())
GRAPH.add_node("c")
MATRIX = nx.to_numpy_array(GRAPH, LABELS)
FRAME = pd.DataFrame({"r": LABELS})


def icar_covariance(matrix):
    result = np.zeros(matrix.shape)
    components = sorted(map(sorted, nx.connected_components(nx.from_numpy_array(matrix))), key=len, reverse=True)
    for rank, members in enumerate(components):
        block = matrix[np.ix_(members, members)]
        centred = np.linalg.pinv(np.diag(block.sum(axis=1)) - block, hermitian=True, rtol=1e-10)
        scale = np.exp(np.log(centred.diagonal()).mean()) if len(members) > 1 else 1
        result[np.ix_(members, members)] = centred / scale + (rank > 0)
    return result


def bym2_covariance(matrix, mixing):
    return mixing * icar_covariance(matrix) + (1 - mixing) * np.eye(len(matrix))


def car_covariance(matrix, rho):
    return np.linalg.inv(np.diag(np.maximum(matrix.sum(axis=1), 1)) - rho * matrix)


FIELDS = [
    (spatial_icar, icar_covariance, []),
    (spatial_bym2, bym2_covariance, [0.3]),
    (spatial_car, car_covariance, [0.8]),
]


def icar(adjacency, labels=LABELS):
    return spatial_icar("r", adjacency).build(context(pd.DataFrame({"r": labels})))


@pytest.mark.parametrize(("constructor", "twin", "others"), FIELDS)
def test_fields_match_their_definitions_with_and_without_data(constructor, twin, others):
    frame, values = pd.DataFrame({"r": list("kcdadejbgi")}), [0.7, *others]
    term = constructor("r", GRAPH).build(context(frame))
    check_term(term, values, frame)
    assert_allclose(covariance(term, values, FRAME), 0.49 * twin(MATRIX, *others), atol=1e-10)
    labels, design = term.effects()
    assert list(labels) == LABELS
    assert_allclose(design @ node_covariance(term, values) @ dense(design).T, 0.49 * twin(MATRIX, *others), atol=1e-10)
    assert "11 regions, 10 edges, 4 connected components, 1 island ('c'), 2 regions without data." in term.notes[0]


@pytest.mark.parametrize(("constructor", "twin", "others"), FIELDS)
@pytest.mark.parametrize("groups", [2, 14])
def test_copies_are_independent_and_new_groups_come_from_the_prior(constructor, twin, others, groups):
    everything = pd.DataFrame({"g": np.repeat(np.arange(groups + 2), 11), "r": LABELS * (groups + 2)})
    frame, values = everything[: 11 * groups : 2], [0.7, *others]
    term = constructor("r", GRAPH, group_var="g").build(context(frame))
    check_term(term, values, frame)
    expected = 0.49 * np.kron(np.eye(groups + 2), twin(MATRIX, *others))
    assert_allclose(covariance(term, values, everything), expected, atol=1e-10)
    assert list(term.subjects) == list(frame.g)
    assert term.effects().labels[12] == (1, "b")
    assert all(parameter.name.split("(")[1].startswith("r | g).") for parameter in term.parameters)
    assert term.constraints is None or term.constraints.matrix.shape[0] <= 30


def test_centred_copies_and_coefficients_bring_their_means():
    assert [c.term for c in spatial_icar("r", GRAPH, group_var="g").companions()] == [Grouped(("g",))]
    assert [c.term for c in spatial_bym2("r", GRAPH, by="z").companions()] == ["z"]
    assert not spatial_car("r", GRAPH, by="z", group_var="g").companions()


@pytest.mark.parametrize(("constructor", "twin", "others"), FIELDS[:2])
def test_many_components_leave_few_constraints(constructor, twin, others):
    parts = [nx.wheel_graph(13), *(nx.cycle_graph(size) for size in [7, 1, 2, 9, 5, 6] * 4)]
    matrix = nx.to_numpy_array(nx.disjoint_union_all(parts))
    order = np.random.default_rng(0).permutation(len(matrix))
    matrix, frame = matrix[np.ix_(order, order)], pd.DataFrame({"r": np.arange(len(matrix))})
    term = constructor("r", matrix).build(context(frame))
    assert term.constraints.matrix.shape[0] < 21
    check_term(term, [1.0, *others], frame)
    assert_allclose(covariance(term, [1.0, *others]), twin(matrix, *others), atol=1e-10)


@pytest.mark.parametrize("mixing", [1e-8, 1 - 1e-8])
def test_bym2_is_accurate_at_both_ends_of_mixing(mixing):
    term = spatial_bym2("r", GRAPH).build(context(FRAME))
    assert_allclose(covariance(term, [1.0, mixing]), bym2_covariance(MATRIX, mixing), atol=1e-7)


SQUARE = pd.DataFrame(MATRIX, LABELS, LABELS)
FORMS = {
    "edges": (EDGES, LABELS),
    "dict": (nx.to_dict_of_lists(GRAPH), LABELS),
    "square": (SQUARE.iloc[::-1], LABELS),
    "square without row labels": (SQUARE.reset_index(drop=True), LABELS),
    "nested dict": (SQUARE.to_dict(), LABELS),
    "standardised": (MATRIX / np.maximum(MATRIX.sum(axis=1), 1)[:, None], range(11)),
    "from one": (sparse.csr_array(MATRIX), range(1, 12)),
    "categories": (MATRIX > 0, pd.Categorical(LABELS[::-1], LABELS[::-1], ordered=True)),
    "text codes": (EDGES.map(lambda label: str(LABELS.index(label))), np.arange(11.0)),
}


@pytest.mark.parametrize(("adjacency", "labels"), FORMS.values(), ids=FORMS)
def test_every_form_of_adjacency_gives_the_same_field(adjacency, labels):
    assert_allclose(covariance(icar(adjacency, labels), [1.0]), icar_covariance(MATRIX), atol=1e-10)


@given(st.permutations(range(10)), st.lists(st.booleans(), min_size=10, max_size=10))
def test_the_order_and_direction_of_edges_do_not_matter(order, flips):
    edges = pd.DataFrame(np.where(np.array(flips)[:, None], EDGES.to_numpy()[:, ::-1], EDGES.to_numpy())[order])
    spec = spatial_icar("r", edges)
    assert pickle.loads(pickle.dumps(spec)) == spatial_icar("r", EDGES)


def test_regions_without_data_are_spelled_as_the_data_spell_the_others():
    assert list(icar({"1": ["2", 3.0]}, [1, 2]).effects().labels) == [1, 2, 3]
    assert list(icar({1: [2, 3]}, ["1", "2"]).effects().labels) == ["1", "2", "3"]


def test_untidy_edges_are_repaired_and_counted():
    term = icar(pd.concat([EDGES, pd.DataFrame([["a", "b"], ["b", "a"], ["e", "e"]])]))
    assert_allclose(covariance(term, [1.0]), icar_covariance(MATRIX), atol=1e-10)
    assert "1 self-loop dropped, 1 repeated edge counted once, 9 one-way edges made mutual" in term.notes[0]


def test_unequal_weights_are_not_dropped_silently():
    with pytest.warns(ModelWarning, match="unequal weights"):
        spatial_icar("r", MATRIX * np.arange(1, 12))


@pytest.mark.parametrize(
    ("adjacency", "labels", "message"),
    [
        (EDGES, [*LABELS, "A "], "case or spaces: 'A ' and 'a'"),
        (EDGES, LABELS[1:], r"lacks \('c'\), and the adjacency has 'a'"),
        (GRAPH, [*LABELS, "z"], r"lacks \('z'\)"),
        (MATRIX, LABELS, "no labels.*codes 0 to 10"),
        (MATRIX, range(1, 11), "from 0 or from 1"),
        (MATRIX[:, :3], LABELS, "not square"),
        (-MATRIX, range(11), "holds '-1.0'"),
        (EDGES.assign(w=1), LABELS, "two-column"),
        (EDGES.replace("a", None), LABELS, "1 missing label"),
        (SQUARE.rename(index={"a": "z"}), LABELS, "rows 'z'"),
        ({"a": [], "b": []}, ["a", "b"], "no pair of neighbours"),
        ("W", LABELS, "cannot be 'W'"),
    ],
)
def test_bad_adjacencies_are_refused_with_the_cause(adjacency, labels, message):
    with pytest.raises(ModelError, match=message):
        icar(adjacency, labels)


def test_an_unknown_region_in_new_data_is_named():
    with pytest.raises(ModelError, match="regions 'z'"):
        icar(EDGES).extend(pd.DataFrame({"r": ["a", "z"]}))


def test_polygons_and_libpysal_keep_islands():
    libpysal, geopandas, shapely = map(pytest.importorskip, ["libpysal", "geopandas", "shapely"])
    boxes = [shapely.box(x, y, x + 1, y + 1) for x, y in [(0, 0), (5, 5), (1, 0), (1, 1)]]
    polygons = geopandas.GeoDataFrame({"r": list("aibc")}, geometry=boxes, index=[7, 7, 2, 1])
    rook = adjacency_from_polygons(polygons, "r", "rook")
    assert rook == {"a": ["b"], "i": [], "b": ["a", "c"], "c": ["b"]}
    assert adjacency_from_polygons(polygons, "r")["a"] == ["b", "c"]
    weights = libpysal.weights.W(rook, silence_warnings=True)
    for form in (weights, libpysal.graph.Graph.from_W(weights).transform("r")):
        assert spatial_icar("r", form) == spatial_icar("r", rook)
    with pytest.raises(ModelError, match="repeats the labels 'a'"):
        adjacency_from_polygons(polygons.assign(r="a"), "r")
