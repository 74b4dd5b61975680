"""Maximum Laplace likelihood, with standard errors from the full Hessian.

The search does not move the coefficients β themselves but a tilt λᵀβ of the joint density, so that
Newton's method still finds β with the other nodes. At λ = 0 they are at their joint mode, which
for a quadratic likelihood is the answer, and otherwise is close to it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import linalg

from nestlap.arrays import Floats, Mask
from nestlap.inference.approximation import Approximation
from nestlap.inference.laplace import average_information, laplace
from nestlap.inference.posterior import Component, Posterior
from nestlap.inference.problem import Prior, Problem
from nestlap.inference.search import Ascent, Chart, Point, attempt, highest, leeway, maximise
from nestlap.inference.surrogate import Frame
from nestlap.parameters import Parameter
from nestlap.workers import Workers

_AT_THE_OPTIMUM = 1e-6  # a squared distance in standard errors
_DIFFERENCE = 0.01  # the step of the Hessian's finite differences, in standard errors
_FEW_COEFFICIENTS, _MOST_PROBES = 8, 24
_FLAT = 0.1  # the least curvature granted to a hyperparameter that the data do not identify


class MaximumLikelihood:
    """A model at its optimum, from which `posterior` goes on. A point is the hyperparameters' z, then λ."""

    def __init__(self, problem: Problem, parameters: Sequence[Parameter], workers: Workers) -> None:
        self.problem, self.workers, self.chart = problem, workers, Chart(parameters, priors=False)
        self.hyper = slice(len(self.chart.start))
        integrated = problem.size > problem.maximised.size
        self.tilted = problem.maximised[: None if integrated and not problem.likelihood.quadratic else 0]
        first = self._objective(np.append(self.chart.start, np.zeros(len(self.tilted))), None)
        ascent = highest(self.chart, self._objective, partial(self._climb, curvature=self._information), first)
        self.optimum, self.curvature, self.converged = ascent

    @property
    def best(self) -> Approximation:
        """The approximation at the optimum."""
        return self.optimum.state

    def _climb(self, start: Point, curvature: Floats | Callable[[Point], Floats]) -> Ascent:
        noise = 1e-7 + self.problem.structure.error
        return maximise(self._objective, start, curvature, _AT_THE_OPTIMUM, noise, self.hyper)

    def _objective(self, z: Floats, near: Point | None) -> Point:
        self.workers.tick()
        tilt = np.zeros(self.problem.size)
        tilt[self.tilted] = z[self.hyper.stop :]
        start, stale = (near.state.centre, near.state.covariance) if near else (None, None)
        tolerance = 1e-9 + (leeway(z, near) if near else 0.0)
        found = laplace(Prior(self.problem, self.chart.values(z[self.hyper])), start, stale, tilt, tolerance)
        by_hyper = found.gradient[self.chart.free] * self.chart.slopes(z[self.hyper])
        return Point(z, found.log_evidence, np.append(by_hyper, (found.mean - found.centre)[self.tilted]), found)

    def _information(self, point: Point) -> Floats:
        information = np.zeros((0, 0))
        if self.hyper.stop:
            information = self.chart.information(point.z[self.hyper], average_information(point.state))
            # The average information vanishes at an sd's fold, where the likelihood is a parabola in z.
            z, gradient = point.z[self.hyper], point.gradient[self.hyper]
            folded = -gradient * z / (z * z + 1e-12) * (self.chart.sides != 0)
            information += np.diag(_FLAT + np.maximum(0.5 * np.abs(gradient), folded))
        return linalg.block_diag(information, point.state.covariance.columns(self.tilted)[self.tilted])

    def _differences(self, axes: Floats) -> tuple[Floats, Floats]:
        """The negative Hessian times each axis, and the derivative of the nodes along it."""
        here = self.optimum

        def along(axis: Floats) -> tuple[Floats, Floats]:
            there = self._objective(here.z + _DIFFERENCE * axis, here)
            return here.gradient - there.gradient, there.state.centre - here.state.centre

        falls, moves = np.empty(axes.shape), np.empty((self.problem.size, axes.shape[1]))
        for i, (fall, move) in enumerate(self.workers.map_factorising(along, axes.T, self.problem.work)):
            falls[:, i], moves[:, i] = fall / _DIFFERENCE, move / _DIFFERENCE
        return falls, moves

    def _hessian(self) -> tuple[Floats, Floats, Floats]:
        """Axes about one standard error long, the negative Hessian on them, and the nodes' derivatives along them."""
        explained, count = self.best.covariance.explained_by(self.tilted)[0], self.hyper.stop
        own = np.linalg.cholesky(np.linalg.inv(self.curvature[self.hyper, self.hyper] + np.eye(count)))
        axes = linalg.block_diag(own, np.linalg.inv(explained[self.tilted]).T)
        if len(self.tilted) <= _FEW_COEFFICIENTS:
            falls, moves = self._differences(axes)
            return axes, 0.5 * (axes.T @ falls + falls.T @ axes), moves
        falls, moves = self._differences(axes[:, :count])
        hessian, measured = linalg.block_diag(np.eye(count), self._by_coefficients(axes[:, count:])), axes.T @ falls
        hessian[:, :count], hessian[:count] = measured, measured.T
        return axes, 0.5 * (hessian + hessian.T), np.hstack([moves, explained])

    def _by_coefficients(self, axes: Floats) -> Floats:
        """The negative Hessian along λ, which is the identity but for the log-determinant's curvature.

        Lanczos's method finds the directions in which that is large. The rest are given their average.
        """
        size = axes.shape[1]
        basis, products = np.zeros((size, 0)), np.zeros((size, 0))
        probe = np.random.default_rng(0).choice([-1.0, 1.0], size)
        for _ in range(min(size, _MOST_PROBES)):
            for _ in range(2):
                probe = probe - basis @ (probe @ basis)
                probe /= np.linalg.norm(probe)
            basis = np.column_stack([basis, probe])
            probe = axes.T @ self._differences(axes @ probe[:, None])[0][:, 0]
            products = np.column_stack([products, probe])
            level = basis[:, 0] @ products[:, 0]
            if np.linalg.norm(products[:, 0] - level * basis[:, 0]) * np.sqrt(size) < 0.03:
                break
        excess = products - level * basis
        return level * np.eye(size) + excess @ basis.T + basis @ excess.T - basis @ (basis.T @ excess) @ basis.T

    def posterior(self) -> Posterior:
        """The estimates with their sampling covariance, in the form of a posterior with one component."""
        for _ in range(5):
            axes, hessian, moves = self._hessian()
            eigenvalues, vectors = np.linalg.eigh(hessian)
            if not self._escaped(axes @ vectors, eigenvalues):
                break
        # No direction is left wider than the search's coordinates mean anything.
        widest = 0.3 * _FLAT * ((axes @ vectors)[self.hyper] ** 2).sum(axis=0)
        root = vectors / np.sqrt(np.maximum(eigenvalues, np.maximum(widest, 1e-3)))
        found, sampling = self.best, moves @ root
        if not len(self.tilted):
            sampling = np.hstack([sampling, found.covariance.explained_by(self.problem.maximised)[0]])
        fixed, z = sampling[self.problem.fixed], self.optimum.z[self.hyper]
        draws, errors = z[None], (axes @ root)[self.hyper]
        if len(z):
            draws = _sampling_draws(z, errors, self.chart.sides != 0)
        return Posterior.of(
            [Component.of(replace(found, mean=found.centre))._replace(fixed_covariance=fixed @ fixed.T)],
            weights=np.ones(1),
            skew=np.zeros(0),
            typical=0,
            sampling=sampling,
            sample_values=self.chart.values(draws),
            sample_weights=np.full(len(draws), 1 / len(draws)),
            log_evidence=self.optimum.height,
            backend="ml",
            reason="Maximum likelihood was asked for.",
            converged=self.converged,
        )

    def _escaped(self, directions: Floats, curvatures: Floats) -> bool:
        """Climb on if the true Hessian shows that the search stopped early, or at a fold that is a saddle."""
        slopes = self.optimum.gradient @ directions
        if not len(slopes) or (
            curvatures[0] > -0.01 and (slopes**2 / np.maximum(curvatures, 0.01)).sum() < 100 * _AT_THE_OPTIMUM
        ):
            return False
        step = directions @ (
            slopes / np.maximum(np.abs(curvatures), 0.01) + np.copysign(0.5, slopes) * (curvatures < -0.01)
        )
        for share in (1.0, 0.2, 0.04):
            there = attempt(self._objective, self.optimum.z + share * step, self.optimum)
            if there is not None and there.height > self.optimum.height + 1e-5:
                inverse = np.linalg.inv(directions)
                curvature = (inverse.T * np.maximum(np.abs(curvatures), 0.01)) @ inverse
                self.optimum, self.curvature, self.converged = self._climb(there, curvature)
                return True
        return False


def _sampling_draws(z: Floats, errors: Floats, scales: Mask) -> Floats:
    """Wald's distribution of the estimates. That of an sd is logarithmic only beyond two standard errors from zero."""
    draws = Frame(z, np.linalg.cholesky(errors @ errors.T)).sample(2048)
    size, slope = np.sinh(z[scales]), np.cosh(z[scales])
    knee = 2 * slope * np.linalg.norm(errors[scales], axis=1)
    moved = np.arcsinh(size / knee) + (draws - z)[:, scales] * slope / np.hypot(size, knee)
    draws[:, scales] = np.arcsinh(knee * np.sinh(moved))
    return draws
