"""The Poisson family."""

from dataclasses import dataclass, field

import numpy as np
from scipy import special

from nestlap.arrays import Floats
from nestlap.families.links import Link, Log
from nestlap.families.observations import Observations
from nestlap.families.protocol import Family
from nestlap.families.special import capped_exp, poisson_draws


@dataclass(frozen=True)
class Poisson(Family):
    """Counts with mean and variance μ = exp η."""

    link: Link = field(default_factory=Log)

    name = "poisson"
    support = (0.0, np.inf)
    discrete = True

    def derivatives(self, data: Observations, eta: Floats, values: Floats, order: int) -> list[Floats]:
        # y log(μ/y) + y − μ, which is zero at μ = y however large the count.
        mean = capped_exp(eta)
        residual = np.subtract(data.y, mean, out=mean if order < 2 else None)
        kernel = eta - data.log_y
        kernel *= data.y
        kernel += residual
        return [kernel, residual, *(-mean for _ in range(order - 1))][: order + 1]

    def constant(self, data: Observations, values: Floats) -> Floats:
        return -data.log_factorial_excess

    def variance(self, data: Observations, eta: Floats, values: Floats) -> Floats:
        return capped_exp(eta)

    def cdf(self, data: Observations, y: Floats, eta: Floats, values: Floats) -> Floats:
        return special.gammaincc(y + 1, capped_exp(eta))

    def simulate(self, data: Observations, rng: np.random.Generator, eta: Floats, values: Floats) -> Floats:
        return poisson_draws(rng, capped_exp(eta))
