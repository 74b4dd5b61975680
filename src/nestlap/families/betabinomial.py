"""The beta-binomial family."""

from dataclasses import dataclass, field

import numpy as np
from scipy import special

from nestlap.arrays import Floats
from nestlap.families.links import Logit, ProbabilityLink
from nestlap.families.observations import Observations
from nestlap.families.proportions import BetaShaped, Successes
from nestlap.families.special import chain, log_rising

_LONGEST_SUM = 100
_NODES = np.linspace(-9.0, 9.0, 31)


@dataclass(frozen=True)
class BetaBinomial(Successes, BetaShaped):
    """Successes in trials that share one probability, drawn from a beta with mean p and the given precision."""

    link: ProbabilityLink = field(default_factory=Logit)

    name = "betabinomial"

    def outcomes(self, data: Observations) -> tuple[Floats, Floats]:
        return data.y, data.failures

    def part(self, outcome: Floats, log_share: Floats, precision: float, order: int) -> list[Floats]:
        # log a(a + 1)…(a + outcome − 1), with its first factor apart, since the shape a may round to zero.
        shape = precision * np.exp(log_share)
        first = np.minimum(outcome, 1)
        parts = chain(log_rising(shape + 1, outcome - first, order, precision + 1), [shape] * 4)
        parts[0] += first * log_share
        if order > 0:
            parts[1] += first
        return parts

    def constant(self, data: Observations, values: Floats) -> Floats:
        mixed = (data.y > 0) & (data.failures > 0)
        (whole,) = self.part(data.trials, np.zeros(1), values[0], 0)
        return data.log_choose_excess - data.saturated - whole - mixed * np.log1p(1 / values[0])

    def precision_slope(self, data: Observations, precision: float) -> Floats:
        return -self.part(data.trials, np.zeros(1), precision, 1)[1]

    def variance(self, data: Observations, eta: Floats, values: Floats) -> Floats:
        p, q = self.link.probabilities(eta)
        return data.trials * p * q * (values[0] + data.trials) / (values[0] + 1)

    def cdf(self, data: Observations, y: Floats, eta: Floats, values: Floats) -> Floats:
        y, trials, a, b = np.broadcast_arrays(y, data.trials, *self.shapes(eta, values))
        # Count from the nearer end: at most y successes is the opposite of at most trials − y − 1 failures.
        flip = 2 * y >= trials
        y, a, b = np.where(flip, trials - y - 1, y), np.where(flip, b, a), np.where(flip, a, b)
        tail = np.empty(y.shape)
        short = y <= _LONGEST_SUM
        tail[short] = _summed_masses(y[short], trials[short], a[short], b[short])
        far = ~short
        tail[far] = _beta_exceeds(y[far] + 1, trials[far] - y[far], a[far], b[far])
        return np.clip(np.where(flip, 1 - tail, tail), 0, 1)

    def simulate(self, data: Observations, rng: np.random.Generator, eta: Floats, values: Floats) -> Floats:
        return rng.binomial(data.trials.astype(np.int64), rng.beta(*self.shapes(eta, values))).astype(float)


def _summed_masses(y: Floats, trials: Floats, a: Floats, b: Floats) -> Floats:
    """The masses from 0 to y, each from the one before."""
    rest = np.maximum(trials - 1, 0)
    log_mass = np.log(b / (a + b)) + log_rising(b + 1, rest, 0)[0] - log_rising(a + b + 1, rest, 0)[0]
    total = np.exp(log_mass)
    rows = np.arange(y.size)
    for j in range(int(y.max(initial=0))):
        going = y[rows] > j
        rows, log_mass = rows[going], log_mass[going]
        left = trials[rows] - j
        log_mass += np.log(left / (j + 1) * (a[rows] + j) / (b[rows] + (left - 1)))
        total[rows] += np.exp(log_mass)
    return total


def _beta_exceeds(c: Floats, d: Floats, a: Floats, b: Floats) -> Floats:
    """P(Beta(c, d) > Beta(a, b)) for large c and d, by the trapezoid rule on the log odds of the narrower one."""
    swap = 1 / a + 1 / b < 1 / c + 1 / d
    c, d, a, b = (np.where(swap, other, own) for own, other in ((c, a), (d, b), (a, c), (b, d)))
    sd, mode = np.sqrt(1 / c + 1 / d), c / (c + d)
    total, below = np.zeros(c.shape), np.zeros(c.shape)
    for node in _NODES:
        step = node * sd
        growth = mode * np.expm1(step)
        weight = np.exp(c * step - (c + d) * np.log1p(growth))
        total += weight
        below += weight * special.betainc(a, b, (mode + growth) / (1 + growth))
    return np.where(swap, 1 - below / total, below / total)
