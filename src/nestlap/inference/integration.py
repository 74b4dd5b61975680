"""Integrate over the hyperparameters, on a design that grows until it has found the posterior's shape."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from nestlap.arrays import Floats
from nestlap.inference.approximation import Unsettled
from nestlap.inference.copula import Copula
from nestlap.inference.search import Objective, Point, attempt, maximise, positive_definite
from nestlap.inference.sobol import normal_points
from nestlap.inference.surrogate import Frame, Surrogate, squared_distances
from nestlap.inference.thinning import thinned, tilted
from nestlap.inference.warp import Warp

_DEAR = 1e6  # operations in one evaluation
_HEAVY = 0.002  # a weight in the final sample that is not taken on trust
_STRIDE = 2.5  # prior sds, the most that a new point lies beyond the known ones
_FALSE_MODE = 6.0  # a point so much higher shows that the design is around the wrong place
_MOST_KRIGED = 8  # hyperparameters; beyond them a copula is as accurate, and far cheaper
_MOST_OBSERVATIONS = 1600  # heights and slopes in the surrogate, whose cost grows with their cube
_MOST_BATCHES, _LEAST_EFFECTIVE = 8, 8  # of a copula's design, and the effective size that its points must reach


class Integral(NamedTuple):
    """The design, its kept points with their weights and the most central, and a sample of the hyperparameters."""

    visited: list[Point]
    points: list[Point]
    weights: Floats
    typical: int
    sample: Floats
    sample_weights: Floats
    log_integral: float
    converged: bool = True

    @property
    def covariance(self) -> Floats:
        return Frame.fitted(self.sample, self.sample_weights).covariance


class Explorer(NamedTuple):
    """A log posterior, the error in it, the arithmetic that one point takes, and a map of a task over threads."""

    objective: Objective
    noise: float
    work: float
    map: Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]

    def visit(self, known: Sequence[Point], frame: Frame, wanted: Floats) -> list[Point]:
        """The objective at rows of z, each started from the nearest known point, and moved towards it if it fails."""
        standard = frame.standard(np.array([point.z for point in known]))

        def task(z: Floats) -> Point | None:
            near = known[int(squared_distances(frame.standard(z[None]), standard).argmin())]
            tried = (attempt(self.objective, place, near) for place in (z, 0.5 * (z + near.z)))
            return next((point for point in tried if point and _is_plausible(point, near)), None)

        found = [point for point in self.map(task, wanted) if point is not None]
        if 2 * len(found) <= len(wanted):
            raise Unsettled
        return found


def _is_plausible(point: Point, near: Point) -> bool:
    """Whether the slopes at either end can explain the rise to a point. An approximation that breaks down may leap."""
    step = point.z - near.z
    return bool(point.height - near.height < 3 + 2 * max(step @ near.gradient, step @ point.gradient, 0))


def _arrays(points: Sequence[Point]) -> tuple[Floats, Floats, Floats]:
    return np.array([p.z for p in points]), np.array([p.height for p in points]), np.array([p.gradient for p in points])


def gaussian_frame(z: Floats, curvature: Floats) -> Frame:
    """The Gaussian at z with a given precision."""
    return Frame(z, np.linalg.cholesky(np.linalg.inv(curvature)))


def star(explorer: Explorer, mode: Point, curvature: Floats, radius: float) -> tuple[list[Point], Floats]:
    """The mode and a point each way along every axis, with the curvature that their gradients show."""
    frame = gaussian_frame(mode.z, curvature)
    steps = radius * np.vstack([frame.root.T, -frame.root.T])
    points = [mode, *explorer.visit([mode], frame, mode.z + steps)]
    z, _, gradients = _arrays(points)
    secant = np.linalg.lstsq(frame.standard(z), (mode.gradient - gradients) @ frame.root, rcond=None)[0]
    inverse = np.linalg.inv(frame.root)
    return points, inverse.T @ positive_definite(secant, 0.05) @ inverse


def integrate(explorer: Explorer, mode: Point, curvature: Floats, sides: Floats, tolerance: float) -> Integral:
    """Explore a log posterior from near its mode. The clock plays no part, so a fit repeats exactly."""
    if len(mode.z) > _MOST_KRIGED:
        return _by_copula(explorer, mode, curvature, sides, tolerance)
    points, curvature = star(explorer, mode, curvature, max(np.sqrt(3), 1.1 * np.sqrt(len(mode.z))))
    frame = gaussian_frame(mode.z + np.linalg.solve(curvature, mode.gradient), curvature)
    return _by_kriging(explorer, points, frame.sample(256), np.full(256, 1 / 256), sides, tolerance)


def resumed(explorer: Explorer, earlier: Integral, sides: Floats, tolerance: float) -> Integral:
    """Explore a log posterior again, after a small change that the visited points already have."""
    if len(sides) > _MOST_KRIGED:
        return _by_copula(explorer, _top(earlier.visited), np.linalg.inv(earlier.covariance), sides, tolerance)
    return _by_kriging(explorer, list(earlier.visited), earlier.sample, earlier.sample_weights, sides, tolerance)


def _top(points: Sequence[Point]) -> Point:
    return max(points, key=lambda point: point.height)


def _by_kriging(
    explorer: Explorer, points: list[Point], guess: Floats, masses: Floats, sides: Floats, tolerance: float
) -> Integral:
    """Add to points that begin with the mode, where the surrogate may miss most mass, until that is `tolerance`."""
    dimension, noise, warp, frame = len(sides), explorer.noise, Warp(sides, points[0].z), Frame.fitted(guess, masses)
    surrogate = Surrogate(warp, Frame.fitted(warp(guess).u, masses), *_arrays(points), noise)
    most = min(12 + 30 * dimension, _MOST_OBSERVATIONS // (dimension + 1))
    # A posterior that is wide beside its prior is seldom as Gaussian as a few points make it look.
    suspicion = 4 * (2 * dimension + 1) * np.linalg.norm(frame.root, axis=1).max()
    sample, change = surrogate.sample(1024), 1.0
    while True:
        surrogate = Surrogate(warp, Frame.fitted(sample.u, sample.weights), *_arrays(points), noise)
        batch = min(max(2, 2 * dimension, len(points) // 6 * 2), most - len(points))
        if batch < 2:
            break
        wanted, missing = surrogate.least_known(batch, suspicion / len(points))
        # Where points are dear, the surrogate's doubt is discounted: it falls far more slowly than the error does
        # as a design grows long, and a last batch that changed little outweighs some of it.
        allowed = tolerance * max(1.0, (explorer.work > _DEAR) * len(points) / (8 * dimension)) ** 2
        if missing < allowed * (4 if change < 0.4 * allowed else 1):
            break
        known = _arrays(points)[0]
        points += explorer.visit(points, frame, wanted.clip(known.min(axis=0) - _STRIDE, known.max(axis=0) + _STRIDE))
        if (top := _top(points)).height > points[0].height + _FALSE_MODE:
            ascent = maximise(explorer.objective, top, np.linalg.inv(frame.covariance), 0.01, 3 * noise)
            return integrate(explorer, ascent.point, ascent.curvature, sides, tolerance)
        surrogate = Surrogate(warp, surrogate.frame, *_arrays(points), noise)
        sample, change = surrogate.sample(1024), surrogate.change(sample) if explorer.work > _DEAR else 1.0
    count = 2048 if dimension == 1 else 8192
    sample = surrogate.sample(count)
    for _ in range(5):  # far from every point, the surrogate may give mass to a place that has none
        heaviest = np.argsort(-sample.weights)[: 2 * dimension]
        heaviest = heaviest[(sample.weights[heaviest] > _HEAVY) & surrogate.is_far(sample.u[heaviest])]
        if not heaviest.size:
            break
        points += explorer.visit(points, frame, sample.z[heaviest])
        surrogate = Surrogate(warp, surrogate.frame, *_arrays(points), noise)
        sample = surrogate.sample(count)
    warped = Frame.fitted(sample.u, sample.weights)
    standard = warped.standard(warp(_arrays(points)[0]).u)
    # Every prediction pays for each point that is kept, and a large model's nodes hardly depend on which.
    most_kept = int(min(48, 2e8 / explorer.work))
    kept, weights = thinned(standard, warped.standard(sample.u), sample.weights, max(most_kept, 2 * dimension + 1))
    typical = int((standard[kept] ** 2).sum(axis=1).argmin())
    return Integral(points, [points[i] for i in kept], weights, typical, sample.z, sample.weights, sample.log_integral)


def _by_copula(explorer: Explorer, mode: Point, curvature: Floats, sides: Floats, tolerance: float) -> Integral:
    """Draw each batch from a copula fitted to the gradients so far. The batches together are an importance sample."""
    dimension, marks, warp = len(mode.z), np.array([[-2.0], [0.0], [2.0]]), Warp(sides, mode.z)
    frame = gaussian_frame(mode.z + np.linalg.solve(curvature, mode.gradient), curvature)
    copulas = [Copula.gaussian(frame.centre, frame.covariance)]
    pairs, points = dimension + (8 if explorer.work > _DEAR else 24), list[Point]()
    for normal in np.split(normal_points(2048, dimension)[: _MOST_BATCHES * pairs], _MOST_BATCHES):
        points += (batch := explorer.visit([mode, *points], frame, copulas[-1].sample(np.vstack([normal, -normal]))))
        z, heights, gradients = _arrays(points)
        ratios = heights - special.logsumexp([each.log_density(z) for each in copulas], axis=0) - np.log(2 * pairs)
        tempered = np.exp(0.5 * np.minimum(ratios - np.quantile(ratios, 0.8), 0.0))
        copulas.append(copulas[-1].refitted(warp, z, gradients, tempered))
        if np.abs(copulas[-2].scores(copulas[-1].at(marks))[0] - marks).max() < 5 * tolerance:
            break
    scores = copulas[-1].scores(z[-len(batch) :])[0]
    weights = tilted(tempered[-len(batch) :] + 1e-12, np.hstack([scores, 0.5 * (scores**2 - 1)]))
    sample, typical = copulas[-1].sample(normal_points(4096, dimension)), int((scores**2).sum(axis=1).argmin())
    found = np.square(special.softmax(ratios)).sum() < 1 / _LEAST_EFFECTIVE
    return Integral(
        points, batch, weights, typical, sample, np.full(4096, 1 / 4096), special.logsumexp(ratios), bool(found)
    )
