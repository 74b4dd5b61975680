"""Student's t family."""

from dataclasses import dataclass, field

import numpy as np
from scipy import special

from nestlap.arrays import Floats
from nestlap.coordinates import Exponential, FoldedScale, Power
from nestlap.families.links import Identity, Link
from nestlap.families.observations import Observations
from nestlap.families.protocol import Family
from nestlap.families.special import LOG_2PI, log_gamma_excess
from nestlap.parameters import Parameter, standard_deviation


@dataclass(frozen=True)
class StudentT(Family):
    """y = η + scale · t, with df degrees of freedom. A priori 1/df is exponential with mean 0.2.

    The formulas use the residual r = y − η and v = df · scale².
    """

    link: Link = field(default_factory=Identity)

    name = "student_t"

    def parameters(self, data: Observations, scale: float, typical: float) -> tuple[Parameter, ...]:
        df = Parameter("student_t.df", Power(Exponential(0.2), -1.0), Power(FoldedScale(1.0), -2.0), 7.0)
        return standard_deviation("student_t.scale", scale, typical), df

    def derivatives(self, data: Observations, eta: Floats, values: Floats, order: int) -> list[Floats]:
        scale, df = values
        v = df * scale**2
        residual = data.y - eta
        ratio = residual * residual
        ratio /= v
        kernel = np.log1p(ratio)
        kernel *= -0.5 * (df + 1)
        if order == 0:
            return [kernel]
        ratio += 1
        share = np.reciprocal(ratio, out=ratio)  # v / (v + r²)
        residual *= share
        residual *= (df + 1) / v
        parts = [kernel, residual]
        if order > 1:
            parts.append((df + 1) / v * share * (1 - 2 * share))
        if order > 2:
            parts.append(2 / v * parts[1] * share * (1 - 4 * share))
        return parts

    def constant(self, data: Observations, values: Floats) -> Floats:
        scale, df = values
        excess = log_gamma_excess((df + 1) / 2) - log_gamma_excess(df / 2)
        return np.full(data.y.shape, excess + ((df + 1) * np.log1p(1 / df) - 1 - LOG_2PI) / 2 - np.log(scale))

    def parameter_derivatives(self, data: Observations, eta: Floats, values: Floats, order: int) -> list[list[Floats]]:
        scale, df = values
        v = df * scale**2
        parts = self.derivatives(data, eta, values, 2 if order > 1 else 0)
        ratio = (data.y - eta) ** 2 / v
        share = 1 / (1 + ratio)
        by_log_v = [0.5 * (df + 1) * ratio * share]
        if order > 1:
            by_log_v += [-parts[1] * share, (df + 1) / v * share * share * (4 * share - 3)]
        by_scale = [2 / scale * slope for slope in by_log_v]
        by_df = [part / (df + 1) + slope / df for part, slope in zip(parts, by_log_v, strict=True)]
        by_scale[0] -= 1 / scale
        by_df[0] += (log_gamma_excess((df + 1) / 2, 1) - log_gamma_excess(df / 2, 1) + np.log1p(1 / df) - 1 / df) / 2
        return [by_scale, by_df]

    def width(self, values: Floats) -> float:
        scale, df = values
        return float(scale * min(1.0, np.sqrt(df) / 2))

    def variance(self, data: Observations, eta: Floats, values: Floats) -> Floats:
        scale, df = values
        return np.full(eta.shape, scale**2 * df / (df - 2) if df > 2 else np.inf)

    def cdf(self, data: Observations, y: Floats, eta: Floats, values: Floats) -> Floats:
        return special.stdtr(values[1], (y - eta) / values[0])

    def simulate(self, data: Observations, rng: np.random.Generator, eta: Floats, values: Floats) -> Floats:
        return eta + values[0] * rng.standard_t(values[1], eta.shape)
