"""The sparse solver against dense algebra."""

import numpy as np
import pytest
from scipy import sparse

from nestlap.linalg import Design, NotPositiveDefinite, Structure
from nestlap.workers import Workers


def one_hot(codes, size):
    return sparse.csr_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)), shape=(len(codes), size))


def lattice(side):
    chain = sparse.eye_array(side, k=-1)
    return sparse.kron(chain, sparse.eye_array(side)) + sparse.kron(sparse.eye_array(side), chain)


def random_rows(rng, count, border, sizes):
    return Design(
        [rng.normal(size=(count, border)), *(one_hot(rng.integers(size, size=count), size) for size in sizes)]
    )


SHAPES = {  # border columns, the sizes of the sparse blocks, and the links within the first of those
    "border only": (3, [], None),
    "no border": (0, [20], None),
    "wide border": (40, [30], None),
    "chain": (2, [300], sparse.eye_array(300, k=-1)),
    "crossed": (2, [200, 60], None),
    "lattice": (1, [900, 7], lattice(30)),
    "dissected": (2, [1600], lattice(40) + sparse.random_array((1600, 1600), density=1.5e-3, rng=0)),
    "dense": (2, [150], sparse.csr_array(np.tri(150, k=-1))),
}


@pytest.fixture(params=["whole", "in halves"])
def threads(request, monkeypatch):
    """Small matrices, treated also as large ones are."""
    if request.param == "in halves":
        monkeypatch.setattr("nestlap.workers._WORTH_A_THREAD", -np.inf)
        monkeypatch.setattr("nestlap.linalg.dense.NARROWEST", 12)
        monkeypatch.setattr("nestlap.linalg.factor._FAR", 30.0)
    with Workers(2):
        yield


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("solver", ["builtin", "cholmod"])
@pytest.mark.parametrize("shape", SHAPES)
def test_equals_dense_algebra(shape, solver):
    if solver == "cholmod":
        pytest.importorskip("sksparse")
    rng, (border, sizes, links) = np.random.default_rng(0), SHAPES[shape]
    design, weights = random_rows(rng, 1000, border, sizes), rng.random(1000)
    size, A = design.shape[1], design.tocsr().toarray()
    M = np.zeros((size, size))
    if links is not None:
        M[border : border + sizes[0], border : border + sizes[0]] = -(links + links.T).toarray()
    M += np.diag(0.5 + np.abs(M).sum(axis=1))
    rows, columns = np.nonzero(np.tril(M))
    H = M + (A.T * weights) @ A
    inverse = np.linalg.inv(H)

    structure = Structure(size, (rows, columns), design, solver=solver)
    panels, places = structure.gram(weights), structure.positions(rows, columns)
    panels[places] += M[rows, columns]
    factor = structure.factor(panels)
    assert factor.log_det == pytest.approx(np.linalg.slogdet(H)[1])
    x = rng.normal(size=size)
    np.testing.assert_allclose(design.transpose_times(weights * (design @ x)), (H - M) @ x, atol=1e-9)
    for right in (rng.normal(size=size), rng.normal(size=(size, 9))):
        np.testing.assert_allclose(factor.solve(right), inverse @ right, atol=1e-10)
    np.testing.assert_allclose(factor.inverse[places], inverse[rows, columns], atol=1e-10)
    np.testing.assert_allclose(factor.row_variances(), ((A @ inverse) * A).sum(axis=1))
    root = factor.colour(np.eye(size))
    np.testing.assert_allclose(root @ root.T, inverse, atol=1e-10)
    other = sparse.csr_array(rng.normal(size=(50, size - border)) * (rng.random((50, size - border)) < 4 / size))
    new = Design([rng.normal(size=(50, border)), other])
    B = new.tocsr().toarray()
    np.testing.assert_allclose(factor.quadratic_forms(new), ((B @ inverse) * B).sum(axis=1))

    panels = structure.gram(weights)
    panels[structure.diagonal[-1]] = -1.0
    with pytest.raises(NotPositiveDefinite):
        structure.factor(panels)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(("ridge", "served"), [(8.0, True), (0.1, False)])
def test_a_wide_root_equals_dense_algebra(ridge, served, monkeypatch):
    monkeypatch.setattr("nestlap.linalg.schur._WIDE", 100)
    monkeypatch.setattr("nestlap.linalg.schur._SCATTER", 0)
    rng = np.random.default_rng(1)
    design, weights = random_rows(rng, 24_000 if served else 3000, 0, [800, 300]), rng.uniform(0.5, 1, 24_000)
    design = Design([np.ones((design.shape[0], 1)), design.sparse])
    A, nodes, weights = design.tocsr(), np.arange(1101), weights[: design.shape[0]]
    H = (A.T @ sparse.diags_array(weights) @ A).toarray() + ridge * np.eye(1101)
    inverse, structure = np.linalg.inv(H), Structure(1101, (nodes, nodes), design)
    panels = structure.gram(weights)
    panels[structure.diagonal] += ridge
    factor = structure.factor(panels)
    assert structure.error
    assert (factor._series is not None) == served
    atol = 1e-7 if served else 1e-9  # a series stops at a relative error of 1e-6
    assert factor.log_det == pytest.approx(np.linalg.slogdet(H)[1], abs=structure.error)
    for right in (rng.normal(size=1101), rng.normal(size=(1101, 3))):
        np.testing.assert_allclose(factor.solve(right), inverse @ right, atol=atol)
    root = factor.colour(np.eye(1101))
    np.testing.assert_allclose(root @ root.T, inverse, atol=atol)
    np.testing.assert_allclose(factor.inverse[structure.diagonal], inverse.diagonal(), rtol=1e-3)
    np.testing.assert_allclose(factor.row_variances()[:500], (A[:500] @ inverse * A[:500]).sum(axis=1), rtol=1e-3)
    monkeypatch.setattr("nestlap.linalg.factor._LARGE", 0)
    first = factor.inverse[structure.diagonal]
    factor.forget_inverse()
    np.testing.assert_allclose(factor.inverse[structure.diagonal], first, rtol=1e-12)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(("length", "border", "clean"), [(1, 2, True), (7, 9, True), (150, 2, False)])
def test_sorted_rows_are_summed_in_place(length, border, clean):
    rng, groups = np.random.default_rng(2), np.arange(400) // length
    design = Design([rng.normal(size=(400, border)), one_hot(groups, groups[-1] + 1)])
    assert design.cut[1] == clean
    A, weights, nodes = design.tocsr().toarray(), rng.normal(size=400), np.arange(design.shape[1])
    np.testing.assert_allclose(design.transpose_times(weights), weights @ A)
    structure, (rows, columns) = Structure(len(nodes), (nodes, nodes), design), np.nonzero(np.tril(abs(A).T @ abs(A)))
    found = structure.gram(weights)[structure.positions(rows, columns)]
    np.testing.assert_allclose(found, ((A.T * weights) @ A)[rows, columns])


def test_a_chain_has_little_fill():
    nodes = np.arange(10_000)
    assert Structure(10_000, (nodes[1:], nodes[:-1])).flops < 5 * 10_000


def test_a_lattice_beside_busy_nodes_is_dissected():
    rows, columns = lattice(60).nonzero()
    region, time = np.divmod(np.arange(3600 * 20), 20)
    design = Design([one_hot(region, 3600), one_hot(time, 20)])
    assert Structure(3620, (rows, columns), design).flops < 3600 * 80**2 / 2  # half of a band's


def test_an_empty_matrix():
    structure = Structure(0, (np.zeros(0, dtype=int),) * 2, Design([np.zeros((4, 0))]))
    factor = structure.factor(structure.gram(np.ones(4)))
    assert factor.log_det == 0
    assert factor.row_variances().tolist() == [0, 0, 0, 0]
