"""Climb to the hyperparameters' optimum."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nestlap.arrays import Floats
from nestlap.coordinates import Coordinate
from nestlap.inference.approximation import Unsettled
from nestlap.linalg import NotPositiveDefinite
from nestlap.parameters import Parameter

_MOST_STEPS = 200


class Chart:
    """The free hyperparameters as a point z, through their priors' maps or their searches'."""

    def __init__(self, parameters: Sequence[Parameter], *, priors: bool) -> None:
        self.free = np.array([i for i, parameter in enumerate(parameters) if parameter.fixed is None], dtype=np.intp)
        self.held = np.array([parameter.fixed or 0.0 for parameter in parameters])
        free = [parameters[i] for i in self.free]
        self.maps: list[Coordinate] = [parameter.prior if priors else parameter.search for parameter in free]
        self.sides = np.array([parameter.side() for parameter in free])
        self.restarts = [parameter.restarts for parameter in free]
        self.start = np.array([each.locate(parameter.start) for each, parameter in zip(self.maps, free, strict=True)])

    def values(self, z: Floats) -> Floats:
        """The values of all the hyperparameters, for z of shape (..., d)."""
        values = np.empty((*z.shape[:-1], len(self.held)))
        values[:] = self.held
        for i, (place, each) in enumerate(zip(self.free, self.maps, strict=True)):
            values[..., place] = each.value(z[..., i])
        return values

    def slopes(self, z: Floats) -> Floats:
        """The derivative of each free value by its own coordinate."""
        return np.array(
            [(each.value(at + 1e-5) - each.value(at - 1e-5)) / 2e-5 for each, at in zip(self.maps, z, strict=True)]
        )

    def information(self, z: Floats, by_values: Floats) -> Floats:
        """An information matrix for all the values, carried over to z."""
        slopes = self.slopes(z)
        return positive_definite(by_values[self.free][:, self.free] * np.outer(slopes, slopes), 0.0)


@dataclass(frozen=True)
class Point:
    """The objective and its gradient at z, with what was computed on the way."""

    z: Floats
    height: float
    gradient: Floats
    state: Any


Objective = Callable[[Floats, Point], Point]  # at z, started from a point nearby


class Ascent(NamedTuple):
    """Where an ascent ended, its estimate of the negative Hessian there, and whether it converged."""

    point: Point
    curvature: Floats
    converged: bool


def leeway(z: Floats, near: Point) -> float:
    """How roughly the nodes' mode may be found at a search's next z, as a squared distance in posterior sds."""
    promised = float(near.gradient @ (z - near.z))
    return 1e-3 * promised if promised > 10 else 0.0


def attempt(objective: Objective, z: Floats, near: Point) -> Point | None:
    """The objective at z, or None where arithmetic cannot reach it."""
    try:
        point = objective(z, near)
    except (Unsettled, NotPositiveDefinite, np.linalg.LinAlgError):
        return None
    return point if np.isfinite(point.height + point.gradient.sum()) else None


def positive_definite(matrix: Floats, floor: float) -> Floats:
    """The symmetric matrix with its eigenvalues' sizes, each at least `floor`."""
    eigenvalues, vectors = np.linalg.eigh(0.5 * (matrix + matrix.T))
    return (vectors * np.maximum(np.abs(eigenvalues), floor)) @ vectors.T


def _updated(curvature: Floats, step: Floats, fall: Floats) -> Floats:
    """BFGS, with Powell's damping to keep it positive definite."""
    expected = curvature @ step
    predicted, found = step @ expected, step @ fall
    if found < 0.2 * predicted:
        share = 0.8 * predicted / (predicted - found)
        fall = share * fall + (1 - share) * expected
    return curvature + np.outer(fall, fall) / (step @ fall) - np.outer(expected, expected) / predicted


def _advance(objective: Objective, here: Point, step: Floats, noise: float) -> Point | None:
    """Backtrack along a step until the objective rises."""
    for _ in range(3 if noise > 0.01 else 12):
        there, rise = attempt(objective, here.z + step, here), step @ here.gradient
        if there is not None and there.height - here.height >= 1e-3 * rise - noise:
            return there
        # The peak of the parabola through both heights and the first slope.
        step = step * (0.25 if there is None else np.clip(0.5 * rise / (rise + here.height - there.height), 0.1, 0.5))
    return None


def maximise(
    objective: Objective,
    here: Point,
    curvature: Floats | Callable[[Point], Floats],
    tolerance: float,
    noise: float = 0.0,
    bounded: slice = slice(None),
) -> Ascent:
    """A quasi-Newton ascent.

    Parameters
    ----------
    objective, here
    curvature : ndarray or callable
        The negative Hessian to start from, or a function that estimates it. That is asked anew
        while the optimum is far, and secant updates take over near it.
    tolerance : float
        The squared length, in standard errors, of a step that ends the ascent.
    noise : float
        The error in the objective's heights.
    bounded : slice
        The coordinates in which one step is at most 1, or a fifth of the way to zero where that is more.
    """
    matrix = curvature(here) if callable(curvature) else curvature
    for _ in range(_MOST_STEPS):
        step = np.linalg.solve(matrix, here.gradient)
        gain = float(step @ here.gradient)
        if gain < tolerance:
            return Ascent(here, matrix, True)
        step /= (np.abs(step) / np.maximum(1.0, 0.2 * np.abs(here.z)))[bounded].max(initial=1.0)
        there = _advance(objective, here, step, noise + 1e-12 * abs(here.height))
        if there is None:
            return Ascent(here, matrix, gain < 0.01 + 30 * noise)
        if callable(curvature) and gain > 4:
            matrix = curvature(there)
        if not callable(curvature) or gain < 100:
            matrix = _updated(matrix, there.z - here.z, here.gradient - there.gradient)
        here = there
    return Ascent(here, matrix, False)


def highest(chart: Chart, objective: Objective, climb: Callable[[Point], Ascent], start: Point) -> Ascent:
    """Climb from the start, and again from any of the chart's restarts that seems to lie below another peak."""
    best = first = climb(start)
    for i, (each, restarts) in enumerate(zip(chart.maps, chart.restarts, strict=True)):
        for value in (value for value in restarts if value > 4 * each.value(first.point.z[i])):
            z = first.point.z.copy()
            z[i] = each.locate(value)
            if best is first and (there := attempt(objective, z, first.point)):
                promise = there.height + np.delete(there.gradient**2 / first.curvature.diagonal(), i).sum()
                if there.gradient[i] > 0 or promise > first.point.height:
                    best = max(first, climb(there), key=lambda ascent: ascent.point.height)
    return best
