"""Joint estimation of the coefficients, the layers, their variances and the family's dispersion.

Each round takes a Newton step for the effects and a scoring step for the log variances. Scores and
weights are averaged over the uncertainty in η, which removes most of the bias that a mode has for
binary data and small counts. The traces that scoring needs come from a few data sets that are
simulated from the working model and smoothed beside the real one.
"""

import numpy as np

from nestlap.arrays import Floats
from nestlap.multiscale.lattice import MEAN_SQUARES, Lattice
from nestlap.multiscale.smoother import Smoother, column_dots
from nestlap.multiscale.spectrum import DRIFT, next_variance, scoring_step
from nestlap.multiscale.variance import mean_squares, variance_shape
from nestlap.multiscale.working import Data, Working

_MOST_ROUNDS = 60
_SOLVER_ERROR = 1e-3  # as a share of the posterior variance
_REACH = 10.0  # how far the log of a dispersion or an sd may move from its start


class Estimate:
    """The state of a fit, which carries over to more layers and to more data.

    Attributes
    ----------
    effects : ndarray
        The p coefficients, then the knots.
    site_effects : ndarray of shape (sites,)
        What is too local for the narrowest layer.
    variances : ndarray of shape (layers,)
        Of the knots.
    site_variance : float
        Zero if the sites' effects could not be told from the family's own dispersion.
    values : ndarray
        The family's parameters.
    freedom : float
        The effective number of parameters.
    working, smoother
        The linear model of the last round.
    """

    working: Working
    smoother: Smoother

    def __init__(self, lattice: Lattice, data: Data, precision: Floats, scale: float, rng: np.random.Generator) -> None:
        self.lattice, self._precision, self._scale, self._rng = lattice, precision, scale, rng
        self.p = data.design.shape[1]
        parameters = data.likelihood.parameters
        self.values = np.array([each.start if each.fixed is None else each.fixed for each in parameters], dtype=float)
        self._free = np.flatnonzero([each.fixed is None for each in parameters])

        start = data.likelihood.start()
        weights = np.abs(data.likelihood.derivatives(start, self.values, 2)[2])
        weighted = data.design * weights[:, None]
        beta = np.linalg.lstsq(weighted.T @ data.design + precision, weighted.T @ (start - data.offset))[0]
        left = np.average((start - data.offset - data.design @ beta) ** 2, weights=weights)
        left += data.sites / weights.sum()  # a field may hide in the noise of a site
        shares = np.exp(DRIFT / 2 * np.arange(len(lattice.layers)))
        self.variances = min(left, scale**2) * shares / shares.sum() / MEAN_SQUARES
        self.site_variance = next_variance(self.spectrum) if not self._free.size or data.is_replicated() else 0.0
        self._least_variance, self._start = self.variances[0] * np.exp(-2 * _REACH), self.values[self._free]
        self.effects = np.r_[beta, np.zeros(lattice.size)]
        self.site_effects, self._uncertainty = np.zeros(data.sites), np.zeros(data.sites)
        self.freedom = data.sites / 10

        draws = int(np.clip(24_000 // data.sites, 2, 16))  # a few suffice with many sites to average over
        self._noise, self._signs = self._draw_signs(data.sites, draws), self._draw_signs(lattice.size, draws)
        self._smoothed = np.zeros((len(self.effects), draws))

    @property
    def spectrum(self) -> Floats:
        """The prior variance of each layer at a point."""
        return MEAN_SQUARES * self.variances

    def deepen(self) -> None:
        """Add a layer, which starts at zero."""
        self.lattice.deepen()
        added, draws = len(self.lattice.knots[-1]), self._noise.shape[1]
        self.variances = np.r_[self.variances, next_variance(self.variances)]
        self.site_variance *= self.variances[-1] / self.variances[-2]
        self.effects = np.r_[self.effects, np.zeros(added)]
        self._signs = np.concatenate([self._signs, self._draw_signs(added, draws)])
        self._smoothed = np.concatenate([self._smoothed, np.zeros((added, draws))])

    def converge(self, data: Data, tolerance: float) -> bool:
        """Iterate until a round promises less than `tolerance` in log evidence, and say whether that happened.

        The tolerance grows with the degrees of freedom, since what matters is the error for each of them.
        """
        step, rate = np.zeros(len(self.variances) + bool(self.site_variance) + len(self._free)), 1.0
        for _ in range(_MOST_ROUNDS):
            self._move_variances(rate * step)
            eta = self._eta(data, self.effects, self.site_effects)
            self.working = working = Working(data, eta, self._uncertainty, self.values, self.site_variance)
            within = working.within + self._precision
            self.smoother = Smoother(self.lattice, self.variances, working.weights, working.design, within)
            effects, residuals = self._smooth()
            moved = self._advance(data, effects, self.site_variance * residuals[:, 0])
            self._measure_uncertainty(residuals[:, 1:])
            previous, (step, gain) = step, self._scoring(data, effects[self.p :], residuals)
            rate = rate / 2 if step @ previous < -0.5 * previous @ previous else min(1.5 * rate, 1.0)  # overshoot
            if gain < tolerance * (1 + self.freedom / 300) and moved < tolerance * (1 + self.freedom / 10):
                return True
        return False

    def errors(self) -> Floats:
        """Draws of the error in the effects."""
        return self._smoothed - np.concatenate([np.zeros_like(self._smoothed[: self.p]), self._simulated_knots()])

    def _draw_signs(self, size: int, draws: int) -> Floats:
        """Random signs, which estimate a trace with less noise than normals do."""
        return 2.0 * self._rng.integers(2, size=(size, draws)) - 1

    def _simulated_knots(self) -> Floats:
        return self._signs * self.lattice.per_knot(np.sqrt(self.variances))[:, None]

    def _eta(self, data: Data, effects: Floats, site_effects: Floats) -> Floats:
        field = self.lattice.field(effects[self.p :]) + site_effects
        return data.offset + data.design @ effects[: self.p] + field[data.site]

    def _smooth(self) -> tuple[Floats, Floats]:
        """The working model's effects, and the weighted residuals of the real data and then the simulated ones."""
        smoother, weights = self.smoother, self.working.weights[:, None]
        simulated = weights * self.lattice.field(self._simulated_knots()) + np.sqrt(weights) * self._noise
        responses = np.column_stack([self.working.response, simulated])
        target = smoother.gather(responses)
        target[: self.p, 0] += self.working.contrasts
        solution = smoother.solve(target, np.column_stack([self.effects, self._smoothed]), _SOLVER_ERROR * self.freedom)
        self._smoothed = solution[:, 1:]
        return solution[:, 0], responses - weights * smoother.predictor(solution)

    def _advance(self, data: Data, effects: Floats, site_effects: Floats) -> float:
        """Move towards these effects, halving the step until the objective rises, and return the rise."""
        before = self.working.objective - self._penalty(self.effects, self.site_effects)
        for _ in range(30):
            kernel = data.expected(self._eta(data, effects, site_effects), self._uncertainty, self.values, 0)[0]
            gain = kernel.sum() - self._penalty(effects, site_effects) - before
            if gain > -1e-9 * abs(before):
                self.effects, self.site_effects = effects, site_effects
                return float(gain)
            effects, site_effects = (effects + self.effects) / 2, (site_effects + self.site_effects) / 2
        return 0.0

    def _penalty(self, effects: Floats, site_effects: Floats) -> float:
        beta, knots = effects[: self.p], effects[self.p :]
        layers = self.lattice.per_layer(knots**2) @ (1 / self.variances)
        sites = site_effects @ site_effects / self.site_variance if self.site_variance else 0.0
        return float(beta @ self._precision @ beta + layers + sites) / 2

    def _measure_uncertainty(self, residuals: Floats) -> None:
        """Take the degrees of freedom, and the variance of η at each site, from the simulated data."""
        kept, weights = self.working.kept, self.working.weights
        observed = weights > 0
        self.freedom = max(float(np.sum(1 - (kept * mean_squares(residuals))[observed] / weights[observed])), 1.0)
        layers = variance_shape(self.smoother, self.smoother.predictor(self.errors())).at_sites
        self._uncertainty = kept * (kept * layers + self.site_variance)

    def _scoring(self, data: Data, knots: Floats, residuals: Floats) -> tuple[Floats, float]:
        """The step in the log variances and then the log dispersions, by average information, and its gain.

        A variance is right when its layer is as large in the real data as in the simulated ones. Each
        parameter has a score, a curvature at fixed effects, and a pull on the effects, whose response to
        that pull takes away from the curvature.
        """
        lattice, p, kept = self.lattice, self.p, self.working.kept
        sizes = lattice.per_layer(knots**2) / self.variances
        expected = lattice.per_layer(mean_squares(self._smoothed[p:])) / self.variances
        spectrum, local = self.spectrum, [self._dispersion(data, which) for which in self._free.tolist()]
        if self.site_variance:
            squares = self.site_variance * column_dots(residuals, residuals)
            local.insert(0, ((squares[0] - squares[1:].mean()) / 2, squares[0] / 2, residuals[:, 0]))
            spectrum = np.r_[spectrum, self.site_variance]
        scores, curvatures, site_pulls = map(np.array, zip(*local, strict=True))

        on_effects = np.zeros((len(self.effects), len(sizes) + len(local)))
        for level, layer in enumerate(lattice.layers):
            on_effects[p:][layer, level] = knots[layer] / self.variances[level]
        passed = site_pulls * kept
        information = np.diag(np.r_[sizes / 2, curvatures])
        if self.site_variance:
            information[len(sizes) :, len(sizes) :] -= self.site_variance * passed @ site_pulls.T / 2
            passed[0] -= site_pulls[0]  # this pull is on the sites' effects, not on η
        on_effects[:, len(sizes) :] = self.smoother.gather(passed.T)
        information -= on_effects.T @ self.smoother.approximate(on_effects) / 2

        score = np.r_[(sizes - expected) / 2, scores]
        distance = np.log(self.values[self._free] / self._start) * np.sign(score[len(spectrum) :])
        stopped = np.r_[(spectrum < self._least_variance) & (score[: len(spectrum)] < 0), distance > _REACH]
        return scoring_step(spectrum, score, information, self._scale, ~stopped)

    def _dispersion(self, data: Data, which: int) -> tuple[float, float, Floats]:
        """For the log of a family's parameter: the score, the curvature, and the derivative of each site's ℓ′."""
        eta, uncertainty = self._eta(data, self.effects, self.site_effects), self._uncertainty[data.site]
        uncertainty *= self.freedom / (uncertainty @ self.working.row_weights)  # leverages add up to the freedom
        derivatives = data.likelihood.parameter_derivatives(eta, self.values, 2)
        level, slope, bend = (self.values[which] * part[which] for part in derivatives)
        nudged = self.values.copy()
        nudged[which] *= np.exp(1e-3)
        beside = nudged[which] * data.likelihood.parameter_derivatives(eta, nudged, 1)[0][which]
        return level.sum() + uncertainty @ bend / 2, abs(np.sum(beside - level)) / 1e-3, data.totals @ slope

    def _move_variances(self, step: Floats) -> None:
        layers, sites, dispersions = np.split(np.exp(step), [len(self.variances), len(step) - len(self._free)])
        self.variances = self.variances * layers
        self._smoothed[self.p :] *= self.lattice.per_knot(np.sqrt(layers))[:, None]
        self.site_variance *= sites.prod()
        self.values[self._free] *= dispersions
