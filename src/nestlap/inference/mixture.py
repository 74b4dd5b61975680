"""Questions put to a posterior: the moments of any combination of the nodes, and joint draws."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from nestlap.arrays import Floats
from nestlap.inference.approximation import Sites
from nestlap.inference.covariance import Covariance, unit_columns
from nestlap.inference.marginals import Marginals
from nestlap.inference.posterior import Posterior
from nestlap.inference.problem import Prior, Problem
from nestlap.linalg import Design

_KEPT_ENTRIES = 2**24  # of all the factors together; larger ones are made again when they are needed
_EXACT_SITES, _EXACT_ENTRIES = 4000, 2**24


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
        """The covariance of the nodes. Under maximum likelihood, the estimates' errors replace the coefficients' spread."""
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
        third = self.third_cumulants_by_solving(unit_columns(self.problem.size, fixed) @ to_user.T)
        means = centre + posterior.means[:, fixed] @ to_user.T
        return Marginals(posterior.weights, means, variances, skewness(third, variances[posterior.typical]))

    def third_cumulants_by_solving(self, combinations: Floats) -> Floats:
        """Σ γ cov(z, η)³ for a few combinations z of the nodes, given as columns, at the typical point."""
        third = np.zeros(combinations.shape[1])
        for first in range(0, len(third) if self.posterior.skew.size else 0, 16):
            with_sites = self.problem.design @ self.joint(self.posterior.typical).solve(
                combinations[:, first : first + 16]
            )
            third[first : first + 16] = self.posterior.skew @ (with_sites * with_sites * with_sites)
        return third

    def third_cumulants(self, design: Design) -> Floats:
        """The same for any number of combinations, given as rows."""
        rows, third = design.shape[0], np.zeros(design.shape[0])
        if self.posterior.skew.size:
            width, of_rows = self._third_cumulants
            for first in range(0, rows, size := max(2**18 // width, 16)):
                third[first : first + size] = of_rows(design.take(np.arange(first, min(first + size, rows))))
        return third

    @cached_property
    def _third_cumulants(self) -> tuple[int, Callable[[Design], Floats]]:
        problem, skew, joint = self.problem, self.posterior.skew, self.joint(self.posterior.typical)
        if len(skew) <= _EXACT_SITES and len(skew) * problem.size <= _EXACT_ENTRIES:
            with_sites = joint.solve(problem.design.tocsr().T.toarray(order="C"))

            def exact(design: Design) -> Floats:
                covariances = design @ with_sites
                return (covariances * covariances * covariances) @ skew

            return len(skew), exact

        # To first order the posterior is a Gaussian draw e plus Σ Aᵀ γ ((Ae)² − v) / 6. A large model's
        # third cumulants come from regressing that second part on the square of the first.
        count = int(np.clip(2**24 // max(problem.size, len(skew)), 12, 48))
        draws = joint.draw(np.random.default_rng(0), count, problem.constraints)
        squares = np.square(problem.design @ draws)
        squares -= squares.mean(axis=1, keepdims=True)
        bends = joint.solve(problem.design.transpose_times(skew[:, None] * squares))

        def estimated(design: Design) -> Floats:
            squares = np.square(design @ draws)
            squares -= squares.mean(axis=1, keepdims=True)
            slope = np.einsum("ij,ij->i", design @ bends, squares) / (np.einsum("ij,ij->i", squares, squares) + 1e-300)
            return slope * joint.variances(design) ** 2

        return count, estimated


def skewness(third: Floats, variance: Floats) -> Floats:
    """A third cumulant in standard units."""
    return third / np.maximum(variance, 1e-100) ** 1.5
