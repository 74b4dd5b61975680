"""Extra zeros for a family that has zeros of its own, and a hurdle for one that has none."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import special

from nestlap.arrays import Floats, Ints
from nestlap.coordinates import Normal
from nestlap.errors import ModelError
from nestlap.families.links import Link
from nestlap.families.observations import Observations
from nestlap.families.protocol import Family, Rows
from nestlap.families.special import chain, shares, softplus
from nestlap.parameters import Parameter

_PRIOR_SD = 2.5


@dataclass(frozen=True)
class ZeroInflated(Family):
    """Zero with probability π, and otherwise a draw from `base`. The log odds ζ of π are linear in their own columns.

    The parameters are those of `base`, then the coefficients of ζ on orthonormal columns, so that
    their prior is the same however the user's columns are coded. `bind` sets `to_user`, the matrix
    from those to the coefficients of the user's columns, which must be linearly independent.
    """

    base: Family
    to_user: tuple[tuple[float, ...], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if self.base.support[0] != 0:
            raise ModelError(
                f"zero_inflation needs a family whose response starts at zero, and {self.base.name} does not. "
                "Use a family for counts, or 'gamma', 'lognormal', 'beta' or 'tweedie'."
            )
        for shared in ("name", "link", "support", "discrete", "takes_trials"):
            object.__setattr__(self, shared, getattr(self.base, shared))
        object.__setattr__(self, "mass_at_zero", not self.base.discrete)

    @property
    def hurdle(self) -> bool:
        """Whether every zero is an extra one."""
        return not (self.base.discrete or self.base.mass_at_zero)

    def with_link(self, link: str | Link) -> Family:
        return replace(self, base=self.base.with_link(link))

    def check(self, y: Floats, trials: Floats | None, name: str) -> None:
        if self.hurdle:
            past = y != 0
            if not past.any():
                raise ModelError(f"The response {name!r} is all zeros, which leaves the {self.name} family no data.")
            y, trials = y[past], None if trials is None else trials[past]
        self.base.check(y, trials, name)

    def _own_rows(self, data: Observations) -> tuple[Ints | slice, Observations]:
        """The rows that `base` may have produced."""
        rows = np.flatnonzero(data.y) if self.hurdle else slice(None)
        return rows, data.take(rows)

    def scales(self, observations: Observations, offset: Floats) -> tuple[float, float]:
        rows, own = self._own_rows(observations)
        return self.base.scales(own, offset[rows])

    def working_response(self, observations: Observations) -> Floats:
        rows, own = self._own_rows(observations)
        working = self.base.working_response(own)
        result = np.full(observations.y.shape, own.average(working) if working.size else 0.0)
        result[rows] = working
        return result

    def bind(
        self,
        observations: Observations,
        scale: float,
        typical: float,
        zero_names: Sequence[str] = (),
        given_priors: frozenset[str] = frozenset(),
    ) -> Rows:
        base = self.base.bind(self._own_rows(observations)[1], scale, typical, given_priors=given_priors)
        names = [f"zero_inflation.{name}" for name in zero_names]
        share = (observations.weights @ (observations.y == 0) + 0.5) / (observations.weights.sum() + 1)
        start = float(special.logit(share if self.hurdle else share / 2))
        to_user, coefficients = _coefficients(observations, names, given_priors, start)
        bound = ZeroInflated(base.family, tuple(map(tuple, to_user.tolist())))
        return Rows(bound, observations, base.parameters + coefficients)

    def _own(self, values: Floats) -> Floats:
        """The values of the parameters of `base`."""
        return values[..., : values.shape[-1] - len(self.to_user)]

    @property
    def _to_user(self) -> Floats:
        return np.reshape(self.to_user, (len(self.to_user),) * 2)

    def _user_coefficients(self, values: Floats) -> Floats:
        return values[..., values.shape[-1] - len(self.to_user) :] @ self._to_user.T

    def _log_odds(self, data: Observations, values: Floats) -> Floats:
        log_odds = _design(data) @ self._user_coefficients(values)
        return log_odds if data.zero_offset is None else log_odds + data.zero_offset

    def _for_base(self, data: Observations) -> Observations:
        return data.without_zeros if self.hurdle else data

    def _mixture(self, zeros: Observations, kernel: Floats, values: Floats, order: int) -> list[Floats]:
        """log(1 + eᵗ) and its derivatives by t, the log odds that a zero came from `base`."""
        result, odds = softplus(kernel + (self.base.constant(zeros, self._own(values)) - self._log_odds(zeros, values)))
        p, q = shares(odds)
        return ([result, p, p * q, p * q * (q - p)] if order > 1 else [result, p])[: order + 1]

    def derivatives(self, data: Observations, eta: Floats, values: Floats, order: int) -> list[Floats]:
        parts = self.base.derivatives(self._for_base(data), eta, self._own(values), order)
        rows, zeros = data.zeros
        if self.hurdle:
            for part in parts:
                part[..., rows] = 0
            return parts
        inner = [part[..., rows] for part in parts]
        for part, mixed in zip(parts, chain(self._mixture(zeros, inner[0], values, order), inner), strict=True):
            part[..., rows] = mixed
        return parts

    def constant(self, data: Observations, values: Floats) -> Floats:
        log_odds = self._log_odds(data, values)
        own = self.base.constant(self._for_base(data), self._own(values))
        return np.where(data.y == 0, log_odds, own) - softplus(log_odds)[0]

    def parameter_derivatives(self, data: Observations, eta: Floats, values: Floats, order: int) -> list[list[Floats]]:
        rows, zeros = data.zeros
        own, count = self._own(values), 3 if order > 1 else 1
        result = [
            [np.broadcast_to(part, eta.shape).copy() for part in parts[:count]]
            for parts in self.base.parameter_derivatives(self._for_base(data), eta, own, order)
        ]
        # At a zero ℓ = log π + log(1 + eᵗ), so it changes by w dt, where w is the chance that `base` made it.
        if self.hurdle:
            w: list[Floats] = [np.zeros(eta[..., rows].shape)] * count
        else:
            inner = self.base.derivatives(zeros, eta[..., rows], own, count - 1)
            w = chain(self._mixture(zeros, inner[0], values, count)[1:], inner)
        for parts in result:
            dt = [part[..., rows] for part in parts]
            parts[0][..., rows] = w[0] * dt[0]
            if order > 1:
                parts[1][..., rows] = w[1] * dt[0] + w[0] * dt[1]
                parts[2][..., rows] = w[2] * dt[0] + 2 * w[1] * dt[1] + w[0] * dt[2]
        by_log_odds = np.zeros((count, *eta.shape))
        by_log_odds[..., rows] = np.negative(w)
        by_log_odds[0] += (data.y == 0) - special.expit(self._log_odds(data, values))
        return result + [list(by_log_odds * column) for column in (_design(data) @ self._to_user).T]

    def reported(self, values: Floats) -> Floats:
        return np.concatenate([self.base.reported(self._own(values)), self._user_coefficients(values)], axis=-1)

    def width(self, values: Floats) -> float:
        return self.base.width(self._own(values))

    def mean(self, data: Observations, eta: Floats, values: Floats) -> Floats:
        return special.expit(-self._log_odds(data, values)) * self.base.mean(data, eta, self._own(values))

    def variance(self, data: Observations, eta: Floats, values: Floats) -> Floats:
        extra, rest = shares(softplus(self._log_odds(data, values))[1])
        mean = self.base.mean(data, eta, self._own(values)) * (data.trials if self.takes_trials else 1)
        return rest * (self.base.variance(data, eta, self._own(values)) + extra * mean**2)

    def cdf(self, data: Observations, y: Floats, eta: Floats, values: Floats) -> Floats:
        extra = special.expit(self._log_odds(data, values))
        return extra + (1 - extra) * self.base.cdf(data, y, eta, self._own(values))

    def simulate(self, data: Observations, rng: np.random.Generator, eta: Floats, values: Floats) -> Floats:
        draws = self.base.simulate(data, rng, eta, self._own(values))
        return np.where(rng.random(eta.shape) < special.expit(self._log_odds(data, values)), 0.0, draws)


def _design(data: Observations) -> Floats:
    if data.zero_design is None:
        raise ModelError("A zero-inflated family needs the columns of its zero_inflation formula, such as '~ 1'.")
    return data.zero_design


def _coefficients(
    data: Observations, names: list[str], given_priors: frozenset[str], start: float
) -> tuple[Floats, tuple[Parameter, ...]]:
    """The map from the parameters to the user's coefficients, and the parameters.

    Gram-Schmidt makes the columns with default priors orthonormal. A column with a prior of its own
    keeps its scale, and loses only what those span, so its parameter is the user's coefficient.
    """
    root = np.sqrt(data.weights / data.weights.sum())
    columns = _design(data) * root[:, None]
    offset = 0.0 if data.zero_offset is None else data.average(data.zero_offset)
    to_user = np.eye(len(names))
    basis: list[int] = []
    parameters: dict[int, Parameter] = {}
    for i in sorted(range(len(names)), key=lambda i: names[i] in given_priors):
        for j in basis:
            overlap = columns[:, j] @ columns[:, i]
            columns[:, i] -= overlap * columns[:, j]
            to_user[:, i] -= overlap * to_user[:, j]
        rest = float(np.linalg.norm(columns[:, i]))
        if names[i] in given_priors:
            unit = 1 / rest
            parameters[i] = Parameter(names[i], Normal(0, _PRIOR_SD * unit), Normal(0, unit), 0.0, (-np.inf, np.inf))
        else:
            columns[:, i] /= rest
            to_user[:, i] /= rest
            basis.append(i)
            level = float(root @ columns[:, i])  # its coefficient in the fit of a constant 1
            prior, first = Normal(-offset * level, _PRIOR_SD), (start - offset) * level
            parameters[i] = Parameter(names[i], prior, Normal(first, 1.0), first, (-np.inf, np.inf))
    return to_user, tuple(parameters[i] for i in range(len(names)))
