"""The solution of a latent Gaussian model, and the predictors that combine its nodes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from nestlap.arrays import Floats, Ints, Matrix
from nestlap.assembly import Assembly, assemble
from nestlap.control import Control
from nestlap.families.protocol import Rows
from nestlap.inference.marginals import Marginals
from nestlap.inference.mixture import Mixture
from nestlap.inference.posterior import Posterior
from nestlap.inference.shapes import symmetric
from nestlap.linalg import Design
from nestlap.model import Model
from nestlap.results.solution import Predictor, Solution
from nestlap.terms.protocol import Extension, Term, no_innovation

Placement = Callable[[Floats], Extension]


class LatentSolution(Solution):
    """A model with its posterior. The engine's problem is assembled again on first use, where it is not given."""

    def __init__(self, model: Model, control: Control, posterior: Posterior, assembly: Assembly | None = None) -> None:
        self.model, self.control, self.posterior = model, control, posterior
        self.weights, self.backend = posterior.weights, posterior.backend
        self.reason, self.converged = posterior.reason, posterior.converged
        self.family_values = posterior.values[:, posterior.values.shape[1] - len(model.likelihood.parameters) :]
        self.maximum_likelihood = posterior.backend == "ml"
        if assembly is not None:
            self.assembly = assembly

    @property
    def outcome(self) -> Posterior:
        return self.posterior

    @cached_property
    def assembly(self) -> Assembly:
        """The model as the engine saw it."""
        return assemble(self.model, self.control.solver, self.maximum_likelihood)

    @cached_property
    def mixture(self) -> Mixture:
        """The posterior of the nodes."""
        return Mixture(self.assembly.problem, self.posterior)

    @cached_property
    def _coefficients(self) -> Marginals:
        with self.workers("Summarising"):
            return self.mixture.coefficients(self.model.fixed.centre, self.model.fixed.to_user)

    def coefficients(self) -> Marginals:
        return self._coefficients

    def coefficient_covariance(self) -> Floats:
        to_user, means = self.model.fixed.to_user, self.posterior.means[:, : self.model.fixed.size]
        between = means - self.weights @ means
        within = np.tensordot(self.weights, self.posterior.fixed_covariances, 1)
        return to_user @ (within + (between.T * self.weights) @ between) @ to_user.T

    def over_points(
        self, task: Callable[[int], ArrayLike], label: str, work: float, points: Ints | None = None
    ) -> Floats:
        """A task's results at the listed points, by default all, stacked. Each costs a factorisation and `work`."""
        with self.workers(label) as workers:

            def counted(point: int) -> ArrayLike:
                workers.tick()
                return task(point)

            structure = self.assembly.problem.structure
            workers.expect(structure.undivided_flops, structure.entries)
            listed = range(len(self.weights)) if points is None else points.tolist()
            return np.array(workers.map_factorising(counted, listed, self.assembly.problem.work + work))

    def reported(self, values: Floats) -> dict[str, Floats]:
        """Every hyperparameter under its name and on the user's scale, from values of shape (..., D)."""
        report, first = {}, 0
        parts: list[Term | Rows] = [*self.model.terms, self.model.likelihood]
        for part in parts:
            report.update(part.report(values[..., first : first + len(part.parameters)]))
            first += len(part.parameters)
        return report

    def predictor(
        self, frame: pd.DataFrame, fixed: Sequence[Matrix], offset: Floats, terms: Sequence[int]
    ) -> "Combination":
        return Combination(self, offset, fixed, {i: self.model.terms[i].extend(frame) for i in terms})

    def fitted(self) -> "Combination":
        placements = {i: at_nodes(term.design) for i, term in enumerate(self.model.terms)}
        return Combination(self, self.model.offset, self.model.fixed.blocks, placements)


def at_nodes(design: Matrix) -> Placement:
    """The placement of rows that are fixed combinations of a term's nodes."""
    extension = no_innovation(design)
    return lambda values: extension


class Combination(Predictor):
    """offset + fixed @ β + each placed term. An empty `fixed` leaves the fixed effects out."""

    def __init__(
        self, solution: LatentSolution, offset: Floats, fixed: Sequence[Matrix], placements: Mapping[int, Placement]
    ) -> None:
        self.solution, self.mixture, self.offset, self.placements = solution, solution.mixture, offset, placements
        self.absent = [sparse.csr_array((len(offset), block.size)) for block in self.mixture.problem.blocks]
        self.fixed = list(fixed) or self.absent[:1]
        self._last: tuple[list[Matrix], Design] | None = None
        self._typical: Design | None = None

    def at(self, point: int) -> tuple[Design, list[Extension]]:
        """The map from all the nodes to the rows at one point, and the placed terms' extensions."""
        values, own = self.solution.posterior.values[point], self.mixture.problem.values
        extensions = {i: place(values[own[i + 1]]) for i, place in self.placements.items()}
        blocks = [extensions[i].design if i in extensions else absent for i, absent in enumerate(self.absent[1:])]
        last = self._last
        if last is None or any(new is not old for new, old in zip(blocks, last[0], strict=True)):
            self._last = last = blocks, Design([*self.fixed, *blocks])
        if point == self.solution.posterior.typical:
            self._typical = last[1]
        return last[1], list(extensions.values())

    @property
    def typical_design(self) -> Design:
        """The map at the typical point, which is kept because kriging is dear."""
        return self._typical or self.at(self.solution.posterior.typical)[0]

    def entries_per_row(self) -> float:
        design = self.typical_design
        return (design.dense.size + 1.5 * design.sparse.nnz) / max(design.shape[0], 1)

    def moments(self, point: int) -> tuple[Floats, Floats]:
        """The rows' means and variances at one point."""
        design, extensions = self.at(point)
        variances = self.mixture.covariance(point).variances(design) + sum(each.variance for each in extensions)
        return self.offset + design @ self.solution.posterior.means[point], variances

    def means_at(self, nodes: Floats) -> Floats:
        """The rows' means for each row of `nodes`, with the terms placed as at the typical point."""
        return np.array([self.offset + self.typical_design @ each for each in nodes])

    def _over_points(self, task: Callable[[int], ArrayLike]) -> Floats:
        return self.solution.over_points(task, "Predicting", 100.0 * len(self.offset))

    def marginals(self) -> Marginals:
        means, variances = self._over_points(self.moments).swapaxes(0, 1)
        shapes = self.mixture.shapes(self.typical_design, variances[self.solution.posterior.typical])
        return Marginals(self.solution.weights, means, variances, shapes)

    def shapes(self) -> Floats:
        posterior = self.solution.posterior
        if not posterior.skew.size:
            return symmetric(len(self.offset))
        variances = self.moments(posterior.typical)[1]
        return self.mixture.shapes(self.typical_design, variances)

    def gaussian_draws(self, point: int, rng: np.random.Generator, count: int) -> tuple[Floats, Floats, Floats]:
        design, extensions = self.at(point)
        covariance, (mean, variance) = self.mixture.joint(point), self.moments(point)
        deviations = np.empty((count, len(mean)))
        roots = [extension.root() for extension in extensions if extension.variance.any()]
        for first in range(0, count, size := max(2**22 // max(*design.shape, 1), 1)):
            some = min(size, count - first)
            part = design @ self.mixture.deviations(covariance, rng, some)
            for root in roots:
                part += root @ rng.standard_normal((root.shape[1], some))
            deviations[first : first + some] = part.T
        return mean, np.sqrt(variance), deviations

    def weighted_sum(self, shares: Floats, rng: np.random.Generator) -> Marginals:
        posterior, moments = self.solution.posterior, []
        for point in range(len(posterior.weights)):
            design, extensions = self.at(point)
            combined = design.transpose_times(shares)
            variance = combined @ self.mixture.covariance(point).solve(combined)
            variance += sum(_variance_of_sum(each.root(), shares, rng) for each in extensions if each.variance.any())
            moments.append([[shares @ self.offset + combined @ posterior.means[point]], [max(variance, 0.0)]])
        means, variances = np.transpose(moments, (1, 0, 2))
        combination = self.typical_design.transpose_times(shares)[:, None]
        shapes = self.mixture.shapes_by_solving(combination, variances[posterior.typical])
        return Marginals(posterior.weights, means, variances, shapes)

    def prior_variances(self) -> Floats:
        def variances(point: int) -> Floats:
            design, extensions = self.at(point)
            return self.mixture.prior_covariance(point).variances(design) + sum(each.variance for each in extensions)

        return self._over_points(variances)

    def prior_covariance(self) -> Floats:
        """The covariance between the rows before seeing the response, averaged over the hyperparameters' posterior."""
        total = np.zeros((len(self.offset),) * 2)
        for point, weight in enumerate(self.solution.weights):
            (design, extensions), covariance = self.at(point), self.mixture.prior_covariance(point)
            roots, columns = [each.root() for each in extensions if each.variance.any()], design.tocsr().T.tocsc()
            for first in range(0, len(total), size := max(2**22 // max(design.shape), 1)):
                part = slice(first, first + size)
                total[:, part] += weight * (design @ covariance.solve(columns[:, part].toarray(order="C")))
            for root in roots:
                dense = root @ np.eye(root.shape[1])
                total += weight * dense @ dense.T
        return 0.5 * (total + total.T)


def _variance_of_sum(root: Matrix | LinearOperator, shares: Floats, rng: np.random.Generator) -> float:
    """|Bᵀ shares|². An operator has no transpose, so it is applied to the identity or, if large, to random signs."""
    width = root.shape[1]
    if not isinstance(root, LinearOperator):
        return float(np.square(shares @ root).sum())
    probes = np.eye(width) if width <= 1024 else rng.choice([-1.0, 1.0], (width, 256)) / 16
    return float(np.square(shares @ (root @ probes)).sum())
