"""What a family reads of each row."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from nestlap.arrays import Floats, Ints
from nestlap.families.special import log_factorial_excess, tabulated


@dataclass(frozen=True, eq=False)
class Observations:
    """The response of n rows. Whatever depends on it alone is computed once, on first use.

    Attributes
    ----------
    y : ndarray of shape (n,)
        NaN for new rows.
    trials, weights : ndarray of shape (n,)
        The number of trials and the frequency of each row, 1 by default.
    zero_design : ndarray of shape (n, q), optional
    zero_offset : ndarray of shape (n,), optional
        The columns and the offset of the zero-inflation formula.
    """

    y: Floats
    trials: Floats
    weights: Floats
    zero_design: Floats | None = None
    zero_offset: Floats | None = None

    def take(self, rows: Ints | slice) -> "Observations":
        """Some of the rows, which may repeat."""
        design, offset = (None if part is None else part[rows] for part in (self.zero_design, self.zero_offset))
        return Observations(self.y[rows], self.trials[rows], self.weights[rows], design, offset)

    def average(self, values: Floats) -> float:
        """The mean over rows, weighted by frequency times trials."""
        return float(np.average(values, weights=self.weights * self.trials))

    def spread(self, values: Floats) -> float:
        """The standard deviation over rows, weighted like `average`."""
        return self.average((values - self.average(values)) ** 2) ** 0.5

    @cached_property
    def weighted(self) -> bool:
        """Whether any frequency is not 1."""
        return bool((self.weights != 1).any())

    @cached_property
    def binary(self) -> bool:
        """Whether every row is a single trial."""
        return bool((self.trials == 1).all())

    @cached_property
    def log_y(self) -> Floats:
        """log y, and 0 where y is 0."""
        return np.log(np.where(self.y == 0, 1.0, self.y))

    @cached_property
    def distinct(self) -> tuple[Floats, Ints]:
        """The distinct responses in order, and each row's place among them."""
        return np.unique(self.y, return_inverse=True)

    @cached_property
    def log_factorial_excess(self) -> Floats:
        """log y! − y log y + y."""
        return tabulated(log_factorial_excess, self.y)

    @cached_property
    def failures(self) -> Floats:
        """The trials that were not successes."""
        return self.trials - self.y

    @cached_property
    def rarer(self) -> tuple[Floats, Floats]:
        """The count of each row's rarer outcome, and a sign: 1 where that is success, else −1."""
        return np.minimum(self.y, self.failures), np.where(self.y <= self.failures, 1.0, -1.0)

    @cached_property
    def saturated(self) -> Floats:
        """The greatest value of y log p + (trials − y) log(1 − p)."""
        trials = np.maximum(self.trials, 1)
        return special.xlogy(self.y, self.y / trials) + special.xlogy(self.failures, self.failures / trials)

    @cached_property
    def log_choose_excess(self) -> Floats:
        """The log of the binomial coefficient, plus `saturated`."""
        whole, failures = (tabulated(log_factorial_excess, counts) for counts in (self.trials, self.failures))
        return whole - failures - self.log_factorial_excess

    @cached_property
    def zeros(self) -> tuple[Ints, "Observations"]:
        """The positions of the zeros, and those rows."""
        rows = np.flatnonzero(self.y == 0)
        return rows, self.take(rows)

    @cached_property
    def without_zeros(self) -> "Observations":
        """These rows with ½, which every continuous family can take, standing in for each zero."""
        return replace(self, y=np.where(self.y == 0, 0.5, self.y))
