"""Coordinates in which a posterior that reaches an sd of zero is still compact and smooth."""

from typing import NamedTuple

import numpy as np
from scipy import special

from nestlap.arrays import Floats, Mask

_FARTHEST = 1e3  # in prior sds


class Warped(NamedTuple):
    """u at rows of z, du/dz, and the known part of the log posterior with its gradient."""

    u: Floats
    slopes: Floats
    known: Floats
    known_gradients: Floats


class Warp:
    """Brings the end of z at which an sd is zero to a finite place.

    In z the likelihood has a long plateau there, down which the prior falls. That fall is known and
    is taken out. What is left is the density of the sd itself, which a few points pin down.

    Parameters
    ----------
    sides : ndarray of shape (d,)
        1 where a coordinate rises with an sd, −1 where it falls, and 0 for any other.
    centre : ndarray
        The mode. An sd is warped linearly below it and logarithmically above.
    """

    def __init__(self, sides: Floats, centre: Floats) -> None:
        self.sds = np.flatnonzero(sides)
        self.side = sides[self.sds]
        self.knee = -special.log_ndtr(-self.side * centre[self.sds])

    def __call__(self, z: Floats) -> Warped:
        u, slopes, gradients = z.copy(), np.ones(z.shape), np.zeros(z.shape)
        own = np.clip(self.side * z[:, self.sds], -30.0, _FARTHEST)  # the normal's tail underflows soon after
        size = -special.log_ndtr(-own)  # exponential under the prior
        log_rate = size - 0.5 * own**2
        rate = np.exp(log_rate) / np.sqrt(2 * np.pi)
        u[:, self.sds] = np.arcsinh(size / self.knee)
        slopes[:, self.sds] = self.side * rate / np.hypot(size, self.knee)
        gradients[:, self.sds] = self.side * (rate - own)
        return Warped(u, slopes, log_rate.sum(axis=1), gradients)

    def undo(self, u: Floats) -> tuple[Mask, Floats, Floats]:
        """Which rows of u lie within the bounds, and for those z and the log of the known factor in u's density."""
        inside = np.asarray((u[:, self.sds] > 0).all(axis=1))
        z = u[inside]
        folded = np.minimum(z[:, self.sds], 30)
        z[:, self.sds] = -self.side * special.ndtri_exp(-self.knee * np.sinh(folded))
        known = np.log(np.sqrt(2 * np.pi) * self.knee * np.cosh(folded)).sum(axis=1)
        return inside, np.clip(z, -_FARTHEST, _FARTHEST), known
