"""Joint estimation of the coefficients, the layers, their variances and the family's dispersion.

Each round takes a Newton step for the effects and a scoring step for the log variances. Scores and
weights are averaged over the uncertainty in η, which removes most of the bias that a mode has for
binary data and small counts. The traces that scoring needs come from a few data sets that are
simulated from the working model and smoothed beside the real one.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nestlap.arrays import Floats, Ints
from nestlap.likelihood import Likelihood
from nestlap.multiscale.lattice import Lattice
from nestlap.multiscale.smoother import Smoother, column_dots
from nestlap.multiscale.spectrum import DRIFT, scoring_step
from nestlap.multiscale.variance import field_variance, point_variances

_MOST_ROUNDS = 60
_NODES = np.sqrt(3) * np.array([[-1.0], [0.0], [1.0]])  # Gauss–Hermite
_MASSES = np.array([1, 4, 1]) / 6


@dataclass(frozen=True)
class Data:
    """Rows at sites, some of which may have none."""

    site: Ints
    design: Floats
    offset: Floats
    likelihood: Likelihood

    def take(self, rows: Ints) -> "Data":
        return Data(self.site[rows], self.design[rows], self.offset[rows], self.likelihood.take(rows))

    def expected(self, eta: Floats, variance: Floats, values: Floats, order: int) -> list[Floats]:
        """The kernel of ℓ and its derivatives, averaged over a normal η."""
        if self.likelihood.quadratic:
            return list(self.likelihood.derivatives(eta, values, order))
        return [_MASSES @ part for part in self.likelihood.derivatives(eta + _NODES * np.sqrt(variance), values, order)]


class Working(NamedTuple):
    """The working linear model of one round, with the sites' own effects integrated out.

    Attributes
    ----------
    smoother : Smoother
    kept : ndarray of shape (sites,)
        The share of a site's information that its own effect leaves to the layers.
    response : ndarray of shape (sites,)
        The mean working response, times the smoother's weights.
    contrasts : ndarray of shape (p,)
        The part of XᵀWz that comes from within sites.
    weights : ndarray of shape (rows,)
    objective : float
        The expected log likelihood at the point of linearisation.
    """

    smoother: Smoother
    kept: Floats
    response: Floats
    contrasts: Floats
    weights: Floats
    objective: float


class Estimate:
    """The state of a fit, which carries over to more layers and to more data.

    Attributes
    ----------
    effects : ndarray
        The p coefficients, then the knots.
    site_effects : ndarray of shape (sites,)
        What is too local for the narrowest layer. A family with a dispersion of its own takes that as noise.
    variances : ndarray of shape (layers,)
        Of the knots.
    site_variance : float
    values : ndarray
        The family's parameters.
    """

    def __init__(
        self, lattice: Lattice, data: Data, precision: Floats, scale: float, rng: np.random.Generator
    ) -> None:
        self.lattice, self._precision, self._scale, self._rng = lattice, precision, scale, rng
        self.p, (sites, self._dimensions) = data.design.shape[1], lattice.sites.shape
        parameters = data.likelihood.parameters
        self.values = np.array([each.start if each.fixed is None else each.fixed for each in parameters], dtype=float)
        self._free = np.flatnonzero([each.fixed is None for each in parameters])

        start = data.likelihood.start()
        weights = _weights(data.likelihood.derivatives(start, self.values, 2)[2])
        weighted = data.design * weights[:, None]
        beta = np.linalg.lstsq(weighted.T @ data.design + precision, weighted.T @ (start - data.offset))[0]
        left = np.average((start - data.offset - data.design @ beta) ** 2, weights=weights)
        shares = np.exp(DRIFT * np.arange(len(lattice.layers)))
        self.variances = np.clip(left, 1e-12 * scale**2, scale**2) * shares / shares.sum()
        self.site_variance = 0.0 if parameters else float(self._point_variances()[-1] * np.exp(DRIFT))
        self.effects = np.r_[beta, np.zeros(lattice.size)]
        self.site_effects, self._uncertainty = np.zeros(sites), np.zeros(sites)

        # A few draws suffice where there are many sites to average over.
        draws = int(np.clip(24_000 // sites, 2, 16))
        self._noise, self._truth = self._signs(sites, draws), self._signs(lattice.size, draws)
        self._smoothed = np.zeros((len(self.effects), draws))

    def deepen(self) -> None:
        """Add a layer, which starts at zero."""
        self.lattice.deepen()
        added, draws = len(self.lattice.knots[-1]), self._noise.shape[1]
        decay = min(self.variances[-1] / self.variances[-2], 1.0) ** 0.5 * np.exp(DRIFT / 2)
        self.variances = np.r_[self.variances, self.variances[-1] * decay]
        self.site_variance *= decay
        self.effects = np.r_[self.effects, np.zeros(added)]
        self._truth = np.concatenate([self._truth, self._signs(added, draws)])
        self._smoothed = np.concatenate([self._smoothed, np.zeros((added, draws))])

    def converge(self, data: Data, tolerance: float) -> bool:
        """Iterate until a round promises less than `tolerance` in log evidence, and say whether that happened."""
        rows = np.arange(len(data.site))
        totals = sparse.csr_array((np.ones(len(rows)), (data.site, rows)), shape=(len(self.site_effects), len(rows)))
        self._freedom = 1.0
        for _ in range(_MOST_ROUNDS):
            self.working = self._linearise(data, totals)
            moved = self._update_effects(data)
            step, gain = self._scoring(data, totals)
            if DEBUG:
                print(f"moved {moved:.2f} gain {gain:.2f} edf {self._freedom:.0f}", np.round(np.sqrt(np.r_[self._point_variances(), self.site_variance]), 3), self.values)
            if gain < tolerance * (1 + self._freedom / 300) and moved < tolerance * (1 + self._freedom / 10):
                return True
            self._move_variances(step)
        return False

    def errors(self) -> Floats:
        """Draws of the error in the effects."""
        truth = self._truth * self.lattice.per_knot(np.sqrt(self.variances))[:, None]
        return self._smoothed - np.concatenate([np.zeros((self.p, truth.shape[1])), truth])

    def _signs(self, size: int, draws: int) -> Floats:
        return 2.0 * self._rng.integers(2, size=(size, draws)) - 1

    def _point_variances(self) -> Floats:
        return point_variances(self.variances, self._dimensions)

    def _eta(self, data: Data, effects: Floats, site_effects: Floats) -> Floats:
        field = self.lattice.field(effects[self.p :]) + site_effects
        return data.offset + data.design @ effects[: self.p] + field[data.site]

    def _linearise(self, data: Data, totals: sparse.csr_array) -> Working:
        eta = self._eta(data, self.effects, self.site_effects)
        kernel, score, curvature = data.expected(eta, self._uncertainty[data.site], self.values, 2)
        weights = _weights(curvature)
        response = weights * (eta - data.offset) + score
        at_sites = totals @ weights
        means = totals @ (data.design * weights[:, None]) / np.where(at_sites > 0, at_sites, 1)[:, None]
        centred = data.design - means[data.site]
        kept = 1 / (1 + self.site_variance * at_sites)
        within = self._precision + centred.T @ (centred * weights[:, None])
        smoother = Smoother(self.lattice, self.variances, at_sites * kept, means, within)
        return Working(smoother, kept, kept * (totals @ response), centred.T @ response, weights, kernel.sum())

    def _update_effects(self, data: Data) -> float:
        """Smooth the real and the simulated data, and return the gain in the penalised log likelihood."""
        working, smoother = self.working, self.working.smoother
        weights = smoother.weights[:, None]
        truth = self.lattice.field(self._truth * self.lattice.per_knot(np.sqrt(self.variances))[:, None])
        responses = np.column_stack([working.response, weights * truth + np.sqrt(weights) * self._noise])
        target = smoother.gather(responses)
        target[: self.p, 0] += working.contrasts
        solution = smoother.solve(target, np.column_stack([self.effects, self._smoothed]), TOL * self._freedom)
        fitted = smoother.predictor(solution)
        self._smoothed, self._residuals = solution[:, 1:], responses - weights * fitted
        moved = self._advance(data, solution[:, 0], self.site_variance * self._residuals[:, 0])

        self._proposal = solution[:, 0]
        observed = smoother.weights > 0
        unexplained = (self._residuals[observed, 1:] ** 2 / weights[observed]).sum(axis=0).mean()
        self._freedom = max(float(observed.sum() - unexplained), 1.0)
        layers = field_variance(smoother, fitted[:, 1:] - truth, self._dimensions).at_sites
        self._uncertainty = working.kept * (working.kept * layers + self.site_variance)
        return moved

    def _advance(self, data: Data, effects: Floats, site_effects: Floats) -> float:
        """Move towards the working model's solution, halving the step until the objective rises."""
        before = self.working.objective - self._penalty(self.effects, self.site_effects)
        for _ in range(30):
            eta = self._eta(data, effects, site_effects)
            after = data.expected(eta, self._uncertainty[data.site], self.values, 0)[0].sum()
            gain = after - self._penalty(effects, site_effects) - before
            if gain > -1e-9 * abs(before):
                self.effects, self.site_effects = effects, site_effects
                return float(gain)
            effects, site_effects = (effects + self.effects) / 2, (site_effects + self.site_effects) / 2
        return 0.0

    def _penalty(self, effects: Floats, site_effects: Floats) -> float:
        beta, knots = effects[: self.p], effects[self.p :]
        sites = site_effects @ site_effects / self.site_variance if self.site_variance else 0.0
        return float(beta @ self._precision @ beta + self.lattice.per_layer(knots**2) @ (1 / self.variances) + sites) / 2

    def _scoring(self, data: Data, totals: sparse.csr_array) -> tuple[Floats, float]:
        """The step in the log variances and then the log dispersions, by average information, and its gain.

        A variance is right when its layer is as large in the real data as in the simulated ones.
        """
        lattice, smoother, p = self.lattice, self.working.smoother, self.p
        knots, simulated = self._proposal[p:], self._smoothed[p:]
        sizes = lattice.per_layer(knots**2) / self.variances
        expected = lattice.per_layer(np.einsum("ij,ij->i", simulated, simulated)) / simulated.shape[1] / self.variances
        scores, curvatures = list((sizes - expected) / 2), list(sizes / 2)
        pulls = np.zeros((len(self.effects), len(sizes) + bool(self.site_variance) + len(self._free)))
        for level, layer in enumerate(lattice.layers):
            pulls[p:][layer, level] = knots[layer] / self.variances[level]
        spectrum = self._point_variances()
        if self.site_variance:
            spectrum = np.r_[spectrum, self.site_variance]
            squares = self.site_variance * column_dots(self._residuals, self._residuals)
            scores.append((squares[0] - squares[1:].mean()) / 2)
            effects = self.site_variance * self._residuals[:, 0]
            curvatures.append(effects**2 @ smoother.weights / 2)
            pulls[:, -1] = -smoother.gather(effects * smoother.weights)
        for column, which in enumerate(self._free, len(spectrum)):
            score, curvature, pull = self._dispersion(data, which)
            scores.append(score)
            curvatures.append(curvature)
            pulls[:, column] = smoother.gather(totals @ pull)
        information = np.diag(curvatures) - pulls.T @ smoother.approximate(pulls) / 2
        return scoring_step(spectrum, np.array(scores), information, self._scale)

    def _dispersion(self, data: Data, which: int) -> tuple[float, float, Floats]:
        """For the log of a family's parameter: the score, the curvature, and the derivative of each row's ℓ′."""
        eta, uncertainty = self._eta(data, self.effects, self.site_effects), self._uncertainty[data.site]
        uncertainty = uncertainty * self._freedom / (uncertainty @ self.working.weights)
        value, nudged = self.values[which], self.values.copy()
        nudged[which] *= np.exp(1e-3)
        level, slope, bend = (value * part[which] for part in data.likelihood.parameter_derivatives(eta, self.values, 2))
        beside = nudged[which] * data.likelihood.parameter_derivatives(eta, nudged, 1)[0][which].sum()
        return level.sum() + uncertainty @ bend / 2, abs(beside - level.sum()) / 1e-3, slope

    def _move_variances(self, step: Floats) -> None:
        layers, factors = len(self.variances), np.exp(step)
        self.variances = self.variances * factors[:layers]
        self._smoothed[self.p :] *= self.lattice.per_knot(np.sqrt(factors[:layers]))[:, None]
        if self.site_variance:
            self.site_variance *= factors[-1]
        else:
            self.values[self._free] *= factors[layers:]


DEBUG = False
TOL = 1e-3


def _weights(curvature: Floats) -> Floats:
    return np.maximum(-curvature, 1e-12 * np.abs(curvature).mean())
