"""Carry a cheap method's error, measured against a dear one at a few points, to the whole posterior."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from operator import iadd

import numpy as np

from nestlap.arrays import Floats
from nestlap.inference.covariance import inverse_root
from nestlap.inference.integration import Explorer, Integral, resumed
from nestlap.inference.posterior import Component, Posterior
from nestlap.inference.problem import Problem
from nestlap.inference.search import Objective, Point, attempt
from nestlap.inference.surrogate import Frame
from nestlap.inference.warp import Warp
from nestlap.workers import spread

_MOST_ROUNDS = 3
_LEVERAGE = 0.3  # for each coefficient of a linear fit, the most that measurements leave on average over the posterior


class Carried:
    """A cheap objective plus its error. The states of all points are components, of the cheap method.

    The error in the log posterior is a quadratic through the measured heights and slopes, which one
    measurement leaves linear. The error in the nodes is linear. Both are in warped coordinates, so that
    they level off as an sd nears zero.

    Parameters
    ----------
    objective : callable
    pairs : sequence
        Points by the cheap method, each with the dear method's at the same place.
    warp : Warp
    """

    def __init__(self, objective: Objective, pairs: Sequence[tuple[Point, Point]], warp: Warp) -> None:
        self.objective, self.pairs, self.warp = objective, pairs, warp
        at = warp(np.array([before.z for before, _ in pairs]))
        self.places, self.origin, offsets = at.u, at.u[0], at.u - at.u[0]
        self.blend = np.linalg.pinv(np.column_stack([np.ones(len(offsets)), offsets]))
        pulls = np.array([after.gradient - before.gradient for before, after in pairs]) / at.slopes
        linear = self.blend @ pulls
        self.pull, self.bend = linear[0], 0.5 * (linear[1:] + linear[1:].T)
        rises = np.array([after.height - before.height for before, after in pairs])
        left = self.blend @ (rises - offsets @ self.pull - 0.5 * ((offsets @ self.bend) * offsets).sum(axis=1))
        self.rise, self.pull = left[0], self.pull + left[1:]

    def __call__(self, z: Floats, near: Point) -> Point:
        return self.added(self.objective(z, near))

    def added(self, point: Point, sign: float = 1.0) -> Point:
        """A point with the error added to its height and its gradient, or taken away again."""
        at = self.warp(point.z[None])
        offset = at.u[0] - self.origin
        rise, pull = self.rise + offset @ (self.pull + 0.5 * self.bend @ offset), self.pull + self.bend @ offset
        return replace(point, height=point.height + sign * rise, gradient=point.gradient + sign * pull * at.slopes[0])

    def remeasured(
        self, cheap: Explorer, dear: Explorer, integral: Integral, sides: Floats, tolerance: float
    ) -> tuple["Carried", Integral]:
        """Measure the error at more points and explore again, until the measurements span the posterior."""
        carried = self
        for again in range(_MOST_ROUNDS):
            rough = carried._unmeasured(integral, slack=2.0 if again else 1.0)
            if again and not rough:
                break
            fine = dear.map(lambda point: attempt(dear.objective, point.z, point), rough)
            pairs = [(before, after) for before, after in zip(rough, fine, strict=True) if after is not None]
            better = Carried(self.objective, [*carried.pairs, *pairs], self.warp)
            earlier = integral._replace(visited=[better.added(carried.added(each, -1.0)) for each in integral.visited])
            carried, integral = better, resumed(cheap._replace(objective=better), earlier, sides, tolerance)
        return carried, integral

    def _unmeasured(self, integral: Integral, slack: float) -> list[Point]:
        """The fewest of a design's points, by the cheap method, at which measurements would span the posterior."""
        frame = Frame.fitted(self.warp(integral.sample).u, integral.sample_weights)
        known, offered = (
            np.column_stack([np.ones(len(u)), frame.standard(u)])
            for u in (self.places, self.warp(np.array([point.z for point in integral.points])).u)
        )
        size, chosen = known.shape[1], list[int]()
        # Far out, the error is no longer the polynomial that it is over the bulk.
        left = np.flatnonzero(np.square(offered).sum(axis=1) < 4 * size).tolist()
        inverse = np.linalg.inv(known.T @ known + 1e-3 * np.eye(size))
        while left and (np.trace(inverse) > slack * _LEVERAGE * size or len(chosen) % 2):
            solved = offered[left] @ inverse
            solved /= np.sqrt(1 + (solved * offered[left]).sum(axis=1, keepdims=True))
            best = int(np.square(solved).sum(axis=1).argmax())
            chosen.append(left.pop(best))
            inverse -= np.outer(solved[best], solved[best])
        return [self.added(integral.points[i], -1.0) for i in chosen]

    def adjusted(self, problem: Problem, posterior: Posterior, integral: Integral) -> Posterior:
        """A posterior of the cheap method's components at an integral's points, with the error added in place."""
        z = np.array([point.z for point in integral.points])
        changes = [_changes(before.state, after.state) for before, after in self.pairs]
        shares = np.column_stack([np.ones(len(z)), self.warp(z).u - self.origin]) @ self.blend

        def blended(parts: Iterable[Floats], point: int) -> Floats:
            return reduce(iadd, (share * part for share, part in zip(shares[point], parts, strict=True)))

        def adjust(point: int) -> None:
            moved, log_stiffening, widening = (blended(parts, point) for parts in zip(*changes, strict=True))
            added = posterior.site_curvature[point] * np.expm1(log_stiffening.clip(-2.3, 2.3))
            posterior.site_curvature[point] += added
            posterior.site_linear[point] += added * problem.predictor(posterior.centres[point])  # the centre stays
            posterior.means[point] += moved
            posterior.fixed_covariances[point] = widening @ posterior.fixed_covariances[point] @ widening.T

        spread(adjust, range(len(z)), 50.0 * len(problem.offset))
        return replace(posterior, skew=blended((after.state.skew for _, after in self.pairs), posterior.typical))


def _changes(before: Component, after: Component) -> tuple[Floats, Floats, Floats]:
    """The move of the means, the log ratio of the sites' curvatures, and the map between the coefficients' spreads."""
    old, new = before.sites.curvature, after.sites.curvature
    stiffening = np.clip(np.divide(new, old, out=np.ones(len(old)), where=old * new > 0), 0.1, 10)
    roots = [inverse_root(each.fixed_covariance)[0] for each in (after, before)]
    return after.mean - before.mean, np.log(stiffening), np.linalg.solve(roots[0].T, roots[1].T)
