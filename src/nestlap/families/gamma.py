"""The gamma family."""

from dataclasses import dataclass, field

import numpy as np
from scipy import special

from nestlap.arrays import Floats
from nestlap.families.links import Link, Log
from nestlap.families.observations import Observations
from nestlap.families.protocol import Family
from nestlap.families.special import capped_exp, log_gamma_excess
from nestlap.parameters import Parameter, concentration


@dataclass(frozen=True)
class Gamma(Family):
    """Positive amounts with mean μ = exp η and variance μ²/shape."""

    link: Link = field(default_factory=Log)

    name = "gamma"
    support = (0.0, np.inf)

    def parameters(self, data: Observations, scale: float, typical: float) -> tuple[Parameter, ...]:
        # The variance of log y is about 1/shape, and the latent terms may take half of it.
        return (concentration("gamma.shape", 2 / float(np.clip(typical, 0.01, 3.0)) ** 2),)

    def derivatives(self, data: Observations, eta: Floats, values: Floats, order: int) -> list[Floats]:
        # shape · (log(y/μ) − y/μ + 1), which is zero at μ = y.
        shape = values[0]
        kernel = data.log_y - eta
        ratio = capped_exp(kernel)
        higher = [ratio * (sign * shape) for sign in (-1, 1)[: max(order - 1, 0)]]
        ratio -= 1
        kernel -= ratio
        kernel *= shape
        return [kernel, np.multiply(ratio, shape, out=ratio), *higher] if order else [kernel]

    def constant(self, data: Observations, values: Floats) -> Floats:
        return -log_gamma_excess(values[0]) - data.log_y

    def parameter_derivatives(self, data: Observations, eta: Floats, values: Floats, order: int) -> list[list[Floats]]:
        parts = self.derivatives(data, eta, np.ones(1), 2 if order > 1 else 0)
        parts[0] -= log_gamma_excess(values[0], 1)
        return [parts]

    def variance(self, data: Observations, eta: Floats, values: Floats) -> Floats:
        return capped_exp(eta) ** 2 / values[0]

    def cdf(self, data: Observations, y: Floats, eta: Floats, values: Floats) -> Floats:
        return special.gammainc(values[0], values[0] * y * capped_exp(-eta))

    def simulate(self, data: Observations, rng: np.random.Generator, eta: Floats, values: Floats) -> Floats:
        draws = capped_exp(eta) * rng.gamma(values[0], 1 / values[0], eta.shape)
        return np.maximum(draws, np.finfo(float).tiny)  # a small shape can round a draw to zero
