"""The binomial family."""

from dataclasses import dataclass, field

import numpy as np

from nestlap.arrays import Floats
from nestlap.families.links import Logit, ProbabilityLink
from nestlap.families.observations import Observations
from nestlap.families.proportions import Successes
from nestlap.families.special import beta_cdf, shares, softplus


@dataclass(frozen=True)
class Binomial(Successes):
    """Successes in independent trials, each with probability p."""

    link: ProbabilityLink = field(default_factory=Logit)

    name = "binomial"

    def derivatives(self, data: Observations, eta: Floats, values: Floats, order: int) -> list[Floats]:
        if isinstance(self.link, Logit):
            parts = _logistic(data, eta, order)
        else:
            parts = [data.y * s + data.failures * f for s, f in zip(*self.link.logs(eta, order), strict=True)]
        if not data.binary:
            parts[0] -= data.saturated
        return parts

    def constant(self, data: Observations, values: Floats) -> Floats:
        return np.zeros(data.y.shape) if data.binary else data.log_choose_excess

    def variance(self, data: Observations, eta: Floats, values: Floats) -> Floats:
        p, q = self.link.probabilities(eta)
        return data.trials * p * q

    def cdf(self, data: Observations, y: Floats, eta: Floats, values: Floats) -> Floats:
        p, q = self.link.probabilities(eta)
        return q if data.binary else beta_cdf(data.trials - y, y + 1, q, p)

    def simulate(self, data: Observations, rng: np.random.Generator, eta: Floats, values: Floats) -> Floats:
        return rng.binomial(data.trials.astype(np.int64), self.link.inverse(eta)).astype(float)


def _logistic(data: Observations, eta: Floats, order: int) -> list[Floats]:
    """count · t − trials · log(1 + eᵗ), in the log odds t of the rarer outcome so that neither tail cancels."""
    count, sign = data.rarer
    log_odds = eta * sign
    kernel, odds = softplus(log_odds)
    np.negative(kernel, out=kernel)
    if not data.binary:
        kernel *= data.trials
        kernel += np.multiply(log_odds, count, out=log_odds)
    if order == 0:
        return [kernel]
    p, q = shares(odds)
    expected = p if data.binary else data.trials * p
    slope = np.subtract(count, expected, out=log_odds)
    slope *= sign
    parts = [kernel, slope]
    if order > 1:
        parts.append(-expected * q)
    if order > 2:
        parts.append(parts[2] * (q - p) * sign)
    return parts
