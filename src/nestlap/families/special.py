"""Special functions, in forms that neither overflow nor cancel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

from nestlap.arrays import Floats
from nestlap.compiled import kernel

LOG_2PI = float(np.log(2 * np.pi))
LARGEST_EXPONENT = 300.0  # the square of its exponential is still a float

_STIRLING = np.array([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188])  # of 1/x, 1/x³, ...
_STEPS = 15  # from here on, those five terms reach rounding error
_STIRLING_DERIVATIVES = [(-1) ** k * special.poch([1, 3, 5, 7, 9], k) * _STIRLING for k in range(4)]


def capped_exp(x: Floats) -> Floats:
    """exp(x), held level far beyond any fit, so that a search's wildest step stays finite."""
    result = np.minimum(x, LARGEST_EXPONENT, out=np.empty_like(x, dtype=float))
    return np.exp(result, out=result)


def softplus(x: Floats) -> tuple[Floats, Floats]:
    """log(1 + eˣ), and eˣ."""
    odds = capped_exp(x)
    result = np.log1p(odds)
    return np.maximum(result, x, out=result), odds


def shares(odds: Floats) -> tuple[Floats, Floats]:
    """p and 1 − p, each to full relative accuracy. `odds` is overwritten."""
    total = odds + 1
    odds /= total
    return odds, np.reciprocal(total, out=total)


def chain(outer: Sequence[Any], inner: Sequence[Any]) -> list[Floats]:
    """The value and up to three derivatives of f(g(η)), from those of f at g(η) and those of g at η.

    Each product starts from f's derivative, which vanishes wherever powers of g′ would overflow.
    """
    result = [outer[0]]
    if len(outer) > 1:
        result.append(outer[1] * inner[1])
    if len(outer) > 2:
        result.append(outer[2] * inner[1] * inner[1] + outer[1] * inner[2])
    if len(outer) > 3:
        result.append((outer[3] * inner[1] * inner[1] + 3 * outer[2] * inner[2]) * inner[1] + outer[1] * inner[3])
    return result


def log_gamma_excess(x: Floats | float, derivative: int = 0) -> Floats:
    """G(x) = log Γ(x) − x log x + x, or one of its first three derivatives.

    G is about −½ log x. Densities are written in it because the large terms of their log Γ cancel on paper.
    """
    shape, flat = np.shape(x), np.require(np.ravel(x), float, ["C", "W"])
    result, logs = np.empty(len(flat)), np.empty((max(2 - derivative, 0), len(flat)))
    _excess(flat, derivative, _STIRLING_DERIVATIVES[derivative], result, logs)
    np.log(logs, out=logs)  # NumPy takes several logarithms at once, and a compiled loop does not
    if derivative == 0:
        logs[0] *= flat
    for part in logs:
        result += part
    return result.reshape(shape)


@kernel
def _excess(x: Floats, derivative: int, stirling: Floats, out: Floats, logs: Floats) -> None:
    """The rational part of G's derivative, and what it needs the logarithms of: end / x, and for G itself the rest.

    A small x steps up to Stirling's series by Γ(x + 1) = x Γ(x). SciPy's polygamma takes many times as long.
    """
    a, b, c, d, e = stirling[0], stirling[1], stirling[2], stirling[3], stirling[4]
    for i in range(len(x)):
        small = x[i] < _STEPS
        end, low = x[i] + _STEPS if small else x[i], min(x[i], _STEPS)
        # The product of the steps above x, and its first three derivatives over their factorials.
        product, first, second, third = 1.0, 0.0, 0.0, 0.0
        for k in range(1, _STEPS):
            step = low + k
            product, first, second, third = (
                product * step,
                first * step + product,
                second * step + first,
                third * step + second,
            )
        inverse, scale = 1 / end, 1 / product if small else 0.0
        first, second, third, square = first * scale, second * scale, third * scale, inverse * inverse
        series = inverse * (a + square * (b + square * (c + square * (d + square * e))))
        own = 1 / low if small else 0.0
        if derivative == 0:
            out[i] = series + 0.5 * LOG_2PI - (_STEPS if small else 0)
            logs[0, i] = end * own if small else 1.0
            logs[1, i] = math.sqrt(inverse) * (end**_STEPS * scale * own if small else 1.0)
        elif derivative == 1:
            out[i], logs[0, i] = (series - 0.5) * inverse - own - first, end * own if small else 1.0
        elif derivative == 2:
            steps = own * own + first * first - 2 * second
            out[i] = (series + 0.5) * square + (inverse - own + steps if small else 0.0)
        else:
            steps = own * own * own + first * (first * first - 3 * second) + 3 * third
            out[i] = (series - 1.0) * square * inverse + (own * own - square - 2 * steps if small else 0.0)


def log_factorial_excess(count: Floats) -> Floats:
    """log count! − count log count + count."""
    positive = np.maximum(count, 1)
    return np.where(count == 0, 0.0, log_gamma_excess(positive) + np.log(positive))


def log_rising(x: Floats | float, count: Floats, order: int, unit: float = 1.0) -> list[Floats]:
    """log x(x + 1)…(x + count − 1) / unit^count, and its first `order` derivatives by x."""
    end = x + count
    growth = np.log1p(count / x)
    leading = [x * growth + count * (np.log(end / unit) - 1), growth]
    if order > 1:
        step = count / end / x
        leading += [-step, step * (1 / x + 1 / end)]
    return [leading[k] + (log_gamma_excess(end, k) - log_gamma_excess(x, k)) for k in range(order + 1)]


def tabulated(function: Callable[[Floats], Floats], counts: Floats) -> Floats:
    """A function of whole numbers, evaluated once for each value where they span less than their number."""
    low, high = counts.min(initial=np.inf), counts.max(initial=-np.inf)
    if not 0 <= high - low < counts.size:
        return function(counts)
    return function(np.arange(low, high + 1))[(counts - low).astype(np.intp)]


def beta_cdf(a: Floats | float, b: Floats | float, x: Floats, rest: Floats) -> Floats:
    """The regularised incomplete beta function, given also `rest` = 1 − x, which x near 1 has rounded away."""
    flip = rest < 1e-3
    tail = special.betainc(np.where(flip, b, a), np.where(flip, a, b), np.where(flip, rest, x))
    return np.where(flip, 1 - tail, tail)


def poisson_draws(rng: np.random.Generator, mean: Floats) -> Floats:
    """Poisson counts as floats. Past numpy's limit the noise is a billionth of the mean, and is left out."""
    drawable = mean < 1e18
    return np.where(drawable, rng.poisson(np.where(drawable, mean, 0.0)), mean)
