"""Hyperparameters that the data say little about, cannot tell apart, or push against a bound."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import special

from nestlap.arrays import Floats
from nestlap.coordinates import FoldedInterval, FoldedScale, Power
from nestlap.parameters import Parameter
from nestlap.results.criticism.findings import Finding
from nestlap.results.estimates import at_zero
from nestlap.results.latent_solution import LatentSolution

_SCORES = np.linspace(-6.0, 6.0, 241)
_AS_WIDE, _UNMOVED = 0.9, 0.3  # a posterior's sd and mean, in prior sds, at which it is the prior
_TRADED, _UNDIVIDED = -0.4, 0.6  # the correlation of two sds, and the width of the 95% interval of one's share
_AS_ONE, _LOOSE = 0.8, 4.0  # a correlation, and the ratio of the 97.5% to the 2.5% point of one of the pair
_NEAR, _PILED = 0.2, 0.2  # the prior mass that holds 95% of a pile, and the ratio of its 5% point to its median


class _Sampled(NamedTuple):
    """A free hyperparameter, the place of its term, and its sample as values and as normal scores of its prior."""

    parameter: Parameter
    part: int
    values: Floats
    scores: Floats


def hyperparameter_findings(solution: LatentSolution) -> Iterator[Finding]:
    """At most one finding for each hyperparameter. A confounded pair explains its members' other symptoms."""
    weights, sampled = solution.posterior.sample_weights, _sampled(solution)
    at_bounds = list(_estimates_at_bounds(solution) if solution.maximum_likelihood else ())
    vanished = {each.part for each in sampled if each.parameter.name in at_zero(solution)}
    sampled = [each for each in sampled if each.part not in vanished and each.parameter.name not in dict(at_bounds)]
    yield from (finding for _, finding in at_bounds)
    explained: set[str] = set()
    for pair in combinations(sampled, 2):
        if finding := _confounded(*pair, weights):
            explained.update(each.parameter.name for each in pair)
            yield finding
    given = solution.model.recipe.priors
    for each in sampled:
        # A prior of the user's own is meant to matter.
        if each.parameter.name in explained or any(
            name in given for name in (each.parameter.name, *each.parameter.aliases)
        ):
            continue
        piled = None if solution.maximum_likelihood else _piled(each, weights)
        if finding := piled or _unidentified(each, weights, solution.maximum_likelihood):
            yield finding


def _sampled(solution: LatentSolution) -> list[_Sampled]:
    model = solution.model
    counts = [*(len(term.parameters) for term in model.terms), len(model.likelihood.parameters)]
    parts, sampled = np.repeat(np.arange(len(counts)), counts), []
    for parameter, part, values in zip(model.parameters, parts, solution.posterior.sample_values.T, strict=True):
        if parameter.fixed is None:
            grid = parameter.prior.value(_SCORES)
            order = np.argsort(grid)
            sampled.append(_Sampled(parameter, int(part), values, np.interp(values, grid[order], _SCORES[order])))
    return sampled


def _quantiles(values: Floats, weights: Floats, probabilities: list[float]) -> Floats:
    return np.quantile(values, probabilities, weights=weights, method="inverted_cdf")


def _correlation(first: Floats, second: Floats, weights: Floats) -> float:
    covariance = np.cov(first, second, aweights=weights)
    return covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1] + 1e-300)


def _as_sd(each: _Sampled) -> Floats | None:
    """The sample of an sd, or of the sd that a size or a shape stands for, in units of the predictor's spread."""
    search, values = each.parameter.search, each.values
    if isinstance(search, Power):
        values = (values / search.factor) ** (1 / search.exponent)
        search = search.inner
    return values / search.unit if isinstance(search, FoldedScale) else None


def _confounded(first: _Sampled, second: _Sampled, weights: Floats) -> Finding | None:
    """Two sds that trade off, so that either may hold most of their variance, or any two that move almost as one.

    Within one term, such as a field's sd and its range, correlation is usual and does no harm.
    """
    if first.part == second.part:
        return None
    one, other = _as_sd(first), _as_sd(second)
    if one is not None and other is not None:
        correlation = _correlation(one, other, weights)
        low, high = _quantiles(one**2 / (one**2 + other**2), weights, [0.025, 0.975])
        confounded = correlation < _TRADED and high - low > _UNDIVIDED
    else:
        correlation = _correlation(first.scores, second.scores, weights)
        limits = [_quantiles(each.values, weights, [0.025, 0.975]) for each in (first, second)]
        confounded = abs(correlation) > _AS_ONE and any(0 < _LOOSE * low < high for low, high in limits)
    if not confounded:
        return None
    return Finding(
        "identifiability",
        f"The data cannot tell {first.parameter.name} from {second.parameter.name}: "
        f"their correlation is {correlation:.2f}.",
        correlation,
        "Interpret the two only together. Drop one of the terms, or settle one of the two with priors=.",
    )


def _unidentified(each: _Sampled, weights: Floats, maximum_likelihood: bool) -> Finding | None:
    mean = weights @ each.scores
    sd, name = float(np.sqrt(weights @ (each.scores - mean) ** 2)), each.parameter.name
    if sd < _AS_WIDE or (abs(mean) > _UNMOVED and not maximum_likelihood):
        return None
    state = (
        "its interval is as wide as a default prior" if maximum_likelihood else "its posterior is close to its prior"
    )
    return Finding(
        "identifiability",
        f"The data do not identify {name}: {state}.",
        sd,
        f"Do not interpret {name}. Use a simpler term, or state what is known of it in priors=.",
    )


def _bounds(parameter: Parameter) -> list[float]:
    """The ends of its range that are models too. The search folds there."""
    search = parameter.search
    if isinstance(search, FoldedInterval):
        return [search.low, search.high]
    if isinstance(search, Power) and isinstance(search.inner, FoldedScale):
        return [parameter.bounds[search.exponent < 0]]
    return [0.0] if isinstance(search, FoldedScale) else []


def _piled(each: _Sampled, weights: Floats) -> Finding | None:
    """A posterior that is close to a bound, and densest there."""
    prior = each.parameter.prior
    for bound in _bounds(each.parameter):
        upwards = (bound > prior.value(0.0)) == (prior.value(1.0) > prior.value(0.0))
        beyond = special.ndtr(-each.scores if upwards else each.scores)
        nearest, median, furthest = _quantiles(beyond, weights, [0.05, 0.5, 0.95])
        if furthest < _NEAR and nearest < _PILED * median:
            return _at_bound(each.parameter, bound, "piles up at", float(_quantiles(each.values, weights, [0.5])[0]))
    return None


def _estimates_at_bounds(solution: LatentSolution) -> Iterator[tuple[str, Finding]]:
    for parameter, value in zip(solution.model.parameters, solution.posterior.values[0], strict=True):
        search = parameter.search
        for bound in _bounds(parameter) if parameter.fixed is None else ():
            if isinstance(search, FoldedInterval):
                reached = abs(value - bound) < 1e-5 * (search.high - search.low)
            else:
                reached = parameter.vanishes(value) or abs(search.locate(value)) < 0.1
            if reached:
                yield parameter.name, _at_bound(parameter, bound, "is estimated at", value)


def _at_bound(parameter: Parameter, bound: float, verb: str, value: float) -> Finding:
    if isinstance(parameter.search, FoldedInterval):
        advice = "Try the simpler term at that limit, such as rw1 for ar1, icar for bym2 or car, or || for a bar."
    elif bound == 0:
        advice = "The data show none of this variation. Try the model without it."
    else:
        advice = "Try the simpler family at that limit, such as poisson for negbin, or gaussian for student_t."
    limit = "infinity" if np.isinf(bound) else f"{bound:g}"
    return Finding("boundary", f"{parameter.name} {verb} its bound of {limit}.", value, advice)
