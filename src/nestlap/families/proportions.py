"""What the families with a mean between 0 and 1 share."""

from abc import abstractmethod

import numpy as np

from nestlap.arrays import Floats
from nestlap.families.checks import require_successes
from nestlap.families.links import Cloglog, Logit, ProbabilityLink, Probit
from nestlap.families.observations import Observations
from nestlap.families.protocol import Family
from nestlap.families.special import chain
from nestlap.parameters import Parameter, concentration


class Proportion(Family):
    """A family whose mean is a probability p."""

    link: ProbabilityLink
    links = (Logit(), Probit(), Cloglog())


class Successes(Proportion):
    """A family for the number of successes in a row's trials."""

    support = (0.0, np.inf)
    discrete = True
    takes_trials = True

    def check(self, y: Floats, trials: Floats | None, name: str) -> None:
        require_successes(y, trials, name, self.name)

    def working_response(self, observations: Observations) -> Floats:
        return self.link.forward((observations.y + 0.5) / (observations.trials + 1))

    def average_response(self, observations: Observations) -> float:
        return float((observations.weights @ observations.y + 0.5) / (observations.weights @ observations.trials + 1))


class BetaShaped(Proportion):
    """A family built on Beta(φp, φ(1 − p)), with precision φ.

    Its kernel is h(log p) + h(log(1 − p)): one part for the successes and one for the failures. As φ
    and p enter through their product, the slopes of h give the derivatives by log φ too.
    """

    @abstractmethod
    def outcomes(self, data: Observations) -> tuple[Floats, Floats]:
        """What h reads of the successes, and of the failures."""

    @abstractmethod
    def part(self, outcome: Floats, log_share: Floats, precision: float, order: int) -> list[Floats]:
        """h and its first `order` derivatives by `log_share`."""

    @abstractmethod
    def precision_slope(self, data: Observations, precision: float) -> Floats:
        """The derivative of ℓ by log φ, less the two slopes h′."""

    def parameters(self, data: Observations, scale: float, typical: float) -> tuple[Parameter, ...]:
        return (concentration(f"{self.name}.precision", 10.0),)

    def derivatives(self, data: Observations, eta: Floats, values: Floats, order: int) -> list[Floats]:
        return self._both_parts(data, eta, values[0], order, 0)

    def parameter_derivatives(self, data: Observations, eta: Floats, values: Floats, order: int) -> list[list[Floats]]:
        slopes = self._both_parts(data, eta, values[0], 2 if order > 1 else 0, 1)
        slopes[0] += self.precision_slope(data, values[0])
        return [[slope / values[0] for slope in slopes]]

    def _both_parts(self, data: Observations, eta: Floats, precision: float, order: int, skip: int) -> list[Floats]:
        """The sum of h, or with `skip` of h′, over the two outcomes, and its derivatives by η."""
        success, failure = (
            chain(self.part(outcome, logs[0], precision, order + skip)[skip:], logs)
            for outcome, logs in zip(self.outcomes(data), self.link.logs(eta, order), strict=True)
        )
        return [a + b for a, b in zip(success, failure, strict=True)]

    def shapes(self, eta: Floats, values: Floats) -> tuple[Floats, Floats]:
        """The two shapes of the beta distribution, kept above zero."""
        p, q = self.link.probabilities(eta)
        return np.maximum(values[0] * p, 1e-200), np.maximum(values[0] * q, 1e-200)
