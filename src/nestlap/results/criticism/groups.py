"""log p(a group's rows | the other groups), at one point of the hyperparameters.

With q the Gaussian posterior, and t and p the product of the group's sites and of its likelihoods,
that density is E_q[p / t] / E_q[1 / t]. The second expectation is a Gaussian integral. The first is
a constant for a quadratic likelihood, and otherwise comes from quasi-Monte Carlo in few dimensions
and from each site's own normaliser in many.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from nestlap.arrays import Floats, Ints
from nestlap.data import Levels
from nestlap.data.columns import tidy
from nestlap.data.frames import column_of
from nestlap.errors import ModelError, show
from nestlap.inference.covariance import Covariance
from nestlap.inference.pooling import Pooled
from nestlap.inference.problem import Prior
from nestlap.inference.quadrature import tilted
from nestlap.inference.sobol import normal_points, stretched
from nestlap.likelihood import Likelihood
from nestlap.linalg import NotPositiveDefinite, Structure
from nestlap.model import Model
from nestlap.results.criticism.cavities import LEAST_KEPT, Marginal, gaussian_at, normalised
from nestlap.results.latent_solution import LatentSolution

_MOST_CELLS, _MOST_NODES = 2000, 200  # of a group that is handled as a dense matrix
_MOST_SAMPLED = 48  # dimensions
_ELEMENTS = 2**18  # of one batch's largest array


def group_levels(model: Model, group: Any) -> Levels:
    """The groups of the observed rows, from a column's name or a label for each row."""
    data = model.data
    if isinstance(group, str):
        column = column_of(data, group)
    elif np.ndim(group) != 1 or len(group) not in (len(data), len(model.offset)):
        raise ModelError(
            f"group= takes the name of one column, or a label for each of the {len(data)} rows of the data. "
            f"It was given {group!r:.60}."
        )
    elif isinstance(group, pd.Series) and group.index.is_unique and data.index[model.observed].isin(group.index).all():
        column = group.reindex(data.index)
    else:
        column = pd.Series(group)
    name = "group" if column.name is None else column.name
    column = tidy(column[model.observed] if len(column) == len(data) else column)
    if (missing := column.isna().to_numpy()).any():
        rows = show(data.index[model.observed][missing])
        raise ModelError(f"The group {name!r} is missing in the rows {rows}. Give every fitted row a label.")
    levels = Levels(column.to_frame(name))
    if levels.size < 2:
        raise ModelError(f"{name!r} has the one label {show(levels.index)}, which leaves no group to predict from.")
    return levels


class _Batch(NamedTuple):
    """G groups, padded to m cells and k nodes by repeating the last."""

    groups: Ints
    cells: Ints  # G × m
    present: Floats  # G × m, zero in the padding
    nodes: Ints  # G × k, of the design's sparse part
    design: Floats  # G × m × (k + the dense columns), zero in the padding


class Groups:
    """The groups of a fit. A cell is the rows of one group that share a site, and cells are sorted by group."""

    def __init__(self, solution: LatentSolution, codes: Ints) -> None:
        self.solution, self.problem = solution, solution.assembly.problem
        rows, sites = solution.model.likelihood, len(self.problem.offset)
        keys, cell_of_row = np.unique(codes * sites + solution.assembly.site_of_row, return_inverse=True)
        self.group, self.site = np.divmod(keys, sites)
        self.likelihood: Likelihood = rows.take(np.argsort(cell_of_row, kind="stable"))
        if len(keys) < len(codes):
            self.likelihood = Pooled(self.likelihood, np.bincount(cell_of_row))
        size = np.bincount(cell_of_row, rows.observations.weights * rows.observations.trials)
        self.share = size / np.bincount(self.site, size)[self.site]
        self.design = self.problem.design.take(self.site)
        self.starts = np.concatenate([[0], np.bincount(self.group).cumsum()])

        members = sparse.csr_array((np.ones(len(keys)), np.arange(len(keys)), self.starts))
        self.reach = (members @ abs(self.design.sparse)).sorted_indices()
        self.small = (np.diff(self.starts) <= _MOST_CELLS) & (np.diff(self.reach.indptr) <= _MOST_NODES)
        self.structure = self._widened_structure()
        self.batches = list(self._batches())

    def _widened_structure(self) -> Structure:
        """A pattern that joins all the nodes of each small group, so that its selected inverse has their covariances.

        Groups that are scattered over the nodes can fill it in. A factorisation for each is then cheaper.
        """
        problem, solver = self.problem, self.solution.control.solver
        with suppress(ModelError):  # too large for the memory
            structure = Structure(
                problem.size, (problem.rows, problem.columns), problem.design, solver, self.reach[self.small]
            )
            if 3 * structure.flops < self.small.sum() * (problem.work + 1e6):
                return structure
        self.small[:] = False
        return problem.structure

    def _batches(self) -> Iterator[_Batch]:
        """The small groups, sorted into shapes so that little is padding."""
        small = np.flatnonzero(self.small)
        sizes = np.column_stack([np.diff(self.starts), np.diff(self.reach.indptr)])[small]
        shapes = np.ceil(3 * np.log2(sizes + 1)) @ [1000, 1]
        for shape in np.unique(shapes):
            among, (m, k) = small[shapes == shape], sizes[shapes == shape].max(axis=0)
            width = k + len(self.design.border)
            for first in range(0, len(among), count := max(_ELEMENTS // (max(m, k) * max(width, 32)), 1)):
                yield self._batch(among[first : first + count], m, k)

    def _batch(self, groups: Ints, m: int, k: int) -> _Batch:
        cells, present = _padded(self.starts, groups, m)
        places, reached = _padded(self.reach.indptr, groups, k)
        nodes, thin = self.reach.indices[places], np.zeros((len(groups), m, k))
        if k:
            rows, columns = np.broadcast_arrays(cells[:, :, None], nodes[:, None])
            thin = self.design.sparse[rows.flatten(), columns.flatten()].reshape(thin.shape) * reached[:, None]
        design = np.concatenate([thin, self.design.dense[cells]], axis=2) * present[:, :, None]
        return _Batch(groups, cells, present, nodes, design)

    def log_predictive(self, point: int) -> Floats:
        """Each group's log density given the others."""
        prior, (sites, joint) = self.solution.mixture.prior(point), gaussian_at(self.solution, point)
        values = prior.family_values
        cells = self._cells(sites, values)
        heights, force = self._normalisers(cells, values)
        found = self._by_group(self.likelihood.constant(values))
        if not self.problem.size:  # with no nodes, the groups are independent
            return found + self._by_group(self.likelihood.kernel(cells.mean, values))
        if self.batches:
            covariance = self._covariance(self.structure, prior, sites.curvature)
            border = covariance.columns(self.design.border)
            shared = border[self.design.border]
            for batch in self.batches:
                root = self._root(batch, covariance, border[batch.nodes], shared)
                if self.likelihood.quadratic or root.shape[2] > _MOST_SAMPLED:
                    ratio = heights[batch.groups] + 0.5 * np.square(force[batch.cells][:, None] @ root).sum(axis=(1, 2))
                else:
                    ratio = self._sampled(batch, root, cells, values)
                found[batch.groups] += ratio - self._without_sites(batch, root, cells)
        for group in np.flatnonzero(~self.small):
            own = np.arange(self.starts[group], self.starts[group + 1])
            pull, slope = self.design.take(own).transpose_times(np.column_stack([force[own], cells.slope[own]])).T
            rest = sites.curvature - np.bincount(self.site[own], cells.curvature[own], len(sites.curvature))
            try:
                without = self._covariance(self.problem.structure, prior, rest)
            except NotPositiveDefinite:
                raise ModelError(
                    "The other groups do not determine the prediction for one of the groups, as when a fixed effect "
                    "belongs to that group alone. Make that effect random, or use other groups."
                ) from None
            found[group] += heights[group] + 0.5 * pull @ joint.solve(pull)
            found[group] -= 0.5 * (joint.log_det - without.log_det + slope @ without.solve(slope))
        return found

    def _by_group(self, by_cell: Floats) -> Floats:
        return np.add.reduceat(by_cell, self.starts[:-1])

    def _normalisers(self, cells: Marginal, values: Floats) -> tuple[Floats, Floats]:
        """A height for each group and a force on each cell, with log E_q[p / t] ≈ height + ½ forceᵀ Σ force."""
        if self.likelihood.quadratic:
            return self._by_group(self.likelihood.kernel(cells.mean, values)), np.zeros(len(self.site))
        sd = np.sqrt(cells.variance)
        moments = tilted(self.likelihood, values, cells.mean, sd, cells.slope, cells.curvature)
        return self._by_group(moments.log_mass - 0.5 * moments.mean**2), moments.mean / sd

    def _cells(self, sites: Marginal, values: Floats) -> Marginal:
        """A site that groups share is split: each cell takes its own derivatives, and a share of what those leave."""
        mean = sites.mean[self.site]
        _, slope, second = self.likelihood.derivatives(mean, values, 2)
        slope, curvature = (
            own + self.share * (whole - np.bincount(self.site, own))[self.site]
            for own, whole in ((slope, sites.slope), (-second, sites.curvature))
        )
        return Marginal(mean, sites.variance[self.site], slope, curvature)

    def _covariance(self, structure: Structure, prior: Prior, curvature: Floats) -> Covariance:
        problem, values = self.problem, structure.gram(curvature)
        values[structure.positions(problem.rows, problem.columns)] += prior.entries
        return Covariance.factorise(structure, values, problem.constraints, problem.anchors)

    def _root(self, batch: _Batch, covariance: Covariance, across: Floats, shared: Floats) -> Floats:
        """R with R Rᵀ the covariance of each group's cells, in as few columns as its cells or its nodes.

        `across` and `shared` are the covariances of the design's dense columns with the group's nodes and themselves.
        """
        (count, k), design = batch.nodes.shape, batch.design
        left, right = np.repeat(batch.nodes, k, axis=1).ravel(), np.tile(batch.nodes, k).ravel()
        own = covariance.entries(left, right, self.structure.positions(left, right)).reshape(count, k, k)
        if design.shape[1] <= design.shape[2]:
            thin, dense = design[:, :, :k], design[:, :, k:]
            with_dense = thin @ across + np.tensordot(dense, shared, 1)
            return _root((thin @ own + dense @ across.mT) @ thin.mT + with_dense @ dense.mT)
        nodes = np.block([[own, across], [across.mT, np.broadcast_to(shared, (count, *shared.shape))]])
        return design @ _root(nodes)

    def _without_sites(self, batch: _Batch, root: Floats, cells: Marginal) -> Floats:
        """log E_q[1 / t]."""
        kept = np.eye(root.shape[2]) - root.mT @ (cells.curvature[batch.cells][:, :, None] * root)
        try:
            np.linalg.cholesky(kept - LEAST_KEPT * np.eye(root.shape[2]))
        except np.linalg.LinAlgError:  # the other groups say next to nothing in some direction
            shares, axes = np.linalg.eigh(kept)
            kept = (axes * np.maximum(shares, LEAST_KEPT)[:, None]) @ axes.mT
        slope = cells.slope[batch.cells][:, None] @ root
        return 0.5 * ((slope @ np.linalg.solve(kept, slope.mT))[:, 0, 0] - np.linalg.slogdet(kept)[1])

    def _sampled(self, batch: _Batch, root: Floats, cells: Marginal, values: Floats) -> Floats:
        """log E_q[p / t], by quasi-Monte Carlo. Each group flips its own signs, so that the errors do not add up."""
        work = len(self.solution.model.offset) * len(self.solution.weights)
        normal = normal_points(512 if work < 2**14 else 128 if work < 2**18 else 64, root.shape[2])
        z, log_weights = stretched(normal, np.maximum(0.5 * 0.5 ** np.arange(root.shape[2]), 1e-3))
        signs = np.random.default_rng(batch.groups[0]).choice([-1.0, 1.0], (len(root), 1, root.shape[2]))
        own, root = batch.cells.ravel(), _widest_first(root)
        delta = z @ (root * signs).reshape(len(own), -1).T
        ratio = self.likelihood.take(own).kernel(cells.mean[own] + delta, values)
        ratio -= delta * (cells.slope[own] - 0.5 * cells.curvature[own] * delta)
        total = np.einsum("dgm,gm->dg", ratio.reshape(len(z), *batch.cells.shape), batch.present)
        return normalised(total + log_weights[:, None])[1]


def _padded(starts: Ints, groups: Ints, length: int) -> tuple[Ints, Floats]:
    """The places in each group's run, and which of them are not padding."""
    places, stops = starts[groups, None] + np.arange(length), starts[groups + 1, None]
    return np.minimum(places, stops - 1), (places < stops).astype(float)


def _root(covariances: Floats) -> Floats:
    """Cholesky factors, with just enough on the diagonal for matrices that are singular."""
    own = np.einsum("gii->gi", covariances)
    own += 1e-10 * own + 1e-13 * own.max(axis=1, keepdims=True) + 1e-300
    return np.linalg.cholesky(covariances)


def _widest_first(root: Floats) -> Floats:
    """Roots of the same covariances, reflected so that the first column is near the principal direction."""
    axis = root.sum(axis=1, keepdims=True)
    for _ in range(3):  # the power method
        axis = axis / (np.linalg.norm(axis, axis=2, keepdims=True) + 1e-300) @ root.mT @ root
    axis /= np.linalg.norm(axis, axis=2, keepdims=True) + 1e-300
    axis[:, :, 0] += np.copysign(1.0, axis[:, :, 0])
    return root - (root @ axis.mT) @ (2 * axis / (axis @ axis.mT))
