"""Row-wise integrals against a Gaussian, each with as many nodes as it needs."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from nestlap.arrays import Floats, Ints, Mask
from nestlap.likelihood import Likelihood
from nestlap.workers import spread

_REACH = 7.0  # the trapezoid rules span this many sds each way
_COUNTS = np.array([5, 10, 17, 25, 33, 49, 65, 97, 145, 257])
# The largest sd, in widths of the integrand, that each rule serves: Gauss–Hermite twice, then steps of 0.9 widths.
_SERVES = np.r_[0.0, 0.6, 0.9 * (_COUNTS[2:-1] - 1) / (2 * _REACH)]
_ELEMENTS = 2**16  # of one block of nodes × rows, which then stays in cache


class Rule(NamedTuple):
    """Nodes and weights for the standard normal."""

    nodes: Floats
    weights: Floats


@cache
def _rule(tier: int) -> Rule:
    if tier < 2:
        nodes, weights = np.polynomial.hermite_e.hermegauss(_COUNTS[tier])
    else:
        nodes = np.linspace(-_REACH, _REACH, _COUNTS[tier])
        weights = np.exp(-0.5 * nodes**2)
    return Rule(nodes, weights / weights.sum())


def batches(widths: Floats, easy: Mask | None = None) -> Iterator[tuple[Ints, Rule]]:
    """Rows in blocks, each with a rule for sds of so many widths. The `easy` rows are all but polynomial."""
    tiers = np.maximum(np.searchsorted(_SERVES, widths), 1)
    if easy is not None:
        tiers[easy] = 0
    counts = np.bincount(tiers)
    for tier in np.flatnonzero(counts):
        rows, size = np.flatnonzero(tiers == tier), _ELEMENTS // _COUNTS[tier]
        for first in range(0, len(rows), size):
            yield rows[first : first + size], _rule(tier)


class Tilted(NamedTuple):
    """Each row's Gaussian marginal, with its site swapped for its likelihood. Moments are in sds of the marginal."""

    log_mass: Floats
    mean: Floats
    variance: Floats
    third: Floats
    score: Floats  # the expected derivative of ℓ by each of the family's parameters, of shape (d, n)


def tilted(
    likelihood: Likelihood,
    values: Floats,
    mean: Floats,
    sd: Floats,
    slope: Floats,
    curvature: Floats,
    score: bool = False,
) -> Tilted:
    """Integrate exp(ℓ(η) − slope · δ + curvature · δ² / 2) against N(mean, sd²), where δ = η − mean."""
    widths, share = sd / likelihood.width(values), curvature * sd**2
    site = np.array([np.ones(len(sd)), -slope * sd, 0.5 * share])
    raw, peaks = np.empty((4, len(sd))), np.empty(len(sd))
    scores = np.zeros((len(values) if score else 0, len(sd)))

    def integrate(batch: tuple[Ints, Rule]) -> None:
        rows, (z, weights) = batch
        part = likelihood.take(rows)
        eta = np.multiply.outer(z, sd[rows])
        eta += mean[rows]
        density = np.column_stack([np.log(weights), z, z * z]) @ site.take(rows, axis=1)
        density += part.kernel(eta, values)
        peaks[rows] = peak = density.max(axis=0)
        density -= peak
        np.exp(density, out=density)
        raw[:, rows] = z ** np.arange(4)[:, None] @ density
        if len(scores):
            scores[:, rows] = np.einsum("dkn,kn->dn", part.parameter_derivatives(eta, values, 0)[0], density)

    spread(integrate, batches(widths, (widths < 0.5) & (widths * np.abs(share) < 0.02)), 100.0 * len(sd))
    first, second, third = raw[1:] / raw[0]
    variance = np.maximum(second - first**2, 0.01)  # a narrower density falls between the nodes
    return Tilted(peaks + np.log(raw[0]), first, variance, third - first * (3 * second - 2 * first**2), scores / raw[0])
