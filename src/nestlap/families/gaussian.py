"""The Gaussian family."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import special

from nestlap.arrays import Floats
from nestlap.coordinates import FoldedScale
from nestlap.families.links import Identity, Link
from nestlap.families.observations import Observations
from nestlap.families.protocol import Family
from nestlap.families.special import LOG_2PI
from nestlap.parameters import Parameter, standard_deviation


@dataclass(frozen=True)
class Gaussian(Family):
    """y ~ N(η, sd²)."""

    link: Link = field(default_factory=Identity)

    name = "gaussian"
    quadratic = True

    def parameters(self, data: Observations, scale: float, typical: float) -> tuple[Parameter, ...]:
        # Rounding errors in the coefficients' precision grow as rows / sd², where a latent term can fit every row.
        least = float(np.clip(2e-6 * np.sqrt(len(data.y)), 1e-5, 5e-4))
        noise = standard_deviation(f"{self.name}.sd", scale, typical)
        return (replace(noise, search=FoldedScale(typical, least), floor=least * typical),)

    def derivatives(self, data: Observations, eta: Floats, values: Floats, order: int) -> list[Floats]:
        precision = values[0] ** -2
        kernel = self.working_response(data) - eta
        slope = kernel * precision
        kernel *= slope
        kernel *= -0.5
        higher = [np.full(kernel.shape, value) for value in (-precision, 0.0)[: max(order - 1, 0)]]
        return [kernel, slope, *higher][: order + 1]

    def constant(self, data: Observations, values: Floats) -> Floats:
        return np.full(data.y.shape, -0.5 * LOG_2PI - np.log(values[0]))

    def parameter_derivatives(self, data: Observations, eta: Floats, values: Floats, order: int) -> list[list[Floats]]:
        sd = values[0]
        z = (self.working_response(data) - eta) / sd
        return [[(z * z - 1) / sd, z * (-2 / sd**2), 2 / sd**3]]

    def width(self, values: Floats) -> float:
        return float(values[0])

    def variance(self, data: Observations, eta: Floats, values: Floats) -> Floats:
        return np.full(eta.shape, values[0] ** 2)

    def cdf(self, data: Observations, y: Floats, eta: Floats, values: Floats) -> Floats:
        return special.ndtr((y - eta) / values[0])

    def simulate(self, data: Observations, rng: np.random.Generator, eta: Floats, values: Floats) -> Floats:
        return eta + values[0] * rng.standard_normal(eta.shape)
