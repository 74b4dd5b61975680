"""The approximations to p(x | y, θ), from cheap to accurate, and the measurement that chooses among them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nestlap.arrays import Floats, Ints
from nestlap.inference.approximation import Approximation
from nestlap.inference.correction import Corrector, corrected
from nestlap.inference.covariance import Covariance
from nestlap.inference.laplace import laplace
from nestlap.inference.posterior import Component
from nestlap.inference.problem import Prior
from nestlap.inference.propagation import Propagated, propagate
from nestlap.inference.search import Point
from nestlap.inference.separation import SeparationCorrector
from nestlap.inference.subjects import SubjectCorrector


class Method(NamedTuple):
    """One way to approximate, started from a component and a covariance at nearby hyperparameters."""

    backend: str
    description: str
    approximate: Callable[[Prior, Component, Covariance], Approximation]
    noise: float  # in its log evidence and its gradient, on the posterior's own scale
    extra_work: float = 0.0


LAPLACE = Method(
    "nested_laplace", "nested Laplace", lambda prior, near, stale: laplace(prior, near.centre, stale), 0.002
)


PROPAGATION = Method(
    "ep", "expectation propagation", lambda prior, near, _: propagate(prior, near.resume).approximation, 0.01
)


def with_corrections(propagated: Propagated, groupings: Sequence[Ints | None]) -> list[tuple[Method, Approximation]]:
    """Expectation propagation and, where any apply, the same with its corrections, each with its answer."""
    subjects = SubjectCorrector(propagated.approximation.prior.problem, groupings, propagated.gaussian.eta)
    separation = SeparationCorrector(propagated)
    wording: dict[Corrector, str] = {}
    if subjects.count:
        wording[subjects] = "subject by subject"
    if separation.count:
        wording[separation] = "along coefficients that the data barely bound"
    if not wording:
        return [(PROPAGATION, propagated.approximation)]
    full = Method(
        "ep",
        f"expectation propagation (corrected {' and '.join(wording.values())})",
        lambda prior, near, _: corrected(propagate(prior, near.resume), list(wording)),
        0.04,
        subjects.work,
    )
    return [(PROPAGATION, propagated.approximation), (full, corrected(propagated, list(wording)))]


class Discrepancy(NamedTuple):
    """How far one approximation is from a better one."""

    hyperparameters: float  # the move of their mode, in posterior sds
    means: float  # the move of coefficients and predictors, in posterior sds
    sds: float  # the relative change in their sds
    log_evidence: float
    pull: Floats  # the change in the gradient
    distance: float  # from the better one's mode, in posterior sds

    def constant(self, covariance: Floats) -> bool:
        """Whether this one measurement can be carried to all of a posterior."""
        return self.steady(covariance) and min(self.hyperparameters, self.distance) < 3

    def steady(self, covariance: Floats) -> bool:
        """Whether it changes little over the width of a posterior."""
        # An error changes by about itself over one prior sd, and so by its share `width` over one posterior sd.
        width = np.sqrt(covariance.diagonal()).max(initial=0.04)
        drift = np.linalg.norm(self.pull * covariance.diagonal())
        return bool(drift < 0.06 and self.means * width < 0.04 and self.sds * max(width, 0.1) < 0.015)

    def __str__(self) -> str:
        return (
            f"{self.means:.2f} sd in means, {self.sds:.0%} in sds, {self.hyperparameters:.2f} sd in "
            f"hyperparameters and {self.log_evidence:.2f} in log evidence"
        )


def discrepancy(rough: Point, fine: Point, covariance: Floats) -> Discrepancy:
    """Compare two approximations at one z, whose posterior has a given covariance.

    It looks at every coefficient, and at all but the worst hundredth of the predictors.
    """
    problem = fine.state.prior.problem
    least = 1e-12 * problem.likelihood.width(fine.state.prior.family_values) ** 2

    def variances(found: Approximation) -> Floats:
        fixed = found.covariance.columns(problem.fixed)[problem.fixed].diagonal()
        return np.concatenate([fixed, found.covariance.variances(problem.design, fitted=True)]) + least

    def worst(misses: Floats) -> float:
        fixed, rows = np.split(np.abs(misses), [len(problem.fixed)])
        return float(fixed.max(initial=np.partition(rows, -1 - len(rows) // 100)[-1 - len(rows) // 100]))

    sd, moved, pull = np.sqrt(variances(fine.state)), fine.state.mean - rough.state.mean, fine.gradient - rough.gradient
    means = worst(np.concatenate([moved[problem.fixed], problem.design @ moved]) / sd)
    sds, shift = worst(np.sqrt(variances(rough.state)) / sd - 1), float(np.sqrt(pull @ covariance @ pull))
    distance = float(np.sqrt(fine.gradient @ covariance @ fine.gradient))
    return Discrepancy(shift, means, sds, abs(fine.height - rough.height), pull, distance)
