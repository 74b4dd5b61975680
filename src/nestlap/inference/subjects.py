"""Correct expectation propagation subject by subject, by quasi-Monte Carlo over each subject's own nodes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nestlap.arrays import Floats, Ints
from nestlap.compiled import kernel
from nestlap.inference.correction import Correction
from nestlap.inference.problem import Problem
from nestlap.inference.propagation import Propagated
from nestlap.inference.subject_draws import Draws, Moments, moments, subject_draws
from nestlap.likelihood import Likelihood
from nestlap.workers import spread

# A larger subject keeps EP's answer: so many rows make its posterior nearly Gaussian.
_MOST_ROWS, _MOST_NODES = 200, 48
_DRAWS = 64, 128, 256, 256, 512  # for a subject of 1, 2, ... nodes; a small study gets more
_ELEMENTS = 2**17  # of one part's subjects × rows × draws, which then stays in cache
_MOST_PARTS = 8  # in a batch


class _Batch(NamedTuple):
    """S subjects, padded to m rows and k nodes with the index −1."""

    rows: Ints  # S × m
    nodes: Ints  # S × k
    design: Floats  # S × m × k
    places: Ints  # S × k × k, in Q's entries
    signs: Floats  # S × k, which give each subject its own draws
    parts: list[tuple[slice, Likelihood, Draws]]  # runs of subjects that are integrated together


def _owners(design: sparse.csc_array, subjects: Ints) -> Ints:
    """For each node, the one subject whose rows reach it, or −1."""
    owners, reached = np.full(design.shape[1], -1), np.flatnonzero(np.diff(design.indptr))
    low = np.minimum.reduceat(subjects[design.indices], design.indptr[reached])
    high = np.maximum.reduceat(subjects[design.indices], design.indptr[reached])
    owners[reached] = np.where(low == high, low, -1)
    return owners


def _partition(design: sparse.csc_array, groupings: Sequence[Ints]) -> tuple[Ints, Ints] | None:
    """Each row's subject and each node's: the finest grouping with repeated rows, or a small one that nests it."""
    chosen = None
    for subjects in sorted(groupings, key=lambda codes: -codes.max()):
        rows, owners = np.bincount(subjects), _owners(design, subjects)
        nodes = np.bincount(owners[owners >= 0], minlength=len(rows))
        if rows.max() < 2:
            continue
        if chosen is not None:
            parent = np.empty(chosen[0].max() + 1, dtype=np.intp)
            parent[chosen[0]] = subjects
            if not np.array_equal(parent[chosen[0]], subjects) or rows.max() > _MOST_ROWS or nodes.max() > _MOST_NODES:
                continue
        chosen = subjects, owners
    return chosen


def _members(owners: Ints, count: int, key: Floats) -> tuple[Ints, Ints, Ints]:
    """Items sorted by owner and key, where each owner's run starts, and its length."""
    owned = np.flatnonzero(owners >= 0)
    lengths = np.bincount(owners[owned], minlength=count)
    return (
        owned[np.argsort((owners + 0.5 * (key - key.min()) / (np.ptp(key) or 1.0))[owned])],
        np.cumsum(lengths) - lengths,
        lengths,
    )


def _padded(items: Ints, starts: Ints, lengths: Ints) -> Ints:
    within = np.arange(lengths.max())
    return np.where(within < lengths[:, None], items.take(starts[:, None] + within, mode="clip"), -1)


@kernel
def _gather(pointers: Ints, indices: Ints, entries: Floats, rows: Ints, columns: Ints, out: Floats) -> None:
    for s in range(len(rows)):
        for i in range(rows.shape[1]):
            if rows[s, i] >= 0:
                for place in range(pointers[rows[s, i]], pointers[rows[s, i] + 1]):
                    for j in range(columns.shape[1]):
                        if columns[s, j] == indices[place]:
                            out[s, i, j] = entries[place]


def _gathered(matrix: sparse.csr_array, rows: Ints, columns: Ints) -> Floats:
    """One dense block of a sparse matrix for each subject, with zeros where an index is −1."""
    blocks = np.zeros((*rows.shape, columns.shape[1]))
    _gather(matrix.indptr, matrix.indices, matrix.data, rows, columns, blocks)
    return blocks


def _batches(problem: Problem, groupings: Sequence[Ints | None], eta: Floats) -> list[_Batch]:
    design, own = problem.design.sparse, np.zeros(problem.size)
    for block, span, grouping in zip(problem.blocks, problem.nodes, groupings, strict=True):
        own[span] = grouping is not None and block.constraints is None
    if not own.any():
        return []
    found = _partition(sparse.csc_array(design @ sparse.diags_array(own)), [g for g in groupings if g is not None])
    if found is None:
        return []
    subjects, owners = found
    count = subjects.max() + 1
    # Rows and subjects are ordered by their predictors, so that labels and row order play no part.
    row_items, row_starts, m = _members(subjects, count, eta)
    node_items, node_starts, k = _members(owners, count, np.arange(problem.size, dtype=float))
    order = np.lexsort((np.bincount(subjects, eta), m, k))
    order = order[((m > 1) & (m <= _MOST_ROWS) & (k > 0) & (k <= _MOST_NODES))[order]]
    places = sparse.csr_array(
        (np.arange(1.0, len(problem.rows) + 1), (problem.rows, problem.columns)), shape=(problem.size,) * 2
    )

    def batch(taken: Ints, draws: int, size: int, seed: int) -> _Batch:
        rows, nodes = _padded(row_items, row_starts[taken], m[taken]), _padded(node_items, node_starts[taken], k[taken])
        lower = _gathered(places, nodes, nodes).astype(np.intp)
        shape, parts = (draws, nodes.shape[1], -(-rows.shape[1] // 16) * 16), []
        for part, start in enumerate(range(0, len(taken), size), seed * _MOST_PARTS):
            likelihood = problem.likelihood.take(np.maximum(rows[start : start + size], 0).ravel())
            parts.append((slice(start, start + size), likelihood, subject_draws(*shape, part % 32)))
        signs = np.random.default_rng(seed).choice([-1.0, 1.0], nodes.shape)
        return _Batch(rows, nodes, _gathered(design, rows, nodes), np.maximum(lower, lower.mT) - 1, signs, parts)

    return spread(lambda plan: batch(*plan[1], plan[0]), enumerate(_plans(order, m, k)), 100.0 * len(eta))


def _plans(order: Ints, m: Ints, k: Ints) -> Iterator[tuple[Ints, int, int]]:
    """Runs of subjects with similar numbers of rows and nodes, each with its draws and the subjects in one part."""
    affordable, first = 2 ** int(np.log2(4e6 / max(m[order].sum(), 1) + 1)), 0
    while first < len(order):
        least = _DRAWS[min(k[order[first]], len(_DRAWS)) - 1]
        draws = int(np.clip(affordable, least, min(8 * least, 2048)))
        size = max(_ELEMENTS // (draws * m[order[first]]), 1)
        ahead = order[first : first + _MOST_PARTS * size]
        alike = (np.abs(m[ahead] - m[ahead[0]]) <= 0.2 * m[ahead[0]] + 1) & (k[ahead] <= 1.3 * k[ahead[0]])
        yield (taken := ahead[np.logical_and.accumulate(alike)]), draws, size
        first += len(taken)


def _diagonal(matrices: Floats) -> Floats:
    return np.einsum("sii->si", matrices)


def _ridge_solve(matrices: Floats, right: Floats, scale: Floats) -> Floats:
    """The solution of least norm, in units of `scale`, of systems that may be singular."""
    scaled = matrices * scale[:, :, None] * scale[:, None]
    _diagonal(scaled)[...] += 0.01 * _diagonal(scaled).max(axis=1, keepdims=True) + 1e-200
    return scale * np.linalg.solve(scaled, (scale * right)[..., None])[..., 0]


class SubjectCorrector:
    """Integrates Π ε_i over each subject's own nodes, given the shared ones.

    What the shared nodes add to a row's variance enters as independent noise, so that every row
    keeps the marginal under which its ε_i is neutral.

    Parameters
    ----------
    problem : Problem
    groupings : sequence
        For each block, the groups of rows between which it is independent, or None.
    eta : ndarray
        A predictor near the posterior's.
    """

    def __init__(self, problem: Problem, groupings: Sequence[Ints | None], eta: Floats) -> None:
        self.batches = _batches(problem, groupings, eta)
        self.count = sum(len(batch.rows) for batch in self.batches)
        self.work = 50.0 * sum(batch.rows.size * len(batch.parts[0][2].log_weights) for batch in self.batches)

    def __call__(self, propagated: Propagated, change: Correction) -> None:
        entries = np.append(propagated.approximation.prior.entries, 0.0)
        slope = propagated.gaussian.sites.slope(propagated.gaussian.eta)
        for log_mass, score in spread(
            lambda batch: _correct(batch, propagated, entries, slope, change), self.batches, self.work
        ):
            change.log_mass += log_mass
            change.family_score += score


def _principal_axes(batch: _Batch, entries: Floats, curvature: Floats) -> tuple[Floats, Floats]:
    """Maps from standard normals to the subjects' nodes and to their predictors, the widest direction first."""
    precision = entries[batch.places] + (batch.design.mT * curvature[:, None]) @ batch.design
    _diagonal(precision)[...] += batch.nodes < 0
    to_nodes = np.linalg.inv(np.linalg.cholesky(precision)).mT
    to_rows = batch.design @ to_nodes
    axes = np.linalg.eigh(to_rows.mT @ to_rows)[1][..., ::-1]
    lean = np.sqrt(np.arange(1.0, batch.rows.shape[1] + 1)) @ (to_rows @ axes)  # LAPACK's signs are arbitrary
    axes = axes * np.copysign(1.0, lean)[:, None] * batch.signs[:, None]
    return to_nodes @ axes, to_rows @ axes


def _correct(
    batch: _Batch, propagated: Propagated, entries: Floats, slopes: Floats, change: Correction
) -> tuple[float, Floats]:
    """Write the changes at a batch's own rows and nodes, and return those to the evidence and the family's score."""
    here, prior = propagated.gaussian, propagated.approximation.prior
    rows, k, values = batch.rows, batch.nodes.shape[1], prior.family_values
    curvature, slope = here.sites.curvature[rows] * (rows >= 0), slopes[rows]
    to_nodes, to_rows = _principal_axes(batch, entries, curvature)
    shared = np.maximum(here.sd[rows] ** 2 - (to_rows**2).sum(axis=2), 0.0)
    # A row that owes a wide variance to the shared nodes would only add noise here.
    active = (rows >= 0) & (shared < prior.problem.likelihood.width(values) ** 2)

    by_row = np.stack(
        [here.eta[rows], np.sqrt(shared), slope, curvature, propagated.tilted.log_mass[rows], active], axis=2
    )
    parts = (moments(likelihood, values, draws, to_rows[some], by_row[some]) for some, likelihood, draws in batch.parts)
    found = Moments(*map(np.concatenate, zip(*parts, strict=True)))
    mean, (d_slope, moved, squared, cubed) = found.of_nodes[..., k], found.of_rows[..., k:].transpose(2, 0, 1)
    covariance = found.of_nodes[..., :k] - mean[:, :, None] * mean[:, None]
    _diagonal(covariance)[...] += 1e-6
    d_slope, third = d_slope * active, cubed - moved * (3 * squared - 2 * moved**2)

    # Stein's identity, E z ∇log εᵀ = E z zᵀ − I, is far less noisy in the narrow directions that rule the gradient.
    products = found.of_rows[..., :k].mT @ (to_rows * active[..., None])
    products -= mean[:, :, None] * (d_slope[:, None] @ to_rows)
    steady = np.eye(k) + np.triu(products) + np.triu(products, 1).mT

    # The curvatures and skew weights that come closest to these moments.
    scale, identity = np.sqrt(np.abs(curvature)) * active, np.eye(k)
    gained = ((to_rows @ (np.linalg.inv(covariance) - identity)) * to_rows).sum(axis=2)
    d_curvature = np.maximum(_ridge_solve((to_rows @ to_rows.mT) ** 2, gained, scale), -0.95 * np.abs(curvature))
    implied = np.linalg.inv(identity + (to_rows.mT * d_curvature[:, None]) @ to_rows)
    between = to_rows @ implied @ to_rows.mT
    _diagonal(between)[...] += shared
    cubes = between * between * between
    missing = third - (cubes @ (propagated.approximation.skew[rows] * (rows >= 0))[..., None])[..., 0]
    # The shared nodes sum the weights of all the rows that they rule, and with them the draws' noise.
    d_skew = _ridge_solve(cubes, missing * (1 - shared / here.sd[rows] ** 2), scale)

    used, own, listed = rows[active], batch.nodes >= 0, batch.places >= 0
    change.integrated[batch.nodes[own]] = 1.0
    change.nodes[batch.nodes[own]] += (to_nodes @ mean[..., None])[own, 0]
    change.slope[rows[rows >= 0]] += (d_slope - curvature * moved)[rows >= 0]
    change.curvature[used] += d_curvature[active]
    change.skew[used] += d_skew[active]
    change.covariances[batch.places[listed]] += (to_nodes @ (steady - implied) @ to_nodes.mT)[listed]
    score = found.score[active].sum(axis=0) - propagated.tilted.score[:, used].sum(axis=1)
    return found.log_mass.sum(), score
