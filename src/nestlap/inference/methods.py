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
from nestlap.inference.propagation import propagate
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


def refinements(found: Approximation, groupings: Sequence[Ints | None]) -> list[tuple[Method, Approximation]]:
    """The methods beyond Laplace's that apply to a model, each with its answer at the same hyperparameters."""
    problem, propagated = found.prior.problem, propagate(found.prior, found.sites)
    plain = Method(
        "ep",
        "expectation propagation",
        lambda prior, near, _: propagate(prior, near.resume).approximation,
        0.01,
        4 * problem.work,
    )
    subjects = SubjectCorrector(problem, groupings, propagated.gaussian.eta)
    separation = SeparationCorrector(propagated)
    wording: dict[Corrector, str] = {}
    if subjects.count:
        wording[subjects] = "subject by subject"
    if separation.count:
        wording[separation] = "along coefficients that the data barely bound"
    if not wording:
        return [(plain, propagated.approximation)]
    full = Method(
        "ep",
        f"expectation propagation corrected {' and '.join(wording.values())}",
        lambda prior, near, _: corrected(propagate(prior, near.resume), list(wording)),
        0.04,
        plain.extra_work + subjects.work,
    )
    return [(plain, propagated.approximation), (full, corrected(propagated, list(wording)))]


class Discrepancy(NamedTuple):
    """How far one approximation is from a better one."""

    hyperparameters: float  # the move of their mode, in posterior sds
    means: float  # the move of coefficients and predictors, in posterior sds
    sds: float  # the relative change in their sds
    log_evidence: float

    def __str__(self) -> str:
        return (
            f"{self.means:.2f} sd in means, {self.sds:.0%} in sds, {self.hyperparameters:.2f} sd in "
            f"hyperparameters and {self.log_evidence:.2f} in log evidence"
        )


def discrepancy(rough: Approximation, fine: Approximation, hyperparameters: float) -> Discrepancy:
    """Compare the marginals of every coefficient, and of all but the worst hundredth of the predictors."""
    problem = fine.prior.problem

    def variances(found: Approximation) -> Floats:
        fixed = found.covariance.columns(problem.fixed)[problem.fixed].diagonal()
        return np.concatenate([fixed, found.covariance.variances(problem.design, fitted=True)]) + 1e-12

    def worst(misses: Floats) -> float:
        fixed, rows = np.split(np.abs(misses), [len(problem.fixed)])
        return float(fixed.max(initial=np.quantile(rows, 0.99)))

    sd, moved = np.sqrt(variances(fine)), fine.mean - rough.mean
    means = worst(np.concatenate([moved[problem.fixed], problem.design @ moved]) / sd)
    return Discrepancy(
        hyperparameters, means, worst(np.sqrt(variances(rough)) / sd - 1), abs(fine.log_evidence - rough.log_evidence)
    )
