"""Integrate over the hyperparameters, on a design that grows until it has found the posterior's shape."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nestlap.arrays import Floats
from nestlap.inference.approximation import Unsettled
from nestlap.inference.search import Objective, Point, attempt, positive_definite
from nestlap.inference.surrogate import Frame, Sample, Surrogate, squared_distances

Evaluate = Callable[[Callable[[Floats], Point | None], Floats], list[Point | None]]  # maps a task over rows of z

_NEARLY_GAUSSIAN = 0.25  # the misfit of a quadratic at the first points, in log density
_MOST_OBSERVATIONS = 1600  # heights and slopes in the surrogate, whose cost grows with their cube


class Integral(NamedTuple):
    """The design's points and weights, and a large sample for the hyperparameters' own marginals."""

    points: list[Point]
    weights: Floats
    sample: Sample


def _visit(
    objective: Objective, evaluate: Evaluate, known: Sequence[Point], frame: Frame, wanted: Floats
) -> list[Point]:
    """The objective at rows of z, each started from the nearest known point, and moved towards it if it fails."""
    standard = frame.standard(np.array([point.z for point in known]))

    def task(z: Floats) -> Point | None:
        near = known[int(squared_distances(frame.standard(z[None]), standard).argmin())]
        return attempt(objective, z, near) or attempt(objective, 0.5 * (z + near.z), near)

    found = [point for point in evaluate(task, wanted) if point is not None]
    if 2 * len(found) <= len(wanted):
        raise Unsettled
    return found


def _arrays(points: Sequence[Point]) -> tuple[Floats, Floats, Floats]:
    return np.array([p.z for p in points]), np.array([p.height for p in points]), np.array([p.gradient for p in points])


def gaussian_frame(z: Floats, curvature: Floats) -> Frame:
    """The Gaussian at z with a given precision."""
    return Frame(z, np.linalg.cholesky(np.linalg.inv(curvature)))


def star(
    objective: Objective, evaluate: Evaluate, mode: Point, curvature: Floats, radius: float
) -> tuple[list[Point], Floats]:
    """The mode and a point each way along every axis, with the curvature that their gradients show."""
    frame = gaussian_frame(mode.z, curvature)
    steps = radius * np.vstack([frame.root.T, -frame.root.T])
    points = [mode, *_visit(objective, evaluate, [mode], frame, mode.z + steps)]
    z, _, gradients = _arrays(points)
    secant = np.linalg.lstsq(frame.standard(z), (mode.gradient - gradients) @ frame.root, rcond=None)[0]
    inverse = np.linalg.inv(frame.root)
    return points, inverse.T @ positive_definite(secant, 0.05) @ inverse


def _is_nearly_gaussian(points: Sequence[Point], frame: Frame) -> bool:
    z, heights, gradients = _arrays(points)
    w = frame.standard(z)
    squares = (w**2).sum(axis=1)
    in_height, in_slope = np.ptp(heights + 0.5 * squares) / 2, np.abs(gradients @ frame.root + w).max() / 2
    return bool(max(in_height, in_slope) < _NEARLY_GAUSSIAN and squares[1:].min() > 1.0)


def _weights(w: Floats, sample: Sample, frame: Frame) -> Floats:
    """Each point's share of the sample, tilted as little as matches the sample's low moments."""
    draws = frame.standard(sample.z)
    share = np.bincount(squared_distances(draws, w).argmin(axis=1), sample.weights, len(w)) + 1e-12
    row, column = np.triu_indices(w.shape[1])

    def moments(x: Floats) -> Floats:
        squares = x * x
        return np.hstack([x, x[:, row] * x[:, column], 0.05 * squares * x, 0.01 * squares * squares])

    features = moments(w) - sample.weights @ moments(draws)
    tilt, ridge = np.zeros(features.shape[1]), 0.003
    for _ in range(30):  # Newton's method on the dual of the least relative entropy
        exponents = features @ tilt
        weights = share * np.exp(exponents - exponents.max())
        weights /= weights.sum()
        miss = weights @ features
        centred = features - miss
        step = np.linalg.solve((centred.T * weights) @ centred + ridge * np.eye(len(tilt)), miss + ridge * tilt)
        change = np.abs(centred @ step).max()
        if change < 1e-3:
            break
        tilt -= step / max(1.0, change / 2)
    return weights


def integrate(
    objective: Objective, evaluate: Evaluate, mode: Point, curvature: Floats, noise: float, tolerance: float
) -> Integral:
    """Explore a log posterior from near its mode.

    The design starts as a star. Unless a quadratic fits that, batches are added where the surrogate
    is least sure, until a batch changes it by less than `tolerance`, as an sd of log density under
    the posterior. The clock plays no part, so a fit repeats exactly.
    """
    dimension = len(mode.z)
    points, curvature = star(objective, evaluate, mode, curvature, max(np.sqrt(3), 1.1 * np.sqrt(dimension)))
    frame = gaussian_frame(mode.z + np.linalg.solve(curvature, mode.gradient), curvature)
    surrogate = Surrogate(frame, *_arrays(points), noise)
    most = min(12 + 30 * dimension, _MOST_OBSERVATIONS // (dimension + 1))
    batch, settled = max(4, 2 * dimension), _is_nearly_gaussian(points, frame)
    while not settled and len(points) + batch <= most:
        frame = surrogate.sample(frame, 2048).frame()
        sample = surrogate.sample(frame, 2048)
        points += _visit(objective, evaluate, points, frame, surrogate.least_known(sample, batch))
        surrogate = Surrogate(frame, *_arrays(points), noise)
        after = surrogate(sample.z)
        # Both densities weigh the change, so that a tail that has just appeared counts too.
        mass = sample.weights * (1 + np.exp(np.minimum(after - sample.heights, 30)))
        change = np.clip(after - sample.heights, -3, 3)
        settled = np.cov(change, aweights=mass, ddof=0) < tolerance**2
    sample = surrogate.sample(surrogate.sample(frame, 2048).frame(), 2048 if dimension == 1 else 8192)
    frame = sample.frame()
    weights = _weights(frame.standard(_arrays(points)[0]), sample, frame)
    kept = np.flatnonzero(weights > 1e-4)
    return Integral([points[i] for i in kept], weights[kept] / weights[kept].sum(), sample)
