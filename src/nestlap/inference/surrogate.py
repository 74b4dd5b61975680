"""A cheap stand-in for the hyperparameters' log posterior, through its heights and gradients at a few points."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from nestlap.arrays import Floats, Mask
from nestlap.inference.sobol import normal_points
from nestlap.inference.warp import Warp

_SURROUNDINGS = 0.6  # the sd of the proposal around an outpost


class Frame(NamedTuple):
    """A Gaussian, as the affine map z = centre + root w from standard coordinates."""

    centre: Floats
    root: Floats

    @classmethod
    def fitted(cls, z: Floats, weights: Floats) -> "Frame":
        """The Gaussian with the mean and the covariance of a weighted sample."""
        deviations = z - weights @ z
        return cls(weights @ z, np.linalg.cholesky((deviations.T * weights) @ deviations))

    @property
    def covariance(self) -> Floats:
        return self.root @ self.root.T

    def standard(self, z: Floats) -> Floats:
        """w for rows of z."""
        return (z - self.centre) @ np.linalg.inv(self.root).T

    def sample(self, count: int) -> Floats:
        """Evenly spread rows of z."""
        return self.centre + normal_points(count, len(self.centre)) @ self.root.T


class Sample(NamedTuple):
    """Weighted points from the surrogate, as z and as u, with their falls, and the log of its integral."""

    z: Floats
    u: Floats
    fall: Floats
    weights: Floats
    log_integral: float


class Surrogate:
    """Gradient-enhanced kriging, in warped coordinates, of the log posterior's fall relative to a Gaussian's.

    The kriged quantity is log(c + fall) − log(c + |w|²/2), where w is standard in `frame`. The logarithm
    keeps a cliff on one side and a plateau on the other within one smooth function, and far from
    every point it reverts to the Gaussian.
    """

    def __init__(self, warp: Warp, frame: Frame, z: Floats, heights: Floats, gradients: Floats, noise: float) -> None:
        (count, dimension), at = z.shape, warp(z)
        heights, gradients = heights - at.known, (gradients - at.known_gradients) / at.slopes
        self.warp, self.frame, self.top = warp, frame, heights.max()
        self.cushion, self.reach = 4.0 + dimension, 1.5 + np.sqrt(dimension)
        w = frame.standard(at.u)
        fall, gaussian = self.cushion + self.top - heights, self._gaussian(w)
        slopes = (-(gradients @ frame.root) / fall[:, None] - w / gaussian[:, None]) * self.reach
        self.points = w / self.reach
        self.outposts = w[(gaussian - fall > 2) & (fall < 2 * self.cushion + 2)]  # far higher than the Gaussian is

        apart, (_, first, second) = self.points[:, None] - self.points, _kernel(self.points, self.points)
        between = first[:, None, :, None] * np.eye(dimension)[:, None]
        between -= (second[..., None] * apart).mT[..., None] * apart[:, None]
        upper = self._covariances(self.points)
        covariance = np.block([[upper], [upper[:, count:].T, between.reshape(count * dimension, -1)]])
        # A point far down a cliff need not be met exactly, nor a slope that the warp has magnified or made steep.
        error = 2 * noise / self.cushion + 0.01 * np.log(fall / self.cushion) ** 2
        magnified = np.linalg.norm(frame.root.T[None] / at.slopes[:, None], axis=2)
        slope_error = (
            self.reach * error[:, None] + 1e-4 * noise * magnified + 0.003 * (slopes**2).sum(axis=1, keepdims=True)
        )
        covariance[np.diag_indices_from(covariance)] += np.append(error, slope_error) ** 2
        self.lower = linalg.cholesky(covariance, lower=True, overwrite_a=True, check_finite=False)
        observed = np.append(np.log(fall / gaussian), slopes)
        solved = linalg.cho_solve((self.lower, True), observed, check_finite=False)
        self.by_height, self.by_slope = solved[:count], solved[count:].reshape(count, dimension)
        self.amplitude = np.sqrt(observed @ solved / len(observed))

    def _gaussian(self, w: Floats) -> Floats:
        return self.cushion + 0.5 * np.einsum("ij,ij->i", w, w)

    def _covariances(self, x: Floats) -> Floats:
        """Of the function at x with its values at the points, and then with its slopes there."""
        near, first, _ = _kernel(x, self.points)
        return np.hstack([near, (first[..., None] * (x[:, None] - self.points)).reshape(len(x), -1)])

    def _fall(self, w: Floats) -> Floats:
        kriged, level = np.empty(len(w)), (self.points * self.by_slope).sum(axis=1)
        for start in range(0, len(w), size := 2**14 // len(self.points)):
            x = w[start : start + size] / self.reach
            near, first, _ = _kernel(x, self.points)
            kriged[start : start + size] = (
                near @ self.by_height + ((first @ self.by_slope) * x).sum(axis=1) - first @ level
            )
        fall = self._gaussian(w) * np.exp(np.minimum(kriged, 30)) - self.cushion
        return np.maximum(fall, -1.0)  # the search has come near the top, so a peak far above it is spurious

    def _proposal(self, count: int, stretch: float) -> tuple[Floats, Floats]:
        """Rows of w, and the log of their number per unit volume.

        Most are like the frame's, with longer tails. The rest surround the outposts, and so follow a ridge.
        """
        dimension, outposts = len(self.frame.centre), self.outposts
        stretch *= dimension**-0.25
        w = 1.1 * np.sinh(stretch * normal_points(count, dimension)) / stretch
        if len(outposts):
            around = _SURROUNDINGS * normal_points(2 ** max((count // 4 // len(outposts)).bit_length(), 1), dimension)
            w = np.vstack([w, *(outposts[:, None] + around)])
        normal = np.arcsinh(stretch * w / 1.1) / stretch
        crowding = count * np.exp(-0.5 * normal**2 - 0.5 * np.log(1.1**2 + (stretch * w) ** 2)).prod(axis=1)
        if len(outposts):
            nearness = np.exp(squared_distances(w, outposts) / (-2 * _SURROUNDINGS**2)).sum(axis=1)
            crowding += len(around) * nearness / _SURROUNDINGS**dimension
        return w, np.log(crowding) - 0.5 * dimension * np.log(2 * np.pi)

    def _proposed(self, count: int, stretch: float) -> tuple[Floats, Floats, Floats, Floats]:
        """The proposal's points within the bounds, as z and as w, their falls, and their log importance ratios."""
        w, log_crowding = self._proposal(count, stretch)
        inside, z, known = self.warp.undo(self.frame.centre + w @ self.frame.root.T)
        fall, log_volume = self._fall(w[inside]), np.linalg.slogdet(self.frame.root)[1]
        return z, w[inside], fall, self.top - fall + known + log_volume - log_crowding[inside]

    def sample(self, count: int) -> Sample:
        """An importance sample."""
        z, w, fall, ratios = self._proposed(count, 0.45)
        weights = np.exp(ratios - ratios.max())
        u = self.frame.centre + w @ self.frame.root.T
        return Sample(z, u, fall, weights / weights.sum(), float(ratios.max() + np.log(weights.sum())))

    def change(self, earlier: Sample) -> float:
        """The share of an earlier surrogate's mass that this one has moved."""
        rise = earlier.fall - self._fall(self.frame.standard(earlier.u))
        weights = special.softmax(np.log(earlier.weights + 1e-300) + rise)
        return 0.5 * np.abs(weights - earlier.weights).sum()

    def is_far(self, u: Floats) -> Mask:
        """Whether rows of u lie more than half an sd from every point."""
        return squared_distances(self.frame.standard(u), self.points * self.reach).min(axis=1) > 0.25

    def least_known(self, count: int, least_amplitude: float) -> tuple[Floats, float]:
        """The points where most mass may be missing, and how much may be in all, as a share of what is found."""
        z, w, fall, ratios = self._proposed(64 * 2 ** min(len(self.frame.centre), 3), 0.8)
        x, mass, amplitude = w / self.reach, ratios - ratios.max(), max(self.amplitude, least_amplitude)
        known = linalg.solve_triangular(self.lower, self._covariances(x).T, lower=True, check_finite=False)
        variance, room = 1 - np.einsum("ij,ij->j", known, known), np.maximum(fall, 1.0)

        def missing() -> Floats:
            rise = -(self.cushion + fall) * np.expm1(-amplitude * np.sqrt(np.maximum(variance, 0.0)))
            return np.exp(mass + np.minimum(rise, room)) - np.exp(mass)

        share, chosen = missing().sum() / np.exp(mass).sum(), []
        for _ in range(count):  # each choice lowers the variance around it, which spreads the batch out
            chosen.append(best := int(missing().argmax()))
            column = (_kernel(x, x[[best]])[0][:, 0] - known[:, best] @ known) / np.sqrt(max(variance[best], 1e-14))
            known, variance = np.vstack([known, column]), variance - column**2
            room[best] = 0.0
        return z[chosen], float(share)


def squared_distances(left: Floats, right: Floats) -> Floats:
    """Between every row of one array and every row of another."""
    squares = left @ (-2 * right.T)
    squares += np.einsum("ij,ij->i", left, left)[:, None]
    squares += np.einsum("ij,ij->i", right, right)
    return squares


def _kernel(left: Floats, right: Floats) -> tuple[Floats, Floats, Floats]:
    """Matérn's 5/2 covariance k(r), with a = −k′/r and −a′/r. A smoother one would ring beside a cliff."""
    squares = np.abs(squared_distances(left, right))
    r = np.sqrt(squares)
    second = np.exp(-r) / 3
    first = (1 + r) * second
    return 3 * first + squares * second, first, second
