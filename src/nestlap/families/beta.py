"""The beta family."""

from dataclasses import dataclass, field

import numpy as np
from scipy import special

from nestlap.arrays import Floats
from nestlap.families.checks import require_open_interval
from nestlap.families.links import Logit, ProbabilityLink
from nestlap.families.observations import Observations
from nestlap.families.proportions import BetaShaped
from nestlap.families.special import chain, log_gamma_excess


@dataclass(frozen=True)
class Beta(BetaShaped):
    """Proportions strictly between 0 and 1, with mean p and variance p(1 − p) / (1 + precision)."""

    link: ProbabilityLink = field(default_factory=Logit)

    name = "beta"
    support = (0.0, 1.0)

    def check(self, y: Floats, trials: Floats | None, name: str) -> None:
        require_open_interval(y, name)

    def outcomes(self, data: Observations) -> tuple[Floats, Floats]:
        return data.y, 1 - data.y

    def part(self, outcome: Floats, log_share: Floats, precision: float, order: int) -> list[Floats]:
        # log Γ(a) = log Γ(a + 1) − log a, which stays finite where the shape a rounds to zero.
        shape = precision * np.exp(log_share)
        x = shape + 1
        log_ratio = np.log(x / precision) - np.log(outcome)
        by_shape = [log_share - log_gamma_excess(x) - x * log_ratio + (shape - precision * outcome)]
        if order > 0:
            by_shape.append(-log_gamma_excess(x, 1) - log_ratio)
        by_shape += [(-1 / x) ** (k - 1) - log_gamma_excess(x, k) for k in range(2, order + 1)]
        parts = chain(by_shape, [shape] * 4)
        if order > 0:
            parts[1] += 1
        return parts

    def constant(self, data: Observations, values: Floats) -> Floats:
        return log_gamma_excess(values[0]) + 2 * (1 - data.log_y - np.log1p(-data.y))

    def precision_slope(self, data: Observations, precision: float) -> Floats:
        return precision * log_gamma_excess(precision, 1)

    def variance(self, data: Observations, eta: Floats, values: Floats) -> Floats:
        p, q = self.link.probabilities(eta)
        return p * q / (1 + values[0])

    def cdf(self, data: Observations, y: Floats, eta: Floats, values: Floats) -> Floats:
        return special.betainc(*self.shapes(eta, values), y)

    def simulate(self, data: Observations, rng: np.random.Generator, eta: Floats, values: Floats) -> Floats:
        # A small shape can round a draw onto a bound, where it could not be fitted again.
        return np.clip(rng.beta(*self.shapes(eta, values)), np.finfo(float).tiny, np.nextafter(1, 0))
