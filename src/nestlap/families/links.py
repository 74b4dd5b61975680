"""Links between a family's mean and the predictor."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import special

from nestlap.arrays import Floats
from nestlap.families.special import LARGEST_EXPONENT, LOG_2PI, capped_exp, shares, softplus


@dataclass(frozen=True)
class Link(ABC):
    """The map g in η = g(μ)."""

    name: ClassVar[str]

    @abstractmethod
    def forward(self, mu: Any) -> Any:
        """The predictor at a mean."""

    @abstractmethod
    def inverse(self, eta: Any) -> Any:
        """The mean at a predictor."""


class Identity(Link):
    """η = μ."""

    name = "identity"

    def forward(self, mu: Any) -> Any:
        return mu

    def inverse(self, eta: Any) -> Any:
        return eta


class Log(Link):
    """η = log μ."""

    name = "log"

    def forward(self, mu: Any) -> Any:
        return np.log(mu)

    def inverse(self, eta: Any) -> Any:
        return capped_exp(eta)


class ProbabilityLink(Link):
    """A link for a mean p between 0 and 1."""

    @abstractmethod
    def logs(self, eta: Floats, order: int) -> tuple[list[Floats], list[Floats]]:
        """log p and log(1 − p), each followed by its first `order` derivatives by η."""

    def probabilities(self, eta: Floats) -> tuple[Floats, Floats]:
        """p and 1 − p, each to full relative accuracy."""
        (success,), (failure,) = self.logs(eta, 0)
        return np.exp(success), np.exp(failure)


class Logit(ProbabilityLink):
    """η = log p / (1 − p)."""

    name = "logit"

    def forward(self, mu: Any) -> Any:
        return special.logit(mu)

    def inverse(self, eta: Any) -> Any:
        odds = capped_exp(eta)
        return odds / (1 + odds)

    def logs(self, eta: Floats, order: int) -> tuple[list[Floats], list[Floats]]:
        total, odds = softplus(eta)
        success: list[Floats] = [eta - total]
        failure = [-total]
        if order > 0:
            p, q = shares(odds)
            higher = [-p * q, p * q * (p - q)][: order - 1] if order > 1 else []
            success += [q, *higher]
            failure += [-p, *higher]
        return success, failure


class Probit(ProbabilityLink):
    """p = Φ(η)."""

    name = "probit"

    def forward(self, mu: Any) -> Any:
        return special.ndtri(mu)

    def inverse(self, eta: Any) -> Any:
        return special.ndtr(eta)

    def logs(self, eta: Floats, order: int) -> tuple[list[Floats], list[Floats]]:
        distance = np.abs(eta)
        mills = np.sqrt(np.pi / 2) * special.erfcx(np.sqrt(0.5) * distance)  # Φ(−distance) / φ(distance)
        log_density = -0.5 * (distance * distance + LOG_2PI)
        density = np.exp(log_density)
        tail = density * mills
        rare, common = [log_density + np.log(mills)], [np.log1p(-tail)]
        positive = eta > 0
        if order > 0:
            sign = np.where(positive, 1.0, -1.0)
            rare += self._slopes(-sign / mills, eta, order)
            common += self._slopes(sign * density / (1 - tail), eta, order)
        pairs = list(zip(common, rare, strict=True))
        return [np.where(positive, c, r) for c, r in pairs], [np.where(positive, r, c) for c, r in pairs]

    @staticmethod
    def _slopes(first: Floats, eta: Floats, order: int) -> list[Floats]:
        """The derivatives of log Φ(±η), from the first."""
        if order == 1:
            return [first]
        second = np.clip(-first * (eta + first), -1, 0)
        return [first, second, -second * (eta + first) - first * (1 + second)][:order]


class Cloglog(ProbabilityLink):
    """p = 1 − exp(−exp η)."""

    name = "cloglog"

    def forward(self, mu: Any) -> Any:
        return np.log(-np.log1p(-mu))

    def inverse(self, eta: Any) -> Any:
        return -np.expm1(-capped_exp(eta))

    def logs(self, eta: Floats, order: int) -> tuple[list[Floats], list[Floats]]:
        hazard = capped_exp(np.maximum(eta, -LARGEST_EXPONENT))
        log_q = -hazard
        p = -np.expm1(log_q)
        success = [np.minimum(np.log(p), eta)]
        if order > 0:
            success.append(hazard * np.exp(log_q) / p)
        if order > 1:
            rate = 1 - hazard - success[1]
            success.append(success[1] * rate)
        if order > 2:
            success.append(success[2] * rate - success[1] * (hazard + success[2]))
        return success, [log_q] * (order + 1)
