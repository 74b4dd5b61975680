"""The moments of subjects' exact posteriors, by quasi-Monte Carlo. Large arrays are subjects × rows × draws."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nestlap.arrays import Floats
from nestlap.compiled import kernel
from nestlap.inference.covariance import inverse_root
from nestlap.inference.sobol import normal_points, stretched
from nestlap.likelihood import Likelihood


class Draws(NamedTuple):
    """Standard normals by importance sampling, a draw to a column."""

    z: Floats  # for the nodes
    noise: Floats  # for the rows
    log_weights: Floats


@lru_cache(maxsize=256)
def subject_draws(count: int, nodes: int, rows: int, seed: int) -> Draws:
    """Draws with long tails, above all in the first directions, that give a Gaussian's two moments exactly."""
    normal = normal_points(count, nodes + rows, seed)
    z, log_weights = stretched(normal[:, :nodes], np.maximum(0.55 * 0.6 ** np.arange(nodes), 0.12))
    weights = np.exp(log_weights)
    z = z @ inverse_root((z.T * weights) @ z)[0]
    noise = normal[:, nodes:] - z @ ((z.T * weights) @ normal[:, nodes:])
    return Draws(z.T.copy(), (noise / np.sqrt(weights @ noise**2)).T.copy(), log_weights)


class Moments(NamedTuple):
    """Of S subjects with m rows and k nodes, where δ is a row's deviation and ε its likelihood over its site."""

    log_mass: Floats  # S
    of_nodes: Floats  # S × k × (k + 1): E z zᵀ, then E z
    of_rows: Floats  # S × m × (k + 4): E z ∇log ε, then E ∇log ε, E δ, E δ², E δ³
    score: Floats  # S × m × the family's parameters


@kernel
def _predictors(loadings: Floats, rows: Floats, z: Floats, noise: Floats, eta: Floats) -> None:
    for s in range(eta.shape[0]):
        for j in range(eta.shape[1]):
            own, centre, shared = eta[s, j], rows[s, j, 0], rows[s, j, 1]
            for n in range(len(own)):
                own[n] = centre + shared * noise[j, n]
            for k in range(len(z)):
                loading = loadings[s, j, k]
                for n in range(len(own)):
                    own[n] += loading * z[k, n]


@kernel
def _log_ratios(rows: Floats, eta: Floats, kernels: Floats, log_weights: Floats) -> None:
    """Overwrite ℓ with log ε, and add that to the subjects' log weights."""
    for s in range(eta.shape[0]):
        for j in range(eta.shape[1]):
            centre, _, slope, curvature, level, counts = rows[s, j]
            for n in range(eta.shape[2]):
                delta = eta[s, j, n] - centre
                kernels[s, j, n] = counts * (kernels[s, j, n] - level - delta * (slope - 0.5 * curvature * delta))
                log_weights[s, n] += kernels[s, j, n]


@kernel
def _row_moments(rows: Floats, eta: Floats, weights: Floats, slopes: Floats, out: Floats) -> None:
    """E ∇log ε and three moments of δ. It overwrites ℓ′ with the weighted ∇log ε."""
    for s in range(eta.shape[0]):
        for j in range(eta.shape[1]):
            centre, slope, curvature, own = rows[s, j, 0], rows[s, j, 2], rows[s, j, 3], slopes[s, j]
            pull = first = second = third = 0.0
            for n in range(len(own)):
                delta, weight = eta[s, j, n] - centre, weights[s, n]
                own[n] = excess = weight * (own[n] - slope + curvature * delta)
                pull, first = pull + excess, first + weight * delta
                second, third = second + weight * delta * delta, third + weight * delta * delta * delta
            out[s, j, 0], out[s, j, 1], out[s, j, 2], out[s, j, 3] = pull, first, second, third


def moments(likelihood: Likelihood, values: Floats, draws: Draws, loadings: Floats, rows: Floats) -> Moments:
    """Integrate Π ε over η = centre + loadings z + shared · noise.

    `rows` holds each row's centre, shared sd, site's slope, curvature and level, and whether its ε counts.
    """
    (count, m, _), z = loadings.shape, draws.z
    eta, powers = np.empty((count, m, z.shape[1])), np.empty((count, m, 4))
    _predictors(loadings, rows, z, draws.noise, eta)
    flat, weights = eta.reshape(count * m, -1).T, np.tile(draws.log_weights, (count, 1))
    kernels, slopes = (
        np.ascontiguousarray(part.T).reshape(eta.shape) for part in likelihood.derivatives(flat, values, 1)
    )
    _log_ratios(rows, eta, kernels, weights)
    # Each ε has the mean 1, so the draws' error in those means is, to first order, their error in the whole.
    error = np.log(np.exp(kernels, out=kernels) @ np.exp(draws.log_weights)).sum(axis=1)
    peak = weights.max(axis=1, keepdims=True)
    np.exp(weights - peak, out=weights)
    mass = weights.sum(axis=1, keepdims=True)
    weights /= mass
    _row_moments(rows, eta, weights, slopes, powers)
    of_rows = np.concatenate([(slopes.reshape(count * m, -1) @ z.T).reshape(loadings.shape), powers], axis=2)
    of_nodes = np.concatenate([(weights[:, None] * z) @ z.T, (weights @ z.T)[..., None]], axis=2)
    score = np.zeros((count, m, 0))
    if len(values):
        by_draw = likelihood.parameter_derivatives(flat, values, 0)[0].reshape(len(values), -1, count, m)
        score = np.einsum("dnsm,sn->smd", by_draw, weights)
    return Moments((peak + np.log(mass))[:, 0] - error, of_nodes, of_rows, score)
