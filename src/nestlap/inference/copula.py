"""A stand-in for the posterior of many hyperparameters: a Gaussian copula over marginals of any shape."""

from typing import NamedTuple

import numpy as np

from nestlap.arrays import Floats
from nestlap.inference.search import positive_definite
from nestlap.inference.shapes import normal_scores
from nestlap.inference.warp import Warp

_SCORES = np.linspace(-4.5, 4.5, 37)
_KNOTS = np.array([-1.3, -0.4, 0.4, 1.3])  # normal scores at which each coordinate's curvature may change


def _line(x: Floats, knots: Floats, values: Floats) -> tuple[Floats, Floats]:
    """The broken line through some points, which runs on straight beyond them, and its slope."""
    piece = np.clip(np.searchsorted(knots, x) - 1, 0, len(knots) - 2)
    slope = (np.diff(values) / np.diff(knots))[piece]
    return values[piece] + slope * (x - knots[piece]), slope


class Copula(NamedTuple):
    """Each coordinate's quantiles at fixed normal scores, as rows, and the correlation of its scores."""

    quantiles: Floats
    correlation: Floats

    @classmethod
    def gaussian(cls, centre: Floats, covariance: Floats) -> "Copula":
        """A normal distribution."""
        sd = np.sqrt(covariance.diagonal())
        return cls(centre[:, None] + np.outer(sd, _SCORES), covariance / np.outer(sd, sd))

    def at(self, scores: Floats) -> Floats:
        """z for rows of normal scores, one for each coordinate or one for all."""
        scores = np.broadcast_to(scores, (len(scores), len(self.quantiles)))
        return np.column_stack([_line(v, _SCORES, own)[0] for v, own in zip(scores.T, self.quantiles, strict=True)])

    def sample(self, normal: Floats) -> Floats:
        """z for rows of independent standard normals."""
        return self.at(normal @ np.linalg.cholesky(self.correlation).T)

    def scores(self, z: Floats) -> tuple[Floats, Floats]:
        """The normal scores of rows of z, and their derivatives."""
        lines = [_line(x, own, _SCORES) for x, own in zip(z.T, self.quantiles, strict=True)]
        scores, slopes = np.transpose(lines, (1, 2, 0))
        return scores, slopes

    def log_density(self, z: Floats) -> Floats:
        """At rows of z."""
        scores, slopes = self.scores(z)
        squares = ((scores @ np.linalg.inv(self.correlation)) * scores).sum(axis=1)
        return np.log(slopes).sum(axis=1) - 0.5 * (squares + np.linalg.slogdet(2 * np.pi * self.correlation)[1])

    def refitted(self, warp: Warp, z: Floats, gradients: Floats, weights: Floats) -> "Copula":
        """The copula of a log posterior with these gradients, taken as a curve in each u plus products of pairs."""
        grid = self.at(np.linspace(-1.5, 1.5, 301)[:, None] * _SCORES[-1])
        curves, coupling, u = _regression(self, warp, z, gradients, weights, grid)
        # No point has been seen beyond the outermost, so the density is made to fall there.
        scores, seen = self.scores(grid)[0], self.scores(z)[0]
        beyond = np.maximum(np.maximum(scores - seen.max(axis=0), seen.min(axis=0) - scores) - 0.5, 0.0)
        masses, covariance = _marginals(curves - 0.5 * beyond**2 + np.log(np.gradient(grid, axis=0)), coupling, u)
        edges = 0.5 * (grid[1:] + grid[:-1])
        quantiles = [_line(_SCORES, *_rising(mass, own))[0] for mass, own in zip(masses.T, edges.T, strict=True)]
        return Copula(np.array(quantiles), Copula.gaussian(z[0], covariance).correlation)


def _rising(mass: Floats, edges: Floats) -> tuple[Floats, Floats]:
    """The normal scores at the edges between some masses, and those edges, where the scores strictly rise."""
    scores = normal_scores(mass + 1e-30)
    kept = np.r_[True, np.diff(scores) > 1e-9]
    return scores[kept], edges[kept]


def _regression(
    copula: Copula, warp: Warp, z: Floats, gradients: Floats, weights: Floats, grid: Floats
) -> tuple[Floats, Floats, Floats]:
    """The curves f on the grid and the coupling C in log p = Σ f(z) − ½ uᵀCu, and u on the grid, standardised."""
    low, centre, high, *knots = warp(copula.at(np.r_[-1.0, 0.0, 1.0, _KNOTS][:, None])).u
    scale, at = 0.5 * (high - low), warp(z)
    u, on_grid, knots = ((each - centre) / scale for each in (at.u, warp(grid).u, np.array(knots)))
    curves, coupling = -0.5 * grid**2, np.empty((len(centre),) * 2)
    for j in range(len(centre)):
        bends = np.maximum(np.sign(_KNOTS) * (u[:, [j]] - knots[:, j]), 0.0)
        features = np.column_stack([u, np.ones(len(u)), bends]) * (at.slopes[:, [j]] / scale[j])
        normal = (features.T * weights) @ features
        ridge = np.r_[np.full(len(centre) + 1, 1e-9), np.full(len(_KNOTS), 0.2 / weights.sum())] * normal[j, j]
        solved = np.linalg.solve(normal + np.diag(ridge), (weights * (gradients[:, j] + z[:, j])) @ features)
        coupling[j], own = -solved[: len(centre)], on_grid[:, j]
        bends = np.sign(_KNOTS) * np.maximum(np.sign(_KNOTS) * (own[:, None] - knots[:, j]), 0.0) ** 2
        curves[:, j] += own * (solved[len(centre)] + 0.5 * solved[j] * own) + 0.5 * bends @ solved[-len(_KNOTS) :]
    np.fill_diagonal(coupling, 0.0)
    return curves, 0.5 * (coupling + coupling.T), on_grid


def _marginals(curves: Floats, coupling: Floats, u: Floats) -> tuple[Floats, Floats]:
    """Each coordinate's masses on its grid, and the covariance of u, by expectation propagation over the curves."""
    linear, precision = np.zeros(len(coupling)), np.full(len(coupling), 1 - min(np.linalg.eigvalsh(coupling)[0], 0))
    for _ in range(40):
        covariance = np.linalg.inv(positive_definite(coupling + np.diag(precision), 0.02))
        own = 1 / covariance.diagonal()
        pull = own * (covariance @ linear)
        log_masses = curves + u * (pull - linear - 0.5 * (own - precision) * u)
        masses = np.exp(log_masses - log_masses.max(axis=0))
        masses /= masses.sum(axis=0)
        mean = (masses * u).sum(axis=0)
        wanted = 1 / ((masses * (u - mean) ** 2).sum(axis=0) + 1e-4)
        linear, precision = linear + 0.4 * (wanted * mean - pull), precision + 0.4 * (wanted - own)
    return masses, covariance
