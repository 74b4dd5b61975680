"""Smooth maps from the real line onto a hyperparameter's range.

The engine moves on the real line. A prior is the map that carries a standard normal onto it, so
every posterior is a likelihood times N(0, I): a likelihood that goes flat at a bound leaves a
Gaussian tail. Maximum likelihood uses maps that fold at a bound, so that an optimum there is an
ordinary stationary point.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy import special

_EDGE = 1e-8  # how close a bounded parameter comes to its bound, where precisions are infinite


class Coordinate(Protocol):
    """A map from z on the real line to a hyperparameter's value."""

    def value(self, z: Any) -> Any:
        """The value at a number or an array z."""

    def locate(self, value: float) -> float:
        """A z that has this value."""


def _uniform(z: Any, low: float, high: float) -> Any:
    return low + (high - low) * (_EDGE + (1 - 2 * _EDGE) * z)


@dataclass(frozen=True)
class Exponential:
    """The exponential prior."""

    mean: float

    def value(self, z: Any) -> Any:
        return self.mean * (1e-12 - special.log_ndtr(-z))

    def locate(self, value: float) -> float:
        return float(-special.ndtri_exp(-value / self.mean))


@dataclass(frozen=True)
class Normal:
    """The normal prior, and the linear coordinate."""

    mean: float
    sd: float

    def value(self, z: Any) -> Any:
        return self.mean + self.sd * z

    def locate(self, value: float) -> float:
        return (value - self.mean) / self.sd


@dataclass(frozen=True)
class LogNormal:
    """The log-normal prior, and the logarithmic coordinate."""

    median: float
    log_sd: float = 1.0

    def value(self, z: Any) -> Any:
        return self.median * np.exp(self.log_sd * z)

    def locate(self, value: float) -> float:
        return float(np.log(value / self.median) / self.log_sd)


@dataclass(frozen=True)
class SymmetricBeta:
    """The Beta(shape, shape) prior on an interval; uniform by default."""

    low: float
    high: float
    shape: float = 1.0

    def value(self, z: Any) -> Any:
        share = special.ndtr(z)
        if self.shape != 1:
            share = special.betaincinv(self.shape, self.shape, share)
        return _uniform(share, self.low, self.high)

    def locate(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return float(special.ndtri(special.betainc(self.shape, self.shape, share)))


@dataclass(frozen=True)
class Distribution:
    """A frozen `scipy.stats` distribution, cut to the range that the parameter can take."""

    frozen: Any
    low: float
    high: float

    def value(self, z: Any) -> Any:
        below, above = self.frozen.cdf(self.low), self.frozen.sf(self.high)
        tail = (1 - below - above) * special.ndtr(-np.abs(z))
        value = np.where(z < 0, self.frozen.ppf(below + tail), self.frozen.isf(above + tail))
        margin = _EDGE * (self.high - self.low) if np.isfinite(self.high - self.low) else 1e-100
        return np.clip(value, self.low + margin, self.high - margin)

    def locate(self, value: float) -> float:
        below, above = self.frozen.cdf(self.low), self.frozen.sf(self.high)
        share = (self.frozen.cdf(value) - below) / (1 - below - above)
        return float(special.ndtri(np.clip(share, 0.05, 0.95)))


@dataclass(frozen=True)
class Power:
    """`factor * inner ** exponent`, such as a precision from an sd."""

    inner: Coordinate
    exponent: float
    factor: float = 1.0

    def value(self, z: Any) -> Any:
        return self.factor * self.inner.value(z) ** self.exponent

    def locate(self, value: float) -> float:
        return self.inner.locate((value / self.factor) ** (1 / self.exponent))


@dataclass(frozen=True)
class Floored:
    """A positive value that levels off at `least`."""

    inner: Coordinate
    least: float

    def value(self, z: Any) -> Any:
        return np.hypot(self.inner.value(z), self.least)

    def locate(self, value: float) -> float:
        return self.inner.locate(max(value**2 - self.least**2, 0.01 * self.least**2) ** 0.5)


@dataclass(frozen=True)
class FoldedScale:
    """For an sd: logarithmic near `unit`, and folded at z = 0, where it is the share `least` of that."""

    unit: float
    least: float = 1e-5

    def value(self, z: Any) -> Any:
        return 0.05 * self.unit * np.hypot(np.sinh(z), 20 * self.least)

    def locate(self, value: float) -> float:
        return float(np.arcsinh(value / (0.05 * self.unit)))


@dataclass(frozen=True)
class FoldedInterval:
    """For a parameter whose bounds are models too, such as a correlation of one."""

    low: float
    high: float

    def value(self, z: Any) -> Any:
        return _uniform(0.5 + 0.5 * np.sin(z), self.low, self.high)

    def locate(self, value: float) -> float:
        return float(np.arcsin(2 * (value - self.low) / (self.high - self.low) - 1))
