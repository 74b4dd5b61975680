"""What results are computed from, whichever fitter found it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from nestlap.arrays import Floats, Matrix
from nestlap.control import Control, require_whole
from nestlap.inference.marginals import Marginals
from nestlap.inference.shapes import bend
from nestlap.model import Model
from nestlap.model.recipe import Recipe
from nestlap.workers import Workers


class Predictor(ABC):
    """The linear predictor of some rows."""

    @abstractmethod
    def marginals(self) -> Marginals:
        """Each row's posterior."""

    @abstractmethod
    def shapes(self) -> Floats:
        """Each row's shape, as `Marginals` has it."""

    @abstractmethod
    def gaussian_draws(self, point: int, rng: np.random.Generator, count: int) -> tuple[Floats, Floats, Floats]:
        """At one point: the rows' means and sds, and joint Gaussian deviations of shape (count, rows)."""

    @abstractmethod
    def prior_variances(self) -> Floats:
        """The variance that its latent terms have before seeing the response, of shape (M, rows)."""

    @abstractmethod
    def weighted_sum(self, shares: Floats, rng: np.random.Generator) -> Marginals:
        """The posterior of one weighted sum of the rows."""

    def entries_per_row(self) -> float:
        """How many numbers it holds for each row at one point, beyond a few."""
        return 0.0

    def draws(self, points: np.ndarray, rng: np.random.Generator) -> Floats:
        """A joint draw at each listed point. A Gaussian copula gives every row exactly its skewed marginal."""
        shapes = self.shapes()
        draws = np.empty((len(points), len(shapes)))
        for point in np.unique(points):
            own = np.flatnonzero(points == point)
            mean, sd, deviations = self.gaussian_draws(int(point), rng, len(own))
            draws[own] = mean + sd * bend(deviations / np.maximum(sd, 1e-150), shapes)
        return draws


class Solution(ABC):
    """A fitted model, as a mixture over M points of its hyperparameters.

    Attributes
    ----------
    model : Model
    control : Control
    weights : ndarray of shape (M,)
    family_values : ndarray of shape (M, d)
        The values of the family's parameters at each point.
    backend, reason : str
    converged : bool
    """

    model: Model
    control: Control
    weights: Floats
    family_values: Floats
    backend: str
    reason: str
    converged: bool

    @property
    @abstractmethod
    def outcome(self) -> Any:
        """What the fitter found: a dataclass of arrays, which the constructor takes after the model and the control."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), self.model.recipe, self.control, self.outcome)

    @abstractmethod
    def coefficients(self) -> Marginals:
        """The marginals of the fixed effects."""

    @abstractmethod
    def coefficient_covariance(self) -> Floats:
        """Their covariance."""

    @abstractmethod
    def predictor(
        self, frame: pd.DataFrame, fixed: Sequence[Matrix], offset: Floats, terms: Sequence[int]
    ) -> Predictor:
        """The predictor of complete rows, from their fixed design, their offset and the listed latent terms."""

    def fitted(self) -> Predictor:
        """The whole predictor of the observed rows."""
        model = self.model
        return self.predictor(model.frame, model.fixed.blocks, model.offset, range(len(model.specs)))

    def workers(self, label: str) -> Workers:
        """The threads and the progress bar for a piece of work."""
        return Workers(self.control.threads, self.control.progress, label)

    def generator(self, seed: int | np.random.Generator | None) -> np.random.Generator:
        """The source of random draws. With no seed, a call repeats exactly."""
        if not isinstance(seed, np.random.Generator | np.random.SeedSequence | None):
            require_whole(seed, "seed", 0)
        return np.random.default_rng(self.control.seed if seed is None else seed)

    def points(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draws of the mixture's component."""
        return rng.choice(len(self.weights), count, p=self.weights)


def _rebuilt(kind: Callable[..., Solution], recipe: Recipe, control: Control, outcome: Any) -> Solution:
    """A solution from its pickle, which holds no built term, factor or unused column."""
    return kind(Model.from_recipe(recipe), control, outcome)
