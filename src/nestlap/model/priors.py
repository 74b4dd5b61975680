"""`priors=`: numbers that fix a parameter, and distributions that replace its default."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from nestlap import limits
from nestlap.coordinates import Distribution, FoldedScale, Power
from nestlap.errors import ModelError, show, unknown
from nestlap.parameters import Parameter

_INSIDE = 1e-8  # the share of its range by which a parameter that is fixed at a bound is held inside it
_NO_SD = 1e-6  # what stands for an sd of zero, in units of the data's unexplained spread


def checked_priors(priors: Any, maximum_likelihood: bool) -> dict[str, Any]:
    """`priors=` as a dict of floats and frozen distributions."""
    if not (priors is None or isinstance(priors, Mapping)):
        raise ModelError(f"priors= takes a dict such as {{'g.sd': scipy.stats.halfnorm()}}, not {priors!r:.60}.")
    checked = {}
    for name, prior in (priors or {}).items():
        if isinstance(prior, Real) and not isinstance(prior, bool) and math.isfinite(prior):
            prior = float(prior)
        elif not all(hasattr(prior, member) for member in ("dist", "pdf", "ppf")) or np.ndim(prior.support()[0]):
            raise ModelError(
                f"The prior of {name!r} must be a finite number, which fixes it, or one frozen continuous "
                f"scipy.stats distribution such as scipy.stats.norm(0, 1), not {prior!r:.60}."
            )
        elif maximum_likelihood:
            raise ModelError(f"mode='ml' takes no prior distribution for {name!r}. Fix it by a number, or drop it.")
        checked[name] = prior
    return checked


def normal_or_number(name: str, prior: Any) -> tuple[float, float]:
    """The mean and sd of a coefficient's prior. A number has an sd of zero."""
    if isinstance(prior, float):
        return prior, 0.0
    if prior.dist.name != "norm" or not (np.isfinite(prior.mean()) and 0 < prior.std() < np.inf):
        raise ModelError(
            f"The prior of the coefficient {name!r} must be scipy.stats.norm with a positive scale, or a number, "
            f"not {prior.dist.name}{prior.args or prior.kwds}."
        )
    return float(prior.mean()), float(prior.std())


def with_priors(
    parameters: Sequence[Parameter], priors: Mapping[str, Any], coefficients: Sequence[str]
) -> tuple[Parameter, ...]:
    """The hyperparameters with the user's priors. Every name in `priors` is one of them, an alias or a coefficient."""
    limits.require_at_most(len(parameters), limits.HYPERPARAMETERS, "hyperparameters", "Use fewer terms or slopes.")
    names = [name for parameter in parameters for name in (parameter.name, *parameter.aliases)]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise ModelError(f"Two hyperparameters would be named {show(twice)}. Rename a column, or give a term name=.")
    for name in priors:
        if name not in names and name not in coefficients:
            raise unknown("name in priors=", name, [*names, *coefficients])
    return tuple(_with_prior(parameter, priors) for parameter in parameters)


def _with_prior(parameter: Parameter, priors: Mapping[str, Any]) -> Parameter:
    names = [name for name in (parameter.name, *parameter.aliases) if name in priors]
    if not names:
        return parameter
    if len(names) > 1:
        raise ModelError(f"{show(names)} are one parameter. Give a prior for only one of them.")
    name, prior = names[0], priors[names[0]]
    factor, exponent = parameter.aliases.get(name, (1.0, 1.0))
    with np.errstate(divide="ignore"):
        low, high = sorted(factor * np.power(parameter.bounds, exponent, dtype=float))
    if isinstance(prior, float):
        if low <= prior <= high and (prior or exponent > 0):
            value = _inside(parameter, (prior / factor) ** (1 / exponent))
            if parameter.bounds[0] < value < parameter.bounds[1]:
                return replace(parameter, fixed=value, start=value)
        raise ModelError(f"{name!r} cannot be fixed at {prior:g}: it lies between {low:g} and {high:g}.")
    if not prior.cdf(high) - prior.cdf(low) > 1e-9:
        raise ModelError(
            f"The prior of {name!r} has no mass between {low:g} and {high:g}, where that parameter lies. "
            "Check its loc and scale."
        )
    cut = Distribution(prior, float(low), float(high))
    return replace(
        parameter, prior=cut if name == parameter.name else Power(cut, 1 / exponent, factor ** (-1 / exponent))
    )


def _inside(parameter: Parameter, value: float) -> float:
    """A value moved a negligible way off a bound that is a model in its own right, but has no finite precision."""
    low, high = parameter.bounds
    if isinstance(parameter.search, FoldedScale):
        return value or _NO_SD * parameter.search.unit
    margin = _INSIDE * (high - low) if math.isfinite(high - low) else 0.0
    return min(max(value, low + margin), high - margin)
