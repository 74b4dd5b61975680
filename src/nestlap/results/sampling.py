"""Joint draws of a fit's parameters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from nestlap import limits
from nestlap.arrays import Floats, Ints, Matrix
from nestlap.control import require_whole
from nestlap.inference.posterior import Posterior
from nestlap.inference.surrogate import squared_distances
from nestlap.linalg import Design
from nestlap.results.estimates import distinguished, listed_terms
from nestlap.results.latent_solution import Combination, LatentSolution, at_nodes
from nestlap.results.tables import scores_in_sample


class Draws(NamedTuple):
    """Joint draws, one to a row of every array.

    Attributes
    ----------
    scalars : dict
        The coefficients and then the hyperparameters, by name.
    effects : dict
        For each term's name, its labels as text and its values at them.
    predictor : ndarray
        Of the observed rows, if they were asked for.
    points : ndarray of int
        The point of the design at which each draw was made.
    """

    scalars: dict[str, Floats]
    effects: dict[str, tuple[list[str], Floats]]
    predictor: Floats
    points: Ints


class _Stack(Combination):
    """The coefficients, then each listed term's effects, and with `observed` the rows' predictor."""

    def __init__(self, solution: LatentSolution, effects: dict[int, Matrix], observed: bool) -> None:
        model = solution.model
        self.ends = np.cumsum([len(model.fixed.names), *(design.shape[0] for design in effects.values())])

        def padded(own: Matrix, end: int, rows: Sequence[Matrix]) -> sparse.csr_array:
            above, below = (sparse.csr_array((n, own.shape[1])) for n in (end - own.shape[0], self.ends[-1] - end))
            parts = [above, sparse.csr_array(own), below, *([Design(rows).tocsr()] if observed else [])]
            return sparse.vstack(parts, format="csr")

        offset = np.r_[model.fixed.centre, np.zeros(self.ends[-1] - self.ends[0]), model.offset if observed else []]
        placements = {
            i: at_nodes(padded(design, end, [model.terms[i].design]))
            for (i, design), end in zip(effects.items(), self.ends[1:], strict=True)
        }
        super().__init__(solution, offset, [padded(model.fixed.to_user, self.ends[0], model.fixed.blocks)], placements)

    def shapes(self) -> Floats:
        # A large model estimates most shapes, but has its coefficients' exactly.
        return np.r_[self.solution.coefficients().shapes, super().shapes()[self.ends[0] :]]


def joint_draws(solution: LatentSolution, count: int, rng: np.random.Generator, observed: bool = False) -> Draws:
    """Draws of everything that the tables report."""
    require_whole(count, "n", 1)
    model, posterior, listed = solution.model, solution.posterior, listed_terms(solution)
    effects = {i: model.terms[i].effects() for terms in listed.values() for i in terms}
    stack = _Stack(solution, {i: each.design for i, each in effects.items()}, observed)
    limits.require_memory(32.0 * count * len(stack.offset), "These draws", "Ask for fewer draws.")
    chosen = rng.choice(len(posterior.sample_weights), count, p=posterior.sample_weights)
    points = _paired_points(posterior, chosen, rng)
    with solution.workers("Drawing"):
        draws = stack.draws(points, rng)
    named, first = {}, stack.ends[0]
    for name, terms in listed.items():
        labels = [text for i in terms for text in _spelled(distinguished(solution, i, effects[i].labels))]
        named[name] = labels, draws[:, first : first + len(labels)]
        first += len(labels)
    scalars = dict(zip(model.fixed.names, draws.T, strict=False)) | solution.reported(posterior.sample_values[chosen])
    return Draws(scalars, named, draws[:, first:], points)


def _spelled(labels: pd.Index) -> list[str]:
    """Labels as text."""
    parts = [labels.get_level_values(level).astype(str).tolist() for level in range(labels.nlevels)]
    return list(map(", ".join, zip(*parts, strict=True)))


def _paired_points(posterior: Posterior, chosen: Ints, rng: np.random.Generator) -> Ints:
    """A nearby point of the design for each chosen member of the hyperparameters' sample.

    Taking the nearest would give the points the wrong weights. Sinkhorn's scaling finds the
    blurred transport of the sample onto the design that gives them the right ones.
    """
    if len(posterior.weights) == 1:
        return np.zeros(len(chosen), dtype=np.intp)
    masses, varying = posterior.sample_weights, np.ptp(posterior.sample_values, axis=0) > 0
    scores = np.column_stack(
        [
            scores_in_sample(np.r_[sampled, designed], sampled, masses)
            for sampled, designed in zip(posterior.sample_values.T[varying], posterior.values.T[varying], strict=True)
        ]
    )
    covariance = np.atleast_2d(np.cov(scores[: len(masses)].T, aweights=masses))
    scores = scores @ np.linalg.cholesky(np.linalg.inv(covariance + 1e-3 * np.eye(len(covariance))))
    distances = squared_distances(scores[: len(masses)], scores[len(masses) :])
    nearest = distances.min(axis=1, keepdims=True)
    kernel = np.exp((nearest - distances) / max(0.5 * masses @ nearest[:, 0], 0.05)) + 1e-12
    pull = posterior.weights.copy()
    for _ in range(500):
        reached = pull * ((masses / (kernel @ pull)) @ kernel)
        if np.abs(reached - posterior.weights).sum() < 1e-3:
            break
        pull *= posterior.weights / reached
    cumulative = np.cumsum(kernel[chosen] * pull, axis=1)
    return (cumulative < rng.random((len(chosen), 1)) * cumulative[:, -1:]).sum(axis=1)


def sample(solution: LatentSolution, count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Joint draws as a table: the coefficients, the hyperparameters, and the effects as ``name[label]``."""
    scalars, effects, _, _ = joint_draws(solution, count, rng)
    names = [*scalars, *(f"{name}[{label}]" for name, (labels, _) in effects.items() for label in labels)]
    columns = [np.zeros((count, 0)), *scalars.values(), *(values for _, values in effects.values())]
    return pd.DataFrame(np.column_stack(columns), columns=names, copy=False).rename_axis("draw")
