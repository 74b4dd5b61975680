"""Row-wise integrals against a Gaussian, each with as many nodes as it needs."""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nestlap.arrays import Floats, Ints, Mask
from nestlap.compiled import kernel
from nestlap.likelihood import Likelihood
from nestlap.workers import halves

_REACH = 7.0  # the trapezoid rules span this many sds each way
_COUNTS = np.array([5, 10, 17, 25, 33, 49, 65, 97, 145, 257])
# The largest sd, in widths of the integrand, that each rule serves: Gauss–Hermite twice, then steps of 0.9 widths.
_SERVES = np.r_[0.0, 0.6, 0.9 * (_COUNTS[2:-1] - 1) / (2 * _REACH)]
_ELEMENTS = 2**17  # of one block of nodes × rows, which then stays in cache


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


@kernel
def _by_tier(widths: Floats, easy: Mask, tiers: Ints, ends: Ints, rows: Ints) -> None:
    """Sort the rows by the rule that they need, and find where each rule's rows end."""
    for row in range(len(widths)):
        tier = 0 if easy[row] else 1
        while tier and tier < len(_SERVES) and not widths[row] <= _SERVES[tier]:
            tier += 1
        tiers[row] = tier
        ends[tier + 1] += 1
    for tier in range(len(ends) - 1):
        ends[tier + 1] += ends[tier]
    for row in range(len(widths)):
        rows[ends[tiers[row]]] = row
        ends[tiers[row]] += 1


def batches(widths: Floats, easy: Mask | None = None) -> Iterator[tuple[Ints, Rule]]:
    """Rows in blocks, each with a rule for sds of so many widths. The `easy` rows are all but polynomial."""
    rows, ends = np.empty(len(widths), dtype=np.intp), np.zeros(len(_COUNTS) + 1, dtype=np.intp)
    easy = np.zeros(len(widths), dtype=bool) if easy is None else easy
    _by_tier(np.require(widths, float, ["C", "W"]), easy, np.empty(len(widths), dtype=np.uint8), ends, rows)
    for tier, (first, stop) in enumerate(pairwise([0, *ends[:-1].tolist()])):
        for start in range(first, stop, size := _ELEMENTS // _COUNTS[tier]):
            yield rows[start : min(start + size, stop)], _rule(tier)


class Tilted(NamedTuple):
    """Each row's Gaussian marginal, with its site swapped for its likelihood. Moments are in sds of the marginal."""

    log_mass: Floats
    mean: Floats
    variance: Floats
    third: Floats
    score: Floats  # the expected derivative of ℓ by each of the family's parameters, of shape (d, n)


@kernel
def _at_nodes(rows: Ints, z: Floats, mean: Floats, sd: Floats, eta: Floats) -> None:
    for k in range(len(z)):
        for i in range(len(rows)):
            eta[k, i] = mean[np.uint64(rows[i])] + z[k] * sd[np.uint64(rows[i])]


@kernel
def _less_sites(
    rows: Ints, z: Floats, log_weights: Floats, sd: Floats, slope: Floats, curvature: Floats, ell: Floats, work: Floats
) -> None:
    """Overwrite ℓ with the log of each node's share of the integral, less the row's greatest, which is kept."""
    peak, linear, quadratic = work[0], work[1], work[2]
    for i in range(len(rows)):
        row = np.uint64(rows[i])
        peak[i], linear[i], quadratic[i] = -np.inf, -slope[row] * sd[row], 0.5 * curvature[row] * sd[row] ** 2
    for k in range(len(z)):
        node, level, own = z[k], log_weights[k], ell[k]
        for i in range(len(rows)):
            own[i] += level + node * (linear[i] + node * quadratic[i])
            peak[i] = own[i] if own[i] > peak[i] else peak[i]
    for k in range(len(z)):
        own = ell[k]
        for i in range(len(rows)):
            own[i] -= peak[i]


@kernel
def _central(rows: Ints, raw: Floats, log_mass: Floats, out: Floats) -> None:
    for i in range(len(rows)):
        row, scale = np.uint64(rows[i]), 1 / raw[0, i]
        first, second, third = raw[1, i] * scale, raw[2, i] * scale, raw[3, i] * scale
        out[0, row], out[1, row] = log_mass[i], first
        out[2, row] = max(second - first**2, 0.01)  # a narrower density falls between the nodes
        out[3, row] = third - first * (3 * second - 2 * first**2)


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
    mean, sd, slope, curvature = (np.require(each, float, ["C", "W"]) for each in (mean, sd, slope, curvature))
    moments, scores = np.empty((4, len(sd))), np.zeros((len(values) if score else 0, len(sd)))

    def integrate(rows: Ints, z: Floats, weights: Floats) -> None:
        part, eta, work = likelihood.take(rows), np.empty((len(z), len(rows))), np.empty((3, len(rows)))
        _at_nodes(rows, z, mean, sd, eta)
        density = np.ascontiguousarray(part.kernel(eta, values))
        _less_sites(rows, z, np.log(weights), sd, slope, curvature, density, work)
        raw = z ** np.arange(4)[:, None] @ np.exp(density, out=density)
        _central(rows, raw, work[0] + np.log(raw[0]), moments)
        if len(scores):
            scores[:, rows] = np.einsum("dkn,kn->dn", part.parameter_derivatives(eta, values, 0)[0], density) / raw[0]

    def of_rows(first: int, stop: int) -> None:
        own = sd[first:stop]
        widths = own / likelihood.width(values)
        for rows, rule in batches(widths, (widths < 0.5) & (widths * own**2 * np.abs(curvature[first:stop]) < 0.02)):
            integrate(first + rows, *rule)

    halves(of_rows, len(sd), 400.0 * len(sd))
    return Tilted(moments[0], moments[1], moments[2], moments[3], scores)
