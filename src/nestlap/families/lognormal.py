"""The log-normal family."""

from dataclasses import dataclass, field

import numpy as np

from nestlap.arrays import Floats
from nestlap.families.gaussian import Gaussian
from nestlap.families.links import Link, Log
from nestlap.families.observations import Observations
from nestlap.families.protocol import location_scales
from nestlap.families.special import capped_exp


@dataclass(frozen=True)
class LogNormal(Gaussian):
    """log y ~ N(η, sd²), so that exp η is the median and not the mean."""

    link: Link = field(default_factory=Log)

    name = "lognormal"
    support = (0.0, np.inf)

    def working_response(self, observations: Observations) -> Floats:
        return observations.log_y

    def scales(self, observations: Observations, offset: Floats) -> tuple[float, float]:
        return location_scales(observations, observations.log_y - offset)

    def constant(self, data: Observations, values: Floats) -> Floats:
        return super().constant(data, values) - data.log_y

    def mean(self, data: Observations, eta: Floats, values: Floats) -> Floats:
        return capped_exp(eta + 0.5 * values[0] ** 2)

    def variance(self, data: Observations, eta: Floats, values: Floats) -> Floats:
        return capped_exp(eta + values[0] ** 2) ** 2 * -np.expm1(-(values[0] ** 2))

    def cdf(self, data: Observations, y: Floats, eta: Floats, values: Floats) -> Floats:
        return super().cdf(data, np.log(y, out=np.full(y.shape, -np.inf), where=y > 0), eta, values)

    def simulate(self, data: Observations, rng: np.random.Generator, eta: Floats, values: Floats) -> Floats:
        return capped_exp(super().simulate(data, rng, eta, values))
