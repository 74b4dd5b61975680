"""The negative binomial family."""

from dataclasses import dataclass, field

import numpy as np

from nestlap.arrays import Floats
from nestlap.families.links import Link, Log
from nestlap.families.observations import Observations
from nestlap.families.protocol import Family
from nestlap.families.special import beta_cdf, capped_exp, log_gamma_excess, poisson_draws, shares, softplus, tabulated
from nestlap.parameters import Parameter, concentration


@dataclass(frozen=True)
class NegativeBinomial(Family):
    """Counts with mean μ = exp η and variance μ + μ²/size.

    The formulas use p = μ / (μ + size) and q = 1 − p.
    """

    link: Link = field(default_factory=Log)

    name = "negbin"
    support = (0.0, np.inf)
    discrete = True

    def parameters(self, data: Observations, scale: float, typical: float) -> tuple[Parameter, ...]:
        return (concentration("negbin.size", 3.0),)

    def derivatives(self, data: Observations, eta: Floats, values: Floats, order: int) -> list[Floats]:
        # y log p + size log q, less its value at μ = y. Written in the odds of the smaller of p and q,
        # no term is much larger than the smaller of y and size, so huge counts do not drown it in rounding.
        y, size = data.y, values[0]
        total, log_odds = y + size, eta - np.log(size)
        odds = capped_exp(log_odds)
        kernel, work = np.minimum(odds, 1.0), np.maximum(odds, 1.0)
        kernel /= work
        np.log1p(kernel, out=kernel)
        kernel *= total
        np.multiply(log_odds, size, out=work)
        log_odds *= -y
        kernel += np.maximum(work, log_odds, out=work)
        np.subtract(tabulated(lambda count: _least_loss(count, size), y), kernel, out=kernel)
        if order == 0:
            return [kernel]
        p, q = shares(odds)
        slope = np.multiply(q, y, out=work)
        slope -= size * p
        parts = [kernel, slope]
        if order > 1:
            parts.append(-total * p * q)
        if order > 2:
            parts.append(parts[2] * (q - p))
        return parts

    def constant(self, data: Observations, values: Floats) -> Floats:
        return _excess_gain(data.y, values[0], 0) - data.log_factorial_excess

    def parameter_derivatives(self, data: Observations, eta: Floats, values: Floats, order: int) -> list[list[Floats]]:
        y, size = data.y, values[0]
        log_total, odds = softplus(eta - np.log(size))
        p, q = shares(odds)
        slope = q * (y / size) - p  # ℓ′ / size
        parts = [_excess_gain(y, size, 1) + (np.log1p(y / size) - log_total - slope)]
        if order > 1:
            parts += [p * slope, p * q * (y / size * (q - p) - 2 * p)]
        return [parts]

    def variance(self, data: Observations, eta: Floats, values: Floats) -> Floats:
        mean = capped_exp(eta)
        return mean * (1 + mean / values[0])

    def cdf(self, data: Observations, y: Floats, eta: Floats, values: Floats) -> Floats:
        p, q = shares(capped_exp(eta - np.log(values[0])))
        return beta_cdf(values[0], y + 1, q, p)

    def simulate(self, data: Observations, rng: np.random.Generator, eta: Floats, values: Floats) -> Floats:
        return poisson_draws(rng, capped_exp(eta) * rng.gamma(values[0], 1 / values[0], eta.shape))


def _least_loss(y: Floats, size: float) -> Floats:
    """−y log p − size log q at μ = y."""
    return y * np.log1p(size / np.maximum(y, 1)) + size * np.log1p(y / size)


def _excess_gain(y: Floats, size: float, derivative: int) -> Floats:
    """G(y + size) − G(size), or its derivative."""
    return tabulated(lambda count: log_gamma_excess(count + size, derivative), y) - log_gamma_excess(size, derivative)
