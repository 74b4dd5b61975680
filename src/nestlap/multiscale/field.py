"""A fitted coarse-to-fine model, as plain arrays, and its values at any points."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nestlap.arrays import Floats, Ints
from nestlap.errors import ModelError
from nestlap.multiscale.lattice import basis, lookup, site_keys
from nestlap.multiscale.variance import calibrated

_CHUNK = 2**16


@dataclass(frozen=True, eq=False)
class MultiscaleFit:
    """The posterior of η = offset + Xβ + f(s), with f a sum of layers and of an effect for each fitted site.

    Attributes
    ----------
    coefficients : ndarray of shape (p,)
    covariance : ndarray of shape (p, p)
        Of the coefficients, with the field integrated out.
    family_values : ndarray
        The values of the likelihood's parameters.
    bandwidths : ndarray of shape (layers,)
        The spacing of each layer's knots, from broad to narrow, in the units of the points.
    variances : ndarray of shape (layers + 1,)
        The prior variance of each layer, and last of all that is narrower. Their sum is the field's variance.
    spreads : ndarray of shape (layers,)
        The variance over the sites of each layer's fitted values.
    validation : ndarray of shape (layers + 1,)
        Minus twice the log likelihood of the held-out sites with the first 0, 1, 2, ... layers.
    converged : bool
    corner : ndarray of shape (2,)
        The origin of the lattices.
    starts, keys : ndarray of int
        The knots of layer r are ``keys[starts[r]:starts[r + 1]]``. The sites follow the last layer.
    values : ndarray of shape (len(keys), 2 + p)
        For each key: its mean, how far it reduces the field's variance, and its mean's derivatives by β.
    calibration : ndarray of shape (2,)
        The curve that takes what the knots leave of the variance to its simulated size.
    """

    coefficients: Floats
    covariance: Floats
    family_values: Floats
    bandwidths: Floats
    variances: Floats
    spreads: Floats
    validation: Floats
    converged: bool
    corner: Floats
    starts: Ints
    keys: Ints
    values: Floats
    calibration: Floats

    def predict(self, points: Floats, design: Floats) -> tuple[Floats, Floats]:
        """The mean and the variance of Xβ + f(s), to which the caller adds any offset.

        A design of zeros gives the field alone.
        """
        mean, variance = np.empty(len(points)), np.empty(len(points))
        prior, local = self.variances[:-1].sum(), self.variances[-1]
        for rows in _chunks(len(points)):
            *layers, sites = self.layers(points[rows], self.values)
            field = np.sum(layers, axis=0)
            slopes = design[rows] + field[:, 2:] + sites[:, 2:]
            mean[rows] = design[rows] @ self.coefficients + field[:, 0] + sites[:, 0]
            given_beta = prior * calibrated(1 - field[:, 1] / prior, self.calibration) + local - sites[:, 1]
            variance[rows] = np.maximum(given_beta, 0) + np.einsum("ij,ij->i", slopes @ self.covariance, slopes)
        return mean, variance

    def default_cuts(self) -> Floats:
        """Two bandwidths that part the fitted field's variance into about equal thirds.

        They are the terciles of a uniform spectrum with the same mean and sd in log bandwidth, which vary
        less from one data set to the next than the spectrum's own.
        """
        octaves, weights = np.log2(self.bandwidths), self.spreads + np.finfo(float).tiny
        centre = np.average(octaves, weights=weights)
        variance = np.average((octaves - centre) ** 2, weights=weights) + 1 / 12  # each layer is an octave wide
        return 2 ** (centre + np.sqrt(variance / 3) * np.array([1, -1]))

    def bands(self, points: Floats, cuts: Sequence[float] | Floats | None = None) -> Floats:
        """The mean of the field, split at the bandwidths in `cuts` into columns from broad to narrow.

        A layer stands for the octave around its bandwidth, and is shared between two bands if a cut falls
        in that octave. The sites' effects belong to the narrowest band.
        """
        limits = self.default_cuts() if cuts is None else _checked(cuts)
        broader = np.clip(np.log2(self.bandwidths[:, None] / limits) + 0.5, 0, 1)
        shares = np.diff(np.vstack([broader, np.zeros(len(limits))]), axis=1, prepend=0, append=1)
        means, result = np.ascontiguousarray(self.values[:, :1]), np.zeros((len(points), len(limits) + 1))
        for rows in _chunks(len(points)):
            for layer, share in zip(self.layers(points[rows], means), shares, strict=True):
                result[rows] += layer * share
        return result

    def layers(self, points: Floats, values: Floats) -> Iterator[Floats]:
        """The columns of `values` at the points, for each layer and then for the sites' effects."""
        unit = (points - self.corner) / self.bandwidths[0]
        *layers, sites = map(slice, self.starts[:-1], self.starts[1:])
        for level, layer in enumerate(layers):
            yield basis(unit, level, self.keys[layer]) @ values[layer]
        positions, fitted = lookup(self.keys[sites], site_keys(unit))
        yield values[sites][positions] * fitted[:, None]


def _chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK) for start in range(0, count, _CHUNK))


def _checked(cuts: Sequence[float] | Floats) -> Floats:
    """The cuts from broad to narrow."""
    limits = np.atleast_1d(cuts)
    numbers = limits.ndim == 1 and limits.dtype.kind in "iuf"
    if not (numbers and np.isfinite(limits).all() and (limits > 0).all() and len(set(limits)) == len(limits)):
        raise ModelError(
            f"cuts must be distinct positive bandwidths in the units of the coordinates, and was given {cuts!r}."
        )
    return np.sort(limits.astype(float))[::-1]
