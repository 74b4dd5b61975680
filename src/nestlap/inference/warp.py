"""Coordinates in which a posterior that reaches a bound is still compact and smooth."""

from typing import NamedTuple

import numpy as np
from scipy import special

from nestlap.arrays import Floats, Mask

_FARTHEST = 30.0  # in prior sds, short of where the normal's tail underflows


class Warped(NamedTuple):
    """u at rows of z, du/dz, and the known part of the log posterior with its gradient."""

    u: Floats
    slopes: Floats
    known: Floats
    known_gradients: Floats


class Warp:
    """Brings each end of z at which a hyperparameter reaches a valid model, such as an sd of zero, to a finite place.

    In z the likelihood has a long plateau there, down which the prior falls. That fall is known and
    is taken out. What is left is the density of the sd or the correlation itself, which a few points pin down.

    Parameters
    ----------
    closed : ndarray of shape (d, 2)
        Whether the low and the high end of each coordinate are such ends.
    centre : ndarray
        The mode. An sd is warped linearly below it and logarithmically above.
    """

    def __init__(self, closed: Mask, centre: Floats) -> None:
        self.both, self.one = np.flatnonzero(closed.all(axis=1)), np.flatnonzero(closed.sum(axis=1) == 1)
        self.side = np.where(closed[self.one, 0], 1.0, -1.0)
        self.knee = -special.log_ndtr(-self.side * centre[self.one])

    def __call__(self, z: Floats) -> Warped:
        u, slopes, known, gradients = z.copy(), np.ones(z.shape), np.zeros(z.shape), np.zeros(z.shape)
        if self.one.size:
            own = np.clip(self.side * z[:, self.one], -_FARTHEST, _FARTHEST)
            size = -special.log_ndtr(-own)  # exponential under the prior
            known[:, self.one] = log_rate = size - 0.5 * own**2
            rate = np.exp(log_rate) / np.sqrt(2 * np.pi)
            u[:, self.one], slopes[:, self.one] = (
                np.arcsinh(size / self.knee),
                self.side * rate / np.hypot(size, self.knee),
            )
            gradients[:, self.one] = self.side * (rate - own)
        if self.both.size:
            own = np.clip(z[:, self.both], -_FARTHEST, _FARTHEST)
            share = special.ndtr(-np.abs(own))  # uniform under the prior
            u[:, self.both] = np.sign(own) * np.arccos(np.sqrt(share)) - np.sign(own) * np.pi / 4
            slopes[:, self.both] = np.exp(-0.5 * own**2) / np.sqrt(8 * np.pi * share * (1 - share))
            known[:, self.both], gradients[:, self.both] = -0.5 * own**2, -own
        return Warped(u, slopes, known.sum(axis=1), gradients)

    def undo(self, u: Floats) -> tuple[Mask, Floats, Floats]:
        """Which rows of u lie within the bounds, and for those z and the log of the known factor in u's density."""
        inside = np.asarray(np.hstack([u[:, self.one] > 0, np.abs(u[:, self.both]) < np.pi / 4]).all(axis=1))
        z = u[inside]
        folded, angle = np.minimum(z[:, self.one], 30), 2 * z[:, self.both]
        z[:, self.one] = -self.side * special.ndtri_exp(-self.knee * np.sinh(folded))
        z[:, self.both] = special.ndtri(0.5 + 0.5 * np.sin(angle))
        slopes = np.hstack([self.knee * np.cosh(folded), np.cos(angle)])  # of the exponential or uniform variable, by u
        return inside, np.clip(z, -_FARTHEST, _FARTHEST), np.log(np.sqrt(2 * np.pi) * slopes).sum(axis=1)
