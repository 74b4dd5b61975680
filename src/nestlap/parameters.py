"""Named hyperparameters, with their default priors."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from nestlap.coordinates import Coordinate, Exponential, FoldedInterval, FoldedScale, LogNormal, Power, SymmetricBeta

COEFFICIENT_SD = 5.0  # of the default prior on a standardised coefficient, in units of the predictor's scale


@dataclass(frozen=True)
class Parameter:
    """One hyperparameter of a term or a family.

    Attributes
    ----------
    name : str
        Its name in `hyper()` and `priors=`.
    prior : Coordinate
        The map that carries a standard normal onto its prior.
    search : Coordinate
        The map on which maximum likelihood looks for it. A step of 1 is a large change.
    start : float
        The value at which a search starts.
    bounds : tuple of float
        The range of its values.
    aliases : mapping
        Other names under which it is reported, each with the (factor, exponent) that give that
        quantity as ``factor * value ** exponent``.
    fixed : float, optional
        The value at which `priors=` holds it.
    restarts : tuple of float
        Values far above the start, near which there may be a second optimum.
    floor : float
        For noise, the value below which rounding errors swamp the evidence if the nodes can fit every row.
    """

    name: str
    prior: Coordinate
    search: Coordinate
    start: float
    bounds: tuple[float, float] = (0.0, np.inf)
    aliases: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    fixed: float | None = None
    restarts: tuple[float, ...] = ()
    floor: float = 0.0

    def side(self) -> float:
        """1 if the prior's map rises with an sd, −1 if it falls with one, as a precision's does, and otherwise 0."""
        if not isinstance(self.search.inner if isinstance(self.search, Power) else self.search, FoldedScale):
            return 0.0
        return 1.0 if self.search.locate(self.prior.value(1.0)) > self.search.locate(self.prior.value(0.0)) else -1.0

    def vanishes(self, value: float) -> bool:
        """Whether this is an sd, and a search that ends at `value` has found it to be zero."""
        return isinstance(self.search, FoldedScale) and value < 1e-3 * self.search.unit


def standard_deviation(
    name: str, mean: float, typical: float, aliases: Mapping[str, tuple[float, float]] | None = None
) -> Parameter:
    """An sd with an exponential prior, for data whose unexplained spread is about `typical`."""
    return Parameter(name, Exponential(mean), FoldedScale(typical), 0.5 * typical, aliases=aliases or {})


def concentration(name: str, start: float) -> Parameter:
    """A size, shape or precision, for which 1/√value is exponential with mean 1."""
    return Parameter(name, Power(Exponential(1.0), -2.0), Power(FoldedScale(1.0), -2.0), start)


def bounded(name: str, low: float, high: float, start: float, shape: float = 1.0) -> Parameter:
    """A correlation or a share, with a symmetric beta prior that is uniform by default."""
    return Parameter(name, SymmetricBeta(low, high, shape), FoldedInterval(low, high), start, (low, high))


def length(name: str, nearest: float, extent: float, *, inverse: bool = False) -> Parameter:
    """A range, or with `inverse` a rate of decay, log-normal between the spacing and the extent of the data."""
    median = np.sqrt(nearest * extent) ** (-1 if inverse else 1)
    return Parameter(name, LogNormal(median, max(1.0, np.log(extent / nearest) / 4)), LogNormal(median), median)
