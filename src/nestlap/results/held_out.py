"""The predictive density of responses that a fit has not seen."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import special

from nestlap.arrays import Floats, Mask
from nestlap.families import Identity, Rows
from nestlap.inference.marginals import Marginals
from nestlap.inference.shapes import bend
from nestlap.results.prediction import Request
from nestlap.results.solution import Solution

COLUMNS = ["observed", "predicted", "link", "link_sd", "log_density"]

_SMOOTH = 3.0  # the largest sd, in widths of the likelihood, that is left to the marginals' own rule
_BLOCK = 512
_EVEN = np.array([-8.0, -5.0, -3.0, -1.5, 0.0, 1.5, 3.0, 5.0, 8.0])[:, None]
_GROWING = np.r_[-(3.0 ** np.arange(7)), 0.0, 3.0 ** np.arange(7)][:, None]
_NODES, _WEIGHTS = (each[:, None, None] for each in np.polynomial.legendre.leggauss(5))


def held_out(solution: Solution, frame: pd.DataFrame) -> Floats:
    """The `COLUMNS` of some complete rows with their responses."""
    request, values = Request(solution, frame, "link", None, "credible"), solution.family_values
    scores = np.full((len(frame), len(COLUMNS)), np.nan)
    with solution.workers("Scoring"):
        for rows in request.chunks():
            seen = request.placed.observations(rows, response=True)
            eta, likelihood = request.predictor(rows).marginals(), solution.model.likelihood.at(seen)
            mean, density = _mean(eta, likelihood, values), log_predictive(eta, likelihood, values)
            scores[rows] = np.column_stack([seen.y, seen.trials * mean, eta.mean, eta.sd, density])
    return scores


def _mean(eta: Marginals, rows: Rows, values: Floats) -> Floats:
    width = np.inf if isinstance(rows.family.link, Identity) else 1.0
    return eta.expectation(lambda at, some, point: rows.take(some).mean(at, values[point]), width)


def log_predictive(eta: Marginals, rows: Rows, values: Floats) -> Floats:
    """log ∫ p(y | η) p(η) dη for one replicate of each row, summed in logs so that an outlier stays finite."""
    parts = np.empty(eta.means.shape)
    for point, own in enumerate(values):
        _, slope, second = rows.family.derivatives(rows.observations, eta.means[point], own, 2)
        if rows.quadratic:
            spread = -second * eta.variances[point]
            gain = slope * slope * eta.variances[point] / (1 + spread) - np.log1p(spread)
            parts[point] = rows.log_density(eta.means[point], own) + 0.5 * gain
            continue
        width = 1 / np.max([np.abs(slope), np.sqrt(np.abs(second)), np.full(len(slope), 1 / rows.width(own))], axis=0)
        sd = np.sqrt(eta.variances[point])
        smooth, sharp = np.flatnonzero(sd < _SMOOTH * width), np.flatnonzero(sd >= _SMOOTH * width)
        for some, nodes, weights in eta.take(smooth).nodes(point, width[smooth]):
            densities = rows.take(smooth[some]).log_density(nodes, own)
            parts[point, smooth[some]] = special.logsumexp(densities + np.log(weights)[:, None], axis=0)
        for first in range(0, len(sharp), _BLOCK):
            some = sharp[first : first + _BLOCK]
            parts[point, some] = _in_panels(eta.means[point, some], sd[some], eta.shapes[some], rows.take(some), own)
    return special.logsumexp(parts + np.log(eta.weights)[:, None], axis=0)


def _in_panels(mean: Floats, sd: Floats, shapes: Floats, rows: Rows, values: Floats) -> Floats:
    """The integral over η's normal score z, where the likelihood is narrow or far out.

    Gauss–Legendre panels crowd round the three places that can matter: the centre of p(η), the peak of
    the likelihood, and the peak of their product, which lies between them.
    """

    def at(z: Floats) -> Floats:
        return mean + sd * bend(z, shapes)

    def height(z: Floats) -> Floats:
        return rows.log_density(at(z), values) - 0.5 * (z * z + np.log(2 * np.pi))

    def sharpness(z: Floats) -> Floats:
        return sd * np.sqrt(np.abs(rows.family.derivatives(rows.observations, at(z), values, 2)[2]))

    def rises(z: Floats, step: Floats) -> Mask:
        before, after = height(np.vstack([z - step, z + step]))
        return after > before

    response, zero = rows.start(), np.zeros((1, len(mean)))
    peak = np.sinh(_bisect(lambda u, step: at(np.sinh(u)) < response, zero - 20, zero + 20))
    mode = _bisect(rises, np.minimum(peak, 0.0), np.maximum(peak, 0.0))
    near_peak = peak + _GROWING / np.maximum(sharpness(peak), sd / rows.width(values))
    edges = np.sort(np.vstack([zero + _EVEN, mode + _EVEN / np.hypot(1.0, sharpness(mode)), near_peak]), axis=0)
    halves = 0.5 * np.diff(edges, axis=0)
    z = (edges[:-1] + halves * (1 + _NODES)).reshape(-1, len(mean))
    return special.logsumexp(height(z), b=(halves * _WEIGHTS).reshape(z.shape), axis=0)


def _bisect(lies_above: Callable[[Floats, Floats], Mask], low: Floats, high: Floats) -> Floats:
    """Close a bracket. The test is given its middle, and a step that is small beside its width."""
    middle, half = 0.5 * (low + high), 0.5 * (high - low)
    for _ in range(30):
        half = 0.5 * half
        middle = middle + np.where(lies_above(middle, 0.01 * half), half, -half)
    return middle
