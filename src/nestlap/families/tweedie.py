"""The Tweedie family: a Poisson number of gamma amounts, added up."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import special

from nestlap.arrays import Floats
from nestlap.coordinates import LogNormal
from nestlap.families.links import Link, Log
from nestlap.families.observations import Observations
from nestlap.families.protocol import Family, Rows
from nestlap.families.special import capped_exp, log_factorial_excess, log_gamma_excess, poisson_draws, tabulated
from nestlap.parameters import Parameter, bounded

_DISPERSION = "tweedie.dispersion"
_MOST_EVENTS = 1e14  # whole numbers around it are still floats
_CHUNK = 1024  # responses whose series are summed together, in cache


@dataclass(frozen=True)
class Tweedie(Family):
    """Amounts from zero up, with mean μ = exp η and variance dispersion · μ^power, for a power between 1 and 2.

    The dispersion φ has the units of y^(2 − power). It is therefore held for y / `unit`, where `bind`
    makes `unit` the mean response, and φ is then the squared coefficient of variation at that mean.
    """

    link: Link = field(default_factory=Log)
    unit: float = field(default=1.0, repr=False)

    name = "tweedie"
    support = (0.0, np.inf)
    mass_at_zero = True

    def bind(
        self,
        observations: Observations,
        scale: float,
        typical: float,
        zero_names: Sequence[str] = (),
        given_priors: frozenset[str] = frozenset(),
    ) -> Rows:
        bound = replace(self, unit=1.0 if _DISPERSION in given_priors else self.average_response(observations))
        return Rows(bound, observations, bound.parameters(observations, scale, typical))

    def parameters(self, data: Observations, scale: float, typical: float) -> tuple[Parameter, ...]:
        median = (self.average_response(data) / self.unit) ** 0.5
        dispersion = Parameter(_DISPERSION, LogNormal(median, 2.5), LogNormal(median), median)
        # At a power of 1 the density is a row of spikes, and infinite for whole-numbered data.
        return dispersion, bounded("tweedie.power", 1.01, 1.99, 1.5, shape=2.0)

    def reported(self, values: Floats) -> Floats:
        power = values[..., 1]
        return np.stack([values[..., 0] * self.unit ** (2 - power), power], axis=-1)

    def average_response(self, observations: Observations) -> float:
        return observations.average(observations.y) or 0.5 / observations.weights.sum()

    def working_response(self, observations: Observations) -> Floats:
        return np.where(observations.y > 0, observations.log_y, np.log(0.1 * self.average_response(observations)))

    def _terms(self, data: Observations, eta: Floats, values: Floats) -> tuple[Floats, Floats, Floats]:
        """y μ^(1 − power) / φ and μ^(2 − power) / φ, whose difference is ℓ′, and the value of both at μ = y."""
        dispersion, power = values
        y, log_mean = data.y / self.unit, eta - np.log(self.unit)
        first = capped_exp((1 - power) * log_mean)
        first *= y / dispersion
        log_mean *= 2 - power
        second = capped_exp(log_mean)
        second /= dispersion
        return first, second, y ** (2 - power) / dispersion

    def derivatives(self, data: Observations, eta: Floats, values: Floats, order: int) -> list[Floats]:
        a, b = 1 - values[1], 2 - values[1]
        first, second, saturated = self._terms(data, eta, values)
        parts = [a ** (k - 1) * first - b ** (k - 1) * second for k in range(order + 1)]
        parts[0] -= saturated / (a * b)
        return parts

    def _saturated(self, data: Observations, values: Floats, slopes: bool) -> Floats:
        """`_log_series` for each row at μ = y, and zeros where y is zero."""
        distinct, places = data.distinct
        events, shape = self._events(distinct, values)
        result = np.zeros((3 if slopes else 1, distinct.size))
        for start in range(int(np.searchsorted(distinct, 0, side="right")), distinct.size, _CHUNK):
            result[:, start : start + _CHUNK] = _log_series(events[start : start + _CHUNK], shape, slopes)
        return result[:, places]

    def _events(self, mean: Floats, values: Floats) -> tuple[Floats, float]:
        """The expected number λ of amounts, and the gamma shape α of each."""
        dispersion, power = values
        events = (mean / self.unit) ** (2 - power) / (dispersion * (2 - power))
        return np.clip(events, 1e-300, _MOST_EVENTS), (2 - power) / (power - 1)

    def constant(self, data: Observations, values: Floats) -> Floats:
        return self._saturated(data, values, slopes=False)[0] - data.log_y

    def parameter_derivatives(self, data: Observations, eta: Floats, values: Floats, order: int) -> list[list[Floats]]:
        dispersion, power = values
        a, b = 1 - power, 2 - power
        first, second, saturated = self._terms(data, eta, values)
        log_y, log_mean = data.log_y - np.log(self.unit), eta - np.log(self.unit)
        _, by_log_events, by_shape = self._saturated(data, values, slopes=True)
        parts = [a ** (k - 1) * first - b ** (k - 1) * second for k in range(3 if order > 1 else 1)]
        by_dispersion = [part / -dispersion for part in parts]
        by_dispersion[0] += (saturated / (a * b) - by_log_events) / dispersion
        by_power = [
            (1 - k) * (a ** (k - 2) * first - b ** (k - 2) * second) - log_mean * part for k, part in enumerate(parts)
        ]
        by_power[0] += saturated / (a * b) * (log_y - 1 / a - 1 / b) + by_log_events * (1 / b - log_y) - by_shape / a**2
        return [by_dispersion, by_power]

    def variance(self, data: Observations, eta: Floats, values: Floats) -> Floats:
        return self.reported(values)[0] * capped_exp(eta) ** values[1]

    def cdf(self, data: Observations, y: Floats, eta: Floats, values: Floats) -> Floats:
        y, mean = np.broadcast_arrays(y, np.maximum(capped_exp(eta), 1e-200))
        events, shape = self._events(mean.ravel(), values)
        limit = y.ravel() / mean.ravel() * events * shape
        first, stride, terms = _window(events, shape, spread=1.0)
        below, total = np.zeros(events.size), np.zeros(events.size)
        for i in range(int(terms.max(initial=0))):
            rows = np.flatnonzero(terms > i)
            j = first[rows] + i * stride[rows]
            mass = np.exp(_log_ratio(j, events[rows]) - tabulated(log_factorial_excess, j))
            total[rows] += mass
            below[rows] += mass * special.gammainc(j * shape, limit[rows])
        return (np.exp(-events) - np.expm1(-events) * below / total).reshape(y.shape)

    def simulate(self, data: Observations, rng: np.random.Generator, eta: Floats, values: Floats) -> Floats:
        mean = capped_exp(eta)
        events, shape = self._events(mean, values)
        return rng.standard_gamma(poisson_draws(rng, events) * shape) / (events * shape) * mean


def _window(events: Floats, shape: float, spread: float) -> tuple[Floats, Floats, Floats]:
    """The first, the stride and the number of the j ≥ 1 in a sum that peaks at λ with variance `spread` · λ.

    The window leaves out less than e⁻³⁶. Terms change over √(λ / (1 + α)), so a stride of half that
    is a trapezoid rule as exact as the full sum, and the work is bounded however large λ is.
    """
    reach = 8.5 * np.sqrt(spread * events) + 1
    first = np.maximum(np.floor(events - reach), 1)
    stride = np.maximum(np.floor(0.5 * np.sqrt(events / (1 + shape))), 1)
    tail = spread * 14 * np.minimum(events, 1) ** 0.15  # to the right, a Poisson's tail outlasts a normal's
    return first, stride, np.ceil((events + reach + tail - first) / stride) + 1


def _log_ratio(j: Floats, events: Floats) -> Floats:
    """The log of the Poisson mass of j at the mean λ over that at the mean j."""
    return j * np.log(events / j) + (j - events)


def _log_series(events: Floats, shape: float, slopes: bool) -> list[Floats]:
    """log(y · density) at μ = y, and with `slopes` its derivatives by log λ and by α.

    It is the sum over j of the Poisson mass of j amounts times the gamma density of their total.
    """
    first, stride, terms = _window(events, shape, spread=1 / (1 + shape))
    j = first + stride * np.arange(terms.max())[:, None]
    log_ratio = _log_ratio(j, events)
    weights = (1 + shape) * log_ratio - tabulated(lambda j: log_factorial_excess(j) + log_gamma_excess(j * shape), j)
    peak = weights.max(axis=0)
    weights -= peak
    total = np.exp(weights, out=weights).sum(axis=0)
    result = [peak + np.log(total * stride)]
    if slopes:
        by_shape = log_ratio - tabulated(lambda j: j * log_gamma_excess(j * shape, 1), j)
        result += [np.einsum("ij,ij->j", weights, part) / total for part in ((1 + shape) * (j - events), by_shape)]
    return result
