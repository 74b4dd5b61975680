"""The protocol of a family: a distribution that users choose or write, and the likelihood that it gives to rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nestlap.arrays import Floats, Ints
from nestlap.errors import ModelError, show
from nestlap.families.checks import refuse, require_counts, require_positive, require_unsigned
from nestlap.families.links import Identity, Link
from nestlap.families.observations import Observations
from nestlap.likelihood import Likelihood
from nestlap.parameters import Parameter


class Family(ABC):
    """The distribution of a response given its predictor: a frozen dataclass with a `link` field.

    The methods describe one replicate of each row of `data`, and leave frequency weights to `Rows`.
    `eta` has the shape (n,) or (k, n), and `values` holds the values of the family's parameters.

    Attributes
    ----------
    name : str
    link : Link
    links : tuple of Link
        The links that `family` may put in its place.
    support : tuple of float
        The least and the greatest response. Where there are trials, they bound it too.
    discrete : bool
        Whether the response is a count.
    mass_at_zero : bool
        Whether a continuous response can also be exactly zero.
    takes_trials : bool
    quadratic : bool
        Whether the log density is quadratic in η, with the same curvature in every row.
    """

    name: str
    link: Link
    links: tuple[Link, ...] = ()
    support: tuple[float, float] = (-np.inf, np.inf)
    discrete: bool = False
    mass_at_zero: bool = False
    takes_trials: bool = False
    quadratic: bool = False

    @abstractmethod
    def derivatives(self, data: Observations, eta: Floats, values: Floats, order: int) -> list[Floats]:
        """The part of the log density ℓ that depends on η, then its first `order` (0 to 3) derivatives by η.

        Each is an array of its own in the shape of `eta`, which the caller may overwrite.
        """

    @abstractmethod
    def constant(self, data: Observations, values: Floats) -> Floats:
        """The rest of ℓ, of shape (n,)."""

    @abstractmethod
    def variance(self, data: Observations, eta: Floats, values: Floats) -> Floats:
        """The variance of the response."""

    @abstractmethod
    def cdf(self, data: Observations, y: Floats, eta: Floats, values: Floats) -> Floats:
        """The probability of a response of at most `y`, which is finite and within the support."""

    @abstractmethod
    def simulate(self, data: Observations, rng: np.random.Generator, eta: Floats, values: Floats) -> Floats:
        """One response for each element of `eta`."""

    def mean(self, data: Observations, eta: Floats, values: Floats) -> Floats:
        """The mean of the response, per trial."""
        return self.link.inverse(eta)

    def parameters(self, data: Observations, scale: float, typical: float) -> tuple[Parameter, ...]:
        """The hyperparameters, given the predictor's scale and the spread of it that the fixed effects leave."""
        return ()

    def parameter_derivatives(
        self, data: Observations, eta: Floats, values: Floats, order: int
    ) -> Sequence[Sequence[Floats]]:
        """For each parameter, the derivative by it of ℓ and, for order 2, of ℓ′ and ℓ″."""
        return []

    def reported(self, values: Floats) -> Floats:
        """The parameters on the user's scale, from values of shape (..., d)."""
        return values

    def width(self, values: Floats) -> float:
        """The distance in η over which ℓ″ changes markedly."""
        return 1.0

    def check(self, y: Floats, trials: Floats | None, name: str) -> None:
        """Raise a `ModelError` if the observed responses, from the column `name`, are not this family's."""
        refuse(y, ~np.isfinite(y), name, "infinite", "Correct them, or make them missing.")
        if self.discrete:
            require_counts(y, name, self.name)
        elif self.mass_at_zero:
            require_unsigned(y, name, self.name)
        elif self.support[0] == 0:
            require_positive(y, name, self.name)

    def working_response(self, observations: Observations) -> Floats:
        """The response on the link scale, moved off any bound where that is infinite."""
        return self.link.forward(observations.y + 0.5 if self.discrete else observations.y)

    def average_response(self, observations: Observations) -> float:
        """The mean response per trial, moved off any bound."""
        return observations.average(observations.y) + (0.5 / observations.weights.sum() if self.discrete else 0.0)

    def scales(self, observations: Observations, offset: Floats) -> tuple[float, float]:
        """The scale and the centre of the predictor, which set the default priors."""
        if isinstance(self.link, Identity):
            return location_scales(observations, observations.y - offset)
        return 1.0, float(self.link.forward(self.average_response(observations))) - observations.average(offset)

    def with_link(self: Any, link: str | Link) -> "Family":
        """This family with another of its links."""
        offered = {offer.name: offer for offer in (self.link, *self.links)}
        name = link.name if isinstance(link, Link) else link
        if name not in offered:
            raise ModelError(f"The {self.name} family does not take the link {name!r}. Choose from: {show(offered)}.")
        return replace(self, link=offered[name])

    def bind(
        self,
        observations: Observations,
        scale: float,
        typical: float,
        zero_names: Sequence[str] = (),
        given_priors: frozenset[str] = frozenset(),
    ) -> "Rows":
        """The likelihood of these rows.

        Parameters
        ----------
        observations : Observations
        scale, typical : float
            The scale of the predictor, and the spread of it that the fixed effects leave.
        zero_names : sequence of str
            The names of the zero-inflation columns.
        given_priors : frozenset of str
            The names in `priors=`. Those parameters are kept on the user's scale.
        """
        return Rows(self, observations, self.parameters(observations, scale, typical))


def location_scales(data: Observations, response: Floats) -> tuple[float, float]:
    """The sd and the mean of a response on the link scale. A constant one has only its size for a scale."""
    scale, centre = data.spread(response), data.average(response)
    return scale if scale > 1e-14 * abs(centre) else abs(centre) or 1.0, centre


class Rows(Likelihood):
    """A family bound to rows.

    `log_density`, `mean`, `variance`, `cdf` and `simulate` describe one replicate of each row, with no
    frequency weight. All but the first also serve new rows, whose response is unknown.
    """

    def __init__(self, family: Family, observations: Observations, parameters: tuple[Parameter, ...]) -> None:
        self.family = family
        self.observations = observations
        self.parameters = parameters
        self.quadratic = family.quadratic

    def at(self, observations: Observations) -> "Rows":
        """The same family and parameters on other rows."""
        return Rows(self.family, observations, self.parameters)

    def take(self, rows: Ints | slice) -> "Rows":
        return self.at(self.observations.take(rows))

    def kernel(self, eta: Floats, values: Floats) -> Floats:
        return self.derivatives(eta, values, 0)[0]

    def constant(self, values: Floats) -> Floats:
        return self.observations.weights * self.family.constant(self.observations, values)

    def derivatives(self, eta: Floats, values: Floats, order: int) -> tuple[Floats, ...]:
        return self._weigh(self.family.derivatives(self.observations, eta, values, order))

    def parameter_derivatives(self, eta: Floats, values: Floats, order: int) -> tuple[Floats, ...]:
        result = np.empty((3 if order > 1 else 1, len(self.parameters), *eta.shape))
        by_parameter = self.family.parameter_derivatives(self.observations, eta, values, order)
        for i, parts in zip(range(len(self.parameters)), by_parameter, strict=True):
            for k in range(len(result)):
                result[k, i] = parts[k]
        return self._weigh(list(result))

    def _weigh(self, parts: list[Floats]) -> tuple[Floats, ...]:
        if self.observations.weighted:
            for part in parts:
                part *= self.observations.weights
        return tuple(parts)

    def start(self) -> Floats:
        return self.family.working_response(self.observations)

    def width(self, values: Floats) -> float:
        return self.family.width(values)

    def report(self, values: Floats) -> dict[str, Floats]:
        """The parameters on the user's scale, by name, from values of shape (..., d)."""
        reported = self.family.reported(values)
        return {parameter.name: reported[..., i] for i, parameter in enumerate(self.parameters)}

    def log_density(self, eta: Floats, values: Floats) -> Floats:
        """The log density or mass of each response."""
        (result,) = self.family.derivatives(self.observations, eta, values, 0)
        result += self.family.constant(self.observations, values)
        return result

    def mean(self, eta: Floats, values: Floats) -> Floats:
        """The mean of each response, per trial."""
        return self.family.mean(self.observations, eta, values)

    def variance(self, eta: Floats, values: Floats) -> Floats:
        """The variance of each response."""
        return self.family.variance(self.observations, eta, values)

    def cdf(self, y: Floats, eta: Floats, values: Floats) -> Floats:
        """The probability that each response is at most `y`, which may be any number."""
        low, high = self.family.support
        top = self.observations.trials if self.family.takes_trials else high
        inside = (y >= low) & (y < top) & np.isfinite(y)
        safe = np.where(inside, np.floor(y) if self.family.discrete else y, max(low, 0.0))
        beyond = np.where(np.isnan(y), np.nan, y >= top)
        return np.where(inside, self.family.cdf(self.observations, safe, eta, values), beyond)

    def simulate(self, rng: np.random.Generator, eta: Floats, values: Floats) -> Floats:
        """One response for each element of `eta`."""
        return self.family.simulate(self.observations, rng, eta, values)
