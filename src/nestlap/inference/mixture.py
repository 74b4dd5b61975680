"""Questions put to a posterior: the moments of any combination of the nodes, and joint draws."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import sparse

from nestlap.arrays import Floats, Ints
from nestlap.compiled import kernel
from nestlap.inference.approximation import Sites
from nestlap.inference.covariance import Covariance, unit_columns
from nestlap.inference.marginals import Marginals
from nestlap.inference.posterior import Posterior
from nestlap.inference.problem import Prior, Problem
from nestlap.inference.shapes import symmetric
from nestlap.linalg import Design
from nestlap.workers import spread

_KEPT_ENTRIES = 2**24  # of all the factors together; larger ones are made again when they are needed
_EXACT_SITES, _EXACT_ENTRIES = 4000, 2**24
_USUAL_SPAN = 3.0  # of a markedly skewed marginal, where a model is too large to measure it


@kernel
def _cubes(pointers: Ints, columns: Ints, entries: Floats, with_sites: Floats, skew: Floats, out: Floats) -> None:
    """For each sparse row z, with c = cov(z, η): the third cumulant Σ γc³, then Σ |γc³| and Σ |γ|c⁴."""
    for row in range(len(out)):
        third = size = fourth = 0.0
        c = np.zeros(len(skew))
        for place in range(pointers[row], pointers[row + 1]):
            entry, own = entries[place], with_sites[columns[place]]
            for i in range(len(c)):
                c[i] += entry * own[i]
        for i in range(len(c)):
            cube = skew[i] * c[i] * c[i] * c[i]
            third, size, fourth = third + cube, size + abs(cube), fourth + abs(cube * c[i])
        out[row, 0], out[row, 1], out[row, 2] = third, size, fourth


class Mixture:
    """A posterior together with its problem, from which each point's factor is made again on first use."""

    def __init__(self, problem: Problem, posterior: Posterior) -> None:
        self.problem, self.posterior = problem, posterior
        self._kept: dict[int, Covariance] = {}

    def prior(self, point: int) -> Prior:
        """The prior of the nodes at one point."""
        return Prior(self.problem, self.posterior.values[point])

    def sites(self, point: int) -> Sites:
        """The quadratic stand-ins for the likelihood at one point."""
        problem, posterior = self.problem, self.posterior
        if not problem.likelihood.quadratic:
            return Sites(posterior.site_linear[point], posterior.site_curvature[point])
        _, slope, second = problem.likelihood.derivatives(
            problem.offset, posterior.values[point, problem.family_values], 2
        )
        return Sites.through(problem.offset, slope, -second)

    def joint(self, point: int) -> Covariance:
        """The covariance of the prior times the sites."""
        if point in self._kept:
            return self._kept[point]
        covariance = self.prior(point).covariance(self.sites(point).curvature)
        if (
            point == self.posterior.typical
            or len(self.posterior.weights) * self.problem.structure.entries < _KEPT_ENTRIES
        ):
            self._kept[point] = covariance
        return covariance

    def covariance(self, point: int) -> Covariance:
        """The covariance of the nodes. Under maximum likelihood, the coefficients' part is their sampling error."""
        joint, sampling = self.joint(point), self.posterior.sampling
        if not sampling.size:
            return joint
        return joint.plus(joint.explained_by(self.problem.maximised)[0], -1.0).plus(sampling, 1.0)

    def prior_covariance(self, point: int) -> Covariance:
        """The covariance of the nodes before seeing the response. Maximised nodes have none."""
        return self.prior(point).covariance().plus(unit_columns(self.problem.size, self.problem.maximised), -1.0)

    def deviations(self, joint: Covariance, rng: np.random.Generator, count: int) -> Floats:
        """Gaussian draws of the nodes less their mean, as columns, at the point whose `joint` is given."""
        sampling, maximised = self.posterior.sampling, self.problem.maximised
        draws = joint.draw(rng, count, self.problem.constraints)
        if sampling.size:
            explained = joint.explained_by(maximised)[0]
            draws -= explained @ np.linalg.solve(explained[maximised], draws[maximised])
            draws += sampling @ rng.standard_normal((sampling.shape[1], count))
        return draws

    def coefficients(self, centre: Floats, to_user: Floats) -> Marginals:
        """The marginals of ``centre + to_user @ fixed nodes``, which need at most one factorisation."""
        posterior, fixed = self.posterior, self.problem.fixed
        variances = np.maximum(((to_user @ posterior.fixed_covariances) * to_user).sum(axis=2), 0.0)
        means = centre + posterior.means[:, fixed] @ to_user.T
        combinations = unit_columns(self.problem.size, fixed) @ to_user.T
        return Marginals(
            posterior.weights, means, variances, self.shapes_by_solving(combinations, variances[posterior.typical])
        )

    def _shapes(self, combinations: sparse.csr_array, with_sites: Floats, variances: Floats) -> Floats:
        """The shapes of combinations of some quantities, from those quantities' covariances with the sites."""
        sums, sd = np.empty((len(variances), 3)), np.sqrt(np.maximum(variances, 1e-100))
        rows = combinations.indptr.astype(np.int64), combinations.indices.astype(np.int64), combinations.data
        _cubes(*rows, np.ascontiguousarray(with_sites), self.posterior.skew, sums)
        width = self.problem.likelihood.width(self.posterior.values[self.posterior.typical, self.problem.family_values])
        return np.column_stack([sums[:, 0] / sd**3, sums[:, 2] / (sums[:, 1] * sd * width + 1e-300)])

    def shapes_by_solving(self, combinations: Floats, variances: Floats) -> Floats:
        """The shapes of a few combinations of the nodes, as columns, with their variances at the typical point."""
        shapes = symmetric(len(variances))
        for first in range(0, len(shapes) if self.posterior.skew.size else 0, 16):
            some = slice(first, first + 16)
            with_sites = self.problem.design @ self.joint(self.posterior.typical).solve(combinations[:, some])
            themselves = sparse.eye_array(with_sites.shape[1], format="csr")
            shapes[some] = self._shapes(themselves, with_sites.T, variances[some])
        return shapes

    def shapes(self, design: Design, variances: Floats) -> Floats:
        """The same for any number of combinations, given as rows."""
        shapes = symmetric(len(variances))
        if self.posterior.skew.size:
            width, of_rows = self._shapes_of_rows
            size = max(2**18 // width, 16)

            def fill(first: int) -> None:
                rows = np.arange(first, min(first + size, len(shapes)))
                shapes[rows] = of_rows(design.take(rows), variances[rows])

            spread(fill, range(0, len(shapes), size), 20.0 * size * width)
        return shapes

    @cached_property
    def _shapes_of_rows(self) -> tuple[int, Callable[[Design, Floats], Floats]]:
        problem, skew, joint = self.problem, self.posterior.skew, self.joint(self.posterior.typical)
        if len(skew) <= _EXACT_SITES and len(skew) * problem.size <= _EXACT_ENTRIES:
            with_sites = joint.solve(problem.design.tocsr().T.toarray(order="C"))
            return 64, lambda design, variances: self._shapes(design.tocsr(), with_sites, variances)

        # To first order the posterior is a Gaussian draw e plus Σ Aᵀ γ ((Ae)² − v) / 6. A large model's
        # third cumulants come from regressing that second part on the square of the first.
        count = int(np.clip(2**24 // max(problem.size, len(skew)), 12, 48))
        draws = joint.draw(np.random.default_rng(0), count, problem.constraints)

        def centred_squares(design: Design) -> Floats:
            squares = design @ draws
            squares *= squares
            squares -= squares.mean(axis=1, keepdims=True)
            return squares

        squares = centred_squares(problem.design)
        squares *= skew[:, None]
        bends = joint.solve(problem.design.transpose_times(squares))

        def estimated(design: Design, variances: Floats) -> Floats:
            squares = centred_squares(design)
            slope = np.einsum("ij,ij->i", design @ bends, squares) / (np.einsum("ij,ij->i", squares, squares) + 1e-300)
            third = slope * joint.variances(design) ** 2
            return np.column_stack([third / np.maximum(variances, 1e-100) ** 1.5, np.full(len(third), _USUAL_SPAN)])

        return count, estimated
