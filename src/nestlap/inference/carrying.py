"""Carry a cheap method's error, measured against a dear one at a few points, to the whole posterior."""

from collections.abc import Sequence

import numpy as np

from nestlap.arrays import Floats
from nestlap.inference.approximation import Sites
from nestlap.inference.covariance import inverse_root
from nestlap.inference.posterior import Component
from nestlap.inference.problem import Problem
from nestlap.inference.search import Objective, Point
from nestlap.inference.warp import Warp


class Carried:
    """A cheap objective plus its error. The states of all points are components.

    The error in the log posterior is a quadratic through the measured heights and slopes, which one
    measurement leaves linear. The error in the nodes is linear. Both are in warped coordinates, so that
    they level off as an sd nears zero.

    Parameters
    ----------
    problem : Problem
    objective : callable
    rough, fine : sequence of Point
        By the two methods at the same places, the first of which is central.
    warp : Warp
    """

    def __init__(
        self, problem: Problem, objective: Objective, rough: Sequence[Point], fine: Sequence[Point], warp: Warp
    ) -> None:
        self.problem, self.objective, self.warp = problem, objective, warp
        pairs, at = list(zip(rough, fine, strict=True)), warp(np.array([point.z for point in fine]))
        self.origin, self.skew, offsets = at.u[0], fine[0].state.skew, at.u - at.u[0]
        self.blend = np.linalg.pinv(np.column_stack([np.ones(len(offsets)), offsets]))
        pulls = np.array([after.gradient - before.gradient for before, after in pairs]) / at.slopes
        linear = self.blend @ pulls
        self.pull, self.bend = linear[0], 0.5 * (linear[1:] + linear[1:].T)
        rises = np.array([after.height - before.height for before, after in pairs])
        left = self.blend @ (rises - offsets @ self.pull - 0.5 * ((offsets @ self.bend) * offsets).sum(axis=1))
        self.rise, self.pull = left[0], self.pull + left[1:]
        changes = zip(*(_changes(before.state, after.state) for before, after in pairs), strict=True)
        self.changes = [np.array(change) for change in changes]
        self.start = self._carried(rough[0])

    def __call__(self, z: Floats, near: Point) -> Point:
        return self._carried(self.objective(z, near))

    def _carried(self, point: Point) -> Point:
        own, at = point.state, self.warp(point.z[None])
        offset, eta = at.u[0] - self.origin, self.problem.predictor(own.centre)
        shares = np.r_[1.0, offset] @ self.blend
        moved, log_stiffening, widening = (np.tensordot(shares, change, 1) for change in self.changes)
        stiffening = np.exp(np.clip(log_stiffening, -2.3, 2.3))
        state = own._replace(
            mean=own.mean + moved,
            sites=Sites.through(eta, own.sites.slope(eta), own.sites.curvature * stiffening),
            skew=self.skew,
            fixed_covariance=widening @ own.fixed_covariance @ widening.T,
        )
        height = point.height + self.rise + offset @ (self.pull + 0.5 * self.bend @ offset)
        return Point(point.z, height, point.gradient + (self.pull + self.bend @ offset) * at.slopes[0], state)


def _changes(before: Component, after: Component) -> tuple[Floats, Floats, Floats]:
    """The move of the means, the log ratio of the sites' curvatures, and the map between the coefficients' spreads."""
    old, new = before.sites.curvature, after.sites.curvature
    stiffening = np.clip(np.divide(new, old, out=np.ones(len(old)), where=old * new > 0), 0.1, 10)
    roots = [inverse_root(each.fixed_covariance)[0] for each in (after, before)]
    return after.mean - before.mean, np.log(stiffening), np.linalg.solve(roots[0].T, roots[1].T)
