"""Integrate over the hyperparameters, on a design that grows until it has found the posterior's shape."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nestlap.arrays import Floats, Ints, Mask
from nestlap.inference.approximation import Unsettled
from nestlap.inference.search import Objective, Point, attempt, positive_definite
from nestlap.inference.surrogate import Frame, Surrogate, squared_distances
from nestlap.inference.warp import Warp

Evaluate = Callable[[Callable[[Floats], Point | None], Floats], list[Point | None]]  # maps a task over rows of z

_DEAR = 1e6  # operations in one evaluation
_MOST_OBSERVATIONS = 1600  # heights and slopes in the surrogate, whose cost grows with their cube


class Integral(NamedTuple):
    """The design's points, their weights and the most central one, and a large sample of the hyperparameters."""

    points: list[Point]
    weights: Floats
    typical: int
    sample: Floats
    sample_weights: Floats
    log_integral: float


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


def _low_moments(w: Floats) -> Floats:
    """The first two moments of each row, and with less say the third and fourth."""
    row, column = np.triu_indices(w.shape[1])
    return np.hstack([w, w[:, row] * w[:, column], 0.05 * w * w * w, 0.01 * (w * w) ** 2])


def _tilted(shares: Floats, misses: Floats) -> Floats:
    """The weights nearest to the shares, in relative entropy, under which the misses all but average zero."""
    tilt, ridge = np.zeros(misses.shape[1]), 0.003
    for _ in range(30):  # Newton's method on the dual
        exponents = misses @ tilt
        weights = shares * np.exp(exponents - exponents.max())
        weights /= weights.sum()
        centred = misses - weights @ misses
        step = np.linalg.solve(
            (centred.T * weights) @ centred + ridge * np.eye(len(tilt)), weights @ misses + ridge * tilt
        )
        change = np.abs(centred @ step).max()
        if change < 1e-3:
            break
        tilt -= step / max(1.0, change / 2)
    return weights


def _thinned(w: Floats, draws: Floats, masses: Floats, most: int) -> tuple[Ints, Floats]:
    """At most so many of the points, weighted by the sample around each and then to match its moments."""
    misses, kept = _low_moments(w) - masses @ _low_moments(draws), np.arange(len(w))
    shares = np.bincount(squared_distances(draws, w).argmin(axis=1), masses, len(w)) + 1e-12
    reach = 1 + (w * w).sum(axis=1)  # a point far out carries more of the variance
    while True:
        shares = _tilted(shares, misses[kept])
        count = min(max(most, 3 * len(kept) // 4), int(np.sum(shares * reach[kept] > 1e-3)))
        if count == len(kept):
            return kept, shares
        chosen = np.sort(np.argsort(-shares * reach[kept])[:count])
        shares = np.bincount(squared_distances(w[kept], w[kept[chosen]]).argmin(axis=1), shares, count) + 1e-12
        kept = kept[chosen]


def integrate(
    objective: Objective,
    evaluate: Evaluate,
    mode: Point,
    curvature: Floats,
    closed: Mask,
    noise: float,
    tolerance: float,
    work: float,
) -> Integral:
    """Explore a log posterior from near its mode.

    The design starts as a star. Batches are then added where the surrogate may be missing most mass,
    until that is less than `tolerance` of the whole. The clock plays no part, so a fit repeats exactly.
    """
    dimension = len(mode.z)
    points, curvature = star(objective, evaluate, mode, curvature, max(np.sqrt(3), 1.1 * np.sqrt(dimension)))
    frame = gaussian_frame(mode.z + np.linalg.solve(curvature, mode.gradient), curvature)
    warp = Warp(closed, mode.z)
    warped = Frame.fitted(warp(frame.sample(256)).u, np.full(256, 1 / 256))
    surrogate = Surrogate(warp, warped, *_arrays(points), noise)
    most = min(12 + 30 * dimension, _MOST_OBSERVATIONS // (dimension + 1))
    # A posterior that is wide beside its prior is seldom as Gaussian as a few points make it look.
    suspicion = 4 * len(points) * np.linalg.norm(frame.root, axis=1).max()
    sample, change = surrogate.sample(1024), 1.0
    while True:
        surrogate = Surrogate(warp, Frame.fitted(sample.u, sample.weights), *_arrays(points), noise)
        batch = min(max(2, 2 * dimension, len(points) // 6 * 2), most - len(points))
        if batch < 2:
            break
        wanted, missing = surrogate.least_known(batch, suspicion / len(points))
        # Where points are dear, a last batch that changed little outweighs some of the surrogate's cautious doubt.
        if missing < tolerance * (4 if work > _DEAR and change < 0.4 * tolerance else 1):
            break
        points += _visit(objective, evaluate, points, frame, wanted)
        sample = Surrogate(warp, surrogate.frame, *_arrays(points), noise).sample(1024)
        change = 0.5 * np.abs(sample.weights - surrogate.sample(1024).weights).sum()
    sample = surrogate.sample(2048 if dimension == 1 else 8192)
    warped = Frame.fitted(sample.u, sample.weights)
    standard = warped.standard(warp(_arrays(points)[0]).u)
    # Every prediction pays for each point that is kept, and a large model's nodes hardly depend on which.
    most_kept = int(min(48, 2e8 / work))
    kept, weights = _thinned(standard, warped.standard(sample.u), sample.weights, max(most_kept, 2 * dimension + 1))
    typical = int((standard[kept] ** 2).sum(axis=1).argmin())
    return Integral([points[i] for i in kept], weights, typical, sample.z, sample.weights, sample.log_integral)
