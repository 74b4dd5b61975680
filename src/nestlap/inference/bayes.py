"""The posterior: find the hyperparameters' mode, choose a method there, and integrate around it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from nestlap.arrays import Floats, Ints
from nestlap.coordinates import Floored
from nestlap.inference.approximation import Approximation, Unsettled
from nestlap.inference.carrying import Carried
from nestlap.inference.integration import Explorer, Integral, gaussian_frame, integrate, star
from nestlap.inference.laplace import average_information, laplace
from nestlap.inference.methods import LAPLACE, PROPAGATION, Discrepancy, Method, discrepancy, with_corrections
from nestlap.inference.posterior import Component, Posterior
from nestlap.inference.problem import Prior, Problem
from nestlap.inference.propagation import Propagated, propagate
from nestlap.inference.search import Chart, Objective, Point, attempt, highest, leeway, maximise
from nestlap.inference.warp import Warp
from nestlap.linalg import NotPositiveDefinite
from nestlap.parameters import Parameter
from nestlap.workers import Workers

_NEAR_THE_MODE = 0.01  # a squared distance in posterior sds; the design makes up the rest
_DEAR = 1e8  # operations in a correction, above which it is made at a few points and carried to the rest
_WIDE = 0.15  # a posterior sd, in prior sds, over which a method's error changes markedly


_Options = list[tuple[Method, Point]]


class _Measured(NamedTuple):
    """A cheap method's error at one place, and the method that measured it."""

    error: Discrepancy
    by: Method


class _Choice(NamedTuple):
    """A method with its log posterior, a point to start from, and why it was chosen."""

    method: Method
    objective: Objective
    start: Point
    reason: str
    measured: _Measured | None = None


class Bayes:
    """A model's hyperparameters near their mode, from which `posterior` goes on.

    Parameters
    ----------
    problem, parameters, workers
    mode : {"auto", "nested_laplace", "ep", "laplace"}
    """

    def __init__(self, problem: Problem, parameters: Sequence[Parameter], workers: Workers, mode: str) -> None:
        if problem.size >= len(problem.offset):
            parameters = [replace(p, prior=Floored(p.prior, p.floor)) if p.floor else p for p in parameters]
        self.problem, self.workers, self.asked, self.chart = problem, workers, mode, Chart(parameters, priors=True)

        def by_laplace(z: Floats, near: Point) -> Point:
            start, stale = near.state.centre, near.state.covariance
            return self._point(z, partial(laplace, start=start, stale=stale, tolerance=1e-6 + leeway(z, near)))

        first, objective, noise = self._point(self.chart.start, laplace), by_laplace, 0.0
        # Where the likelihood is not log-concave, Laplace's determinant can vanish: a spike to lure a search.
        self.spiky = mode in ("auto", "ep") and (first.state.sites.curvature < 0).any()
        if self.spiky and (smoothed := attempt(self._by_propagation, first.z, first)):
            first, objective, noise = smoothed, self._by_propagation, 3 * PROPAGATION.noise
        climb = partial(maximise, objective, curvature=self._information, tolerance=_NEAR_THE_MODE, noise=noise)
        self.mode, self.curvature, self.converged = highest(self.chart, objective, climb, first)
        self.best: Approximation = self.mode.state

    def _point(self, z: Floats, approximate: Callable[[Prior], Approximation]) -> Point:
        self.workers.tick()
        return self._with_prior(z, approximate(Prior(self.problem, self.chart.values(z))))

    def _by_propagation(self, z: Floats, near: Point) -> Point:
        return self._point(z, lambda prior: propagate(prior, near.state.sites).approximation)

    def _with_prior(self, z: Floats, found: Approximation) -> Point:
        height = found.log_evidence - 0.5 * (z @ z + len(z) * np.log(2 * np.pi))
        return Point(z, height, found.gradient[self.chart.free] * self.chart.slopes(z) - z, found)

    def _information(self, point: Point) -> Floats:
        if not len(point.z):
            return np.zeros((0, 0))
        information = self.chart.information(point.z, average_information(point.state))
        return information + np.diag(1 + 0.5 * np.abs(point.gradient))

    def _objective(self, method: Method) -> Objective:
        """The log posterior by one method, whose points keep no factor."""
        stale = self.best.covariance

        def objective(z: Floats, near: Point) -> Point:
            return _light(self._point(z, lambda prior: method.approximate(prior, near.state, stale)))

        return objective

    def posterior(self, groupings: Sequence[Ints | None], tolerance: float) -> Posterior:
        """The posterior by the method that was asked for or, for "auto", by the cheapest that is accurate."""
        mode, objective, start = self.asked, self._objective(LAPLACE), _light(self.mode)
        if mode == "laplace":
            return self._at_the_mode(objective, start)
        if self.problem.likelihood.quadratic:
            reason = "Laplace's approximation is exact for this family."
        elif mode == "nested_laplace":
            reason = "Nested Laplace was asked for."
        else:
            try:
                return self._integrated(self._chosen(groupings, forced=mode == "ep"), tolerance)
            except (Unsettled, NotPositiveDefinite, np.linalg.LinAlgError):
                reason = (
                    "Expectation propagation did not settle on this likelihood, so the fit fell back on nested Laplace."
                )
                start = objective(start.z, start)
        return self._integrated(_Choice(LAPLACE, objective, start, reason), tolerance)

    def _probe(self, mode: Point) -> Floats:
        """Where to measure a method's error. Larger variances are harder, and a wide posterior reaches them."""
        spread = np.sqrt(np.linalg.inv(self.curvature).diagonal())
        return mode.z + spread * (spread > _WIDE)

    def _laplace_at(self, z: Floats) -> Point:
        if not self.spiky and (z == self.mode.z).all():
            return self.mode
        return self._point(z, partial(laplace, start=self.best.centre, stale=self.best.covariance))

    def _compared(self, groupings: Sequence[Ints | None], forced: bool) -> tuple[_Options, Discrepancy]:
        """The methods that may serve, from cheap to accurate, at one place; and how far off Laplace is."""
        z, covariance = self._probe(self.mode), np.linalg.inv(self.curvature)
        plain, allowed = self._laplace_at(z), not (forced or self.spiky)
        propagated = propagate(plain.state.prior, (self.best if self.spiky else plain.state).sites)
        mode = self._with_prior(z, propagated.approximation)
        error = discrepancy(plain, mode, covariance)
        if allowed and error.constant(covariance):
            return [(LAPLACE, plain), *self._refinements(z, propagated, groupings)], error
        mode = _light(mode)
        del plain, propagated  # each holds a factor
        mode = self._mode_by_propagation(mode)
        z = self._probe(mode)
        options = self._refinements(
            z, propagate(Prior(self.problem, self.chart.values(z)), mode.state.sites), groupings
        )
        if allowed and error.steady(covariance):  # it was only measured too far from this mode
            options.insert(0, (LAPLACE, self._laplace_at(z)))
        return options, error

    def _mode_by_propagation(self, start: Point) -> Point:
        # Laplace's curvature is no guide where its mode is far off, as on the plateau near an sd of zero.
        objective = self._by_propagation
        mode, self.curvature, _ = maximise(objective, objective(start.z, start), self._information, 0.1, 0.03)
        return _light(mode)

    def _refinements(self, z: Floats, propagated: Propagated, groupings: Sequence[Ints | None]) -> _Options:
        return [(method, self._with_prior(z, found)) for method, found in with_corrections(propagated, groupings)]

    def _chosen(self, groupings: Sequence[Ints | None], forced: bool) -> _Choice:
        """The cheapest method whose error, measured against the most accurate, can be carried."""
        (*options, (finest, best)), laplaces = self._compared(groupings, forced)
        covariance = np.linalg.inv(self.curvature)
        for method, point in options:
            error = discrepancy(point, best, covariance)
            laplaces = error if method is LAPLACE else laplaces
            if error.constant(covariance) or (method is PROPAGATION and finest.extra_work >= _DEAR):
                pair = _light(point), _light(best)
                carried = Carried(self._objective(method), [pair], Warp(self.chart.sides, best.z))
                reason = _reason(laplaces, f"{method.description}, adjusted to agree with {finest.description}")
                return _Choice(method, carried, carried.added(pair[0]), reason, _Measured(error, finest))
        return _Choice(finest, self._objective(finest), _light(best), _reason(laplaces, finest.description))

    def _explorer(self, method: Method, objective: Objective) -> Explorer:
        spread = partial(self.workers.map_factorising, work=self.problem.work + method.extra_work)
        return Explorer(objective, method.noise, self.problem.work, spread)

    def _integrated(self, choice: _Choice, tolerance: float) -> Posterior:
        (method, objective, start, reason, measured), converged = choice, self.converged
        integral = _single(start, np.zeros((1, 0)), start.height)
        if len(start.z):
            mode, curvature, found = maximise(objective, start, self.curvature, 10 * _NEAR_THE_MODE, 3 * method.noise)
            converged = found and (converged or method is not LAPLACE)
            # An error that varies is measured again where the posterior lies, so a rough exploration comes first.
            varies = measured is not None and not measured.error.constant(np.linalg.inv(self.curvature))
            explorer = self._explorer(method, objective)
            integral = integrate(explorer, mode, curvature, self.chart.sides, (6 if varies else 1) * tolerance)
            if (
                measured
                and isinstance(objective, Carried)
                and (varies or not measured.error.constant(0.5 * integral.covariance))
            ):
                finest = self._explorer(measured.by, self._objective(measured.by))
                objective, integral = objective.remeasured(explorer, finest, integral, self.chart.sides, tolerance)
        posterior = self._summarised(integral, method.backend, reason, converged and integral.converged)
        return objective.adjusted(self.problem, posterior, integral) if isinstance(objective, Carried) else posterior

    def _at_the_mode(self, objective: Objective, start: Point) -> Posterior:
        mode, curvature, converged = maximise(objective, start, self.curvature, 1e-6, 1e-6)
        draws, log_evidence = np.zeros((1, 0)), mode.height
        if len(mode.z):
            curvature = star(self._explorer(LAPLACE, objective), mode, curvature, 0.1)[1]
            draws = gaussian_frame(mode.z, curvature).sample(4096)
            log_evidence += 0.5 * (len(mode.z) * np.log(2 * np.pi) - np.linalg.slogdet(curvature)[1])
        gaussian = replace(mode, state=mode.state._replace(mean=mode.state.centre, skew=np.zeros(0)))
        reason = "One Gaussian at the hyperparameters' mode was asked for."
        return self._summarised(_single(gaussian, draws, log_evidence), "laplace", reason, converged)

    def _summarised(self, integral: Integral, backend: str, reason: str, converged: bool) -> Posterior:
        points, typical = integral.points, integral.typical
        return Posterior.of(
            [point.state for point in points],
            weights=integral.weights,
            skew=points[typical].state.skew,
            typical=typical,
            sampling=np.zeros((self.problem.size, 0)),
            sample_values=self.chart.values(integral.sample),
            sample_weights=integral.sample_weights,
            log_evidence=float(integral.log_integral),
            backend=backend,
            reason=reason,
            converged=converged,
        )


def _reason(laplaces: Discrepancy, used: str) -> str:
    return f"Laplace was off by {laplaces}. The fit uses {used}."


def _light(point: Point) -> Point:
    return replace(point, state=Component.of(point.state))


def _single(point: Point, draws: Floats, log_evidence: float) -> Integral:
    return Integral([point], [point], np.ones(1), 0, draws, np.full(len(draws), 1 / len(draws)), log_evidence)
