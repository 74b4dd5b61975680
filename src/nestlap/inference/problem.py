"""A model as the engine sees it, analysed once."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from nestlap import limits
from nestlap.arrays import Floats, Ints
from nestlap.compiled import kernel
from nestlap.inference.covariance import Covariance, pair_products
from nestlap.latent import LatentPrior
from nestlap.likelihood import Likelihood
from nestlap.linalg import Design, Structure
from nestlap.workers import halves, runs


@kernel
def symmetric_times(rows: Ints, columns: Ints, entries: Floats, x: Floats, out: Floats) -> None:
    """Add M x, for a symmetric M given by its lower triangle."""
    for place in range(len(rows)):
        i, j = np.uint64(rows[place]), np.uint64(columns[place])
        out[i] += entries[place] * x[j]
        if i != j:
            out[j] += entries[place] * x[i]


def _slices(sizes: Sequence[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


class Problem:
    """η = offset + A x, with x made of independent Gaussian blocks, of which the first is the fixed effects.

    The hyperparameters' values come as one vector: each block's in turn, then the likelihood's.
    """

    def __init__(
        self,
        blocks: Sequence[LatentPrior],
        design: Design,
        offset: Floats,
        likelihood: Likelihood,
        solver: str = "builtin",
    ) -> None:
        self.blocks, self.design, self.offset, self.likelihood = blocks, design, offset, likelihood
        self.size = design.shape[1]
        self.nodes = _slices([block.size for block in blocks])
        self.places = _slices([len(block.pattern[0]) for block in blocks])
        counts = [len(block.parameters) for block in blocks]
        *self.values, self.family_values = _slices([*counts, len(likelihood.parameters)])
        self.fixed = np.arange(blocks[0].size)
        self.rows = self._joined([block.pattern[0] for block in blocks])
        self.columns = self._joined([block.pattern[1] for block in blocks])
        self.maximised = self._joined([block.maximised for block in blocks])
        self.anchors = self._joined([b.constraints.anchors if b.constraints else self.fixed[:0] for b in blocks])
        self.constraints = self._orthonormal_constraints()
        self.structure = Structure(self.size, (self.rows, self.columns), design, solver=solver)
        self.positions = self.structure.positions(self.rows, self.columns)
        self.multiplicity = np.where(self.rows == self.columns, 1.0, 2.0)

    def _joined(self, indices: Sequence[Ints]) -> Ints:
        shifted = [
            np.asarray(part, dtype=np.intp) + nodes.start for part, nodes in zip(indices, self.nodes, strict=True)
        ]
        return np.concatenate(shifted)

    def _orthonormal_constraints(self) -> Floats:
        counts = [block.constraints.matrix.shape[0] if block.constraints else 0 for block in self.blocks]
        limits.require_memory(64.0 * self.size * sum(counts), "This model's constraints", "Use fewer copies of a term.")
        columns = np.zeros((self.size, sum(counts)))
        for block, nodes, own in zip(self.blocks, self.nodes, _slices(counts), strict=True):
            if block.constraints:
                columns[nodes, own] = np.linalg.qr(block.constraints.matrix.toarray().T)[0]
        return columns

    @cached_property
    def work(self) -> float:
        """Roughly the arithmetic in one factorisation with its pass over the rows."""
        return self.structure.flops + 200.0 * (len(self.offset) + self.size)

    @cached_property
    def prior_structure(self) -> tuple[Structure, Ints]:
        """A structure for Q, and Q's positions. It is Q's own where the rows cause much fill, as crossed groups do."""
        if self.structure.flops < 1e3 * self.size or len(self.rows) - len(self.fixed) ** 2 > 2.2 * self.size:
            return self.structure, self.positions
        own = Structure(self.size, (self.rows, self.columns))
        return own, own.positions(self.rows, self.columns)

    def predictor(self, x: Floats) -> Floats:
        """η at the nodes' values x."""
        eta = self.design @ x
        eta += self.offset
        return eta

    def derivatives(self, eta: Floats, values: Floats, order: int) -> Sequence[Floats]:
        """The likelihood's, a run of rows at a time."""
        if not self._runs:
            return self.likelihood.derivatives(eta, values, order)
        found = [np.empty(len(eta)) for _ in range(order + 1)]

        def fill(first: int, stop: int) -> None:
            for rows, likelihood in self._runs[first:stop]:
                for whole, part in zip(found, likelihood.derivatives(eta[rows], values, order), strict=True):
                    whole[rows] = part

        halves(fill, len(self._runs), 30.0 * len(eta))
        return found

    @cached_property
    def _runs(self) -> list[tuple[slice, Likelihood]]:
        """The likelihood in pieces, or none if one would hold it all."""
        pieces = runs(len(self.offset))
        return [(rows, self.likelihood.take(rows)) for rows in pieces] if len(pieces) > 1 else []

    def gram(self, curvature: Floats) -> Floats:
        """AᵀWA in the factor's layout. A quadratic likelihood's is assembled once, if rescaling is quicker."""
        if not self.likelihood.quadratic or self.structure.gram_work < 4 * self.structure.entries:
            return self.structure.gram(curvature)
        if "_unit_gram" not in self.__dict__:
            self._unit_gram = self.structure.gram(curvature / curvature[0])
        return self._unit_gram * curvature[0]


class Prior:
    """The prior of all the nodes, N(0, Q⁻¹), at one vector of hyperparameters."""

    def __init__(self, problem: Problem, values: Floats) -> None:
        self.problem, self.values, self.family_values = problem, values, values[problem.family_values]
        self.parts = [block.precision(values[own]) for block, own in zip(problem.blocks, problem.values, strict=True)]
        self.entries = np.concatenate([part.entries for part in self.parts])
        self.log_det = sum(part.log_det for part in self.parts)

    def times(self, x: Floats) -> Floats:
        """Q x."""
        product = np.zeros(len(x))
        symmetric_times(self.problem.rows, self.problem.columns, self.entries, x, product)
        return product

    def forces(self, x: Floats) -> Floats:
        """Q′x for each parameter of the blocks, as rows."""
        problem = self.problem
        forces = np.zeros((problem.family_values.start, len(x)))
        for part, places, own in zip(self.parts, problem.places, problem.values, strict=True):
            for d_entries, force in zip(np.ascontiguousarray(part.d_entries), forces[own], strict=True):
                symmetric_times(problem.rows[places], problem.columns[places], d_entries, x, force)
        return forces

    def covariance(self, curvature: Floats | None = None) -> Covariance:
        """(Q + AᵀWA)⁻¹ under the constraints; with no W, the prior's own, where maximised nodes have variance 1."""
        problem, structure = self.problem, self.problem.structure
        if curvature is None:
            structure, positions = problem.prior_structure
            values = structure.zeros()
            values[positions] = self.entries
            values[structure.diagonal[problem.maximised]] = 1.0
        else:
            values = problem.gram(curvature)
            np.add.at(values, problem.positions, self.entries)  # which, unlike +=, makes one pass
        return Covariance.factorise(structure, values, problem.constraints, problem.anchors)

    def covariances(self, covariance: Covariance) -> Floats:
        """Σ at the places of Q."""
        return covariance.entries(self.problem.rows, self.problem.columns, self.problem.positions)

    def score(self, covariances: Floats, centre: Floats, shift: Floats) -> Floats:
        """½ ∂log|Q| − ½ tr(ΣQ′) − ½ xᵀQ′x − sᵀQ′x for each parameter of the blocks, at a centre x with a shift s."""
        problem, moments = self.problem, covariances.copy()
        vectors = np.empty((len(centre), 2))
        vectors[:, 0], vectors[:, 1] = centre + shift, shift
        pair_products(problem.rows, problem.columns, vectors, np.array([1.0, -1.0]), moments)
        moments *= problem.multiplicity
        parts = zip(self.parts, problem.places, strict=True)
        return 0.5 * np.concatenate([part.d_log_det - part.d_entries @ moments[places] for part, places in parts])
