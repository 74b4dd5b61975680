"""A cheap stand-in for the hyperparameters' log posterior, through its heights and gradients at a few points."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from nestlap.arrays import Floats
from nestlap.inference.sobol import normal_points


class Frame(NamedTuple):
    """A Gaussian, as the affine map z = centre + root w from standard coordinates."""

    centre: Floats
    root: Floats

    def standard(self, z: Floats) -> Floats:
        """w for rows of z."""
        return (z - self.centre) @ np.linalg.inv(self.root).T

    def sample(self, count: int) -> Floats:
        """Evenly spread rows of z."""
        return self.centre + normal_points(count, len(self.centre)) @ self.root.T


class Sample(NamedTuple):
    """Weighted points from the surrogate, with its height at each and the log of its integral."""

    z: Floats
    weights: Floats
    heights: Floats
    log_integral: float

    def frame(self) -> Frame:
        """The Gaussian with this sample's mean and covariance."""
        centre = self.weights @ self.z
        deviations = self.z - centre
        return Frame(centre, np.linalg.cholesky((deviations.T * self.weights) @ deviations))


class Surrogate:
    """Gradient-enhanced kriging of how far the log posterior falls, relative to a Gaussian's fall.

    The kriged quantity is log(c + fall) − log(c + |w|²/2). The logarithm keeps a cliff on one side
    and a plateau on the other within one smooth function, and far from every point it reverts to
    the Gaussian.
    """

    def __init__(self, frame: Frame, z: Floats, heights: Floats, gradients: Floats, noise: float) -> None:
        count, dimension = z.shape
        self.frame, self.top = frame, heights.max()
        self.cushion, self.reach = 4.0 + dimension, 2.0 + 1.5 * np.sqrt(dimension)
        w = frame.standard(z)
        fall, gaussian = self.cushion + self.top - heights, self._gaussian(w)
        slopes = (-(gradients @ frame.root) / fall[:, None] - w / gaussian[:, None]) * self.reach
        self.points = w / self.reach

        apart, near = self._apart(self.points)
        across = (near**3)[..., None] * apart
        between = -3 * (near**2)[:, None, :, None] * across.transpose(0, 2, 1)[..., None] * apart[:, None]
        between += (near**3)[:, None, :, None] * np.eye(dimension)[:, None, :]
        across = across.reshape(count, -1)
        covariance = np.block([[near, across], [across.T, between.reshape(count * dimension, -1)]])
        # Errors in the heights, relative to a kriged function of size about 1/2.
        error = (2 * noise / self.cushion) ** 2
        covariance[np.diag_indices_from(covariance)] += np.repeat(
            [error, error * self.reach**2 * 4], [count, count * dimension]
        )
        self.lower = linalg.cholesky(covariance, lower=True, overwrite_a=True, check_finite=False)
        solved = linalg.cho_solve((self.lower, True), np.append(np.log(fall / gaussian), slopes), check_finite=False)
        self.by_height, self.by_slope = solved[:count], solved[count:].reshape(count, dimension)

    def _gaussian(self, w: Floats) -> Floats:
        return self.cushion + 0.5 * np.einsum("ij,ij->i", w, w)

    def _apart(self, x: Floats) -> tuple[Floats, Floats]:
        return x[:, None] - self.points, _kernel(x, self.points)

    def __call__(self, z: Floats) -> Floats:
        """The log posterior at rows of z."""
        w = self.frame.standard(z)
        x = w / self.reach
        near, terms = _kernel(x, self.points), x @ self.by_slope.T
        terms -= (self.points * self.by_slope).sum(axis=1)
        terms *= near
        terms *= near
        terms += self.by_height
        return self.top + self.cushion - self._gaussian(w) * np.exp(np.einsum("ij,ij->i", near, terms))

    def sample(self, frame: Frame, count: int) -> Sample:
        """An importance sample, from a proposal like `frame` with longer tails."""
        dimension = len(frame.centre)
        normal = normal_points(count, dimension)
        stretch = 0.35 * dimension**-0.25
        w = np.sinh(stretch * normal) / stretch
        log_proposal = -(0.5 * normal**2 + np.log(np.cosh(stretch * normal))).sum(axis=1)
        log_proposal -= 0.5 * dimension * np.log(2 * np.pi) + np.linalg.slogdet(frame.root)[1]
        z = frame.centre + w @ frame.root.T
        heights = self(z)
        ratios = heights - log_proposal
        weights = np.exp(ratios - ratios.max())
        return Sample(z, weights / weights.sum(), heights, float(ratios.max() + np.log(weights.mean())))

    def least_known(self, sample: Sample, count: int) -> Floats:
        """The points of a sample at which an evaluation would teach most, with a lean towards the tails."""
        candidates = slice(None, None, max(1, len(sample.z) // 256) | 1)
        z, fall = sample.z[candidates], self.top - sample.heights[candidates]
        x = self.frame.standard(z) / self.reach
        apart, near = self._apart(x)
        known = np.hstack([near, ((near**3)[..., None] * apart).reshape(len(x), -1)])
        known = linalg.solve_triangular(self.lower, known.T, lower=True, check_finite=False)
        doubt = _kernel(x, x) - known.T @ known
        worth = np.exp(-0.8 * np.maximum(fall, 0.5 * z.shape[1])) * (self.cushion + fall) ** 2
        chosen = []
        for _ in range(count):  # a pivoted Cholesky factorisation, which spreads the batch out
            chosen.append(best := int(np.argmax(worth * doubt.diagonal())))
            doubt -= np.outer(doubt[best], doubt[best]) / max(doubt[best, best], 1e-14)
            worth[best] = 0.0
        return z[chosen]


def squared_distances(left: Floats, right: Floats) -> Floats:
    """Between every row of one array and every row of another."""
    squares = left @ (-2 * right.T)
    squares += np.einsum("ij,ij->i", left, left)[:, None]
    squares += np.einsum("ij,ij->i", right, right)
    return squares


def _kernel(left: Floats, right: Floats) -> Floats:
    """The inverse multiquadric, 1 / √(1 + r²)."""
    values = squared_distances(left, right)
    values += 1
    return np.reciprocal(np.sqrt(values, out=values), out=values)
