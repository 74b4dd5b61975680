"""Run a task at the points of the hyperparameters, and combine what it finds."""

from collections.abc import Callable

import numpy as np

from nestlap.arrays import Floats, Ints
from nestlap.results.criticism.cavities import normalised
from nestlap.results.latent_solution import LatentSolution


def over_points(
    solution: LatentSolution, task: Callable[[int], Floats], label: str, points: Ints | None = None
) -> Floats:
    """The results of a task that integrates over every row, at the listed points, stacked along a first axis."""
    return solution.over_points(task, label, 200.0 * len(solution.model.offset), points)


def left_out(weights: Floats, log_predictive: Floats) -> tuple[Floats, Floats]:
    """The points' weights without each datum, and its log predictive density over all of them.

    p(θ | y_−i) ∝ p(θ | y) / p(y_i | y_−i, θ), so the predictive density is a harmonic mean.
    """
    shares, log_total = normalised(np.log(weights / weights.sum())[:, None] - log_predictive)
    return shares, -log_total
