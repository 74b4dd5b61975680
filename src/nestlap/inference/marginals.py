"""The posterior marginals of many quantities, each a mixture of skewed Gaussians."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from nestlap.arrays import Floats, Ints
from nestlap.inference.quadrature import batches
from nestlap.inference.shapes import bend, mixture_quantile
from nestlap.workers import halves


@dataclass(frozen=True)
class Marginals:
    """n quantities over the M points of the hyperparameters.

    Attributes
    ----------
    weights : ndarray of shape (M,)
    means, variances : ndarray of shape (M, n)
    shapes : ndarray of shape (n, 2)
        The skewness and the span, which the components share.
    """

    weights: Floats
    means: Floats
    variances: Floats
    shapes: Floats

    @property
    def mean(self) -> Floats:
        """The mixtures' means."""
        return self.weights @ self.means

    @property
    def sd(self) -> Floats:
        """The mixtures' standard deviations."""
        return np.sqrt(self.weights @ (self.variances + (self.means - self.mean) ** 2))

    def take(self, rows: Ints | slice) -> "Marginals":
        """The marginals of some of the quantities."""
        return Marginals(self.weights, self.means[:, rows], self.variances[:, rows], self.shapes[rows])

    def quantile(self, probability: float) -> Floats:
        """The mixtures' quantiles."""
        return mixture_quantile(probability, self.weights, self.means, np.sqrt(self.variances), self.shapes)

    def nodes(self, point: int, width: float | Floats = 1.0) -> Iterator[tuple[Ints, Floats, Floats]]:
        """Rows, nodes (k, rows) and weights (k,) of one component, for integrands that bend over `width`."""
        sd = np.sqrt(self.variances[point])
        for rows, rule in batches(sd / width, sd < 0.2 * width):
            yield rows, self.means[point, rows] + sd[rows] * bend(rule.nodes[:, None], self.shapes[rows]), rule.weights

    def expectation(self, function: Callable[[Floats, Ints, int], Floats], width: float | Floats = 1.0) -> Floats:
        """The posterior mean of ``function(values, rows, point)``, which maps shape (k, rows) to (..., k, rows)."""

        def of_rows(first: int, stop: int) -> Floats:
            some, total = self.take(slice(first, stop)), None
            for point, weight in enumerate(self.weights):
                for rows, values, rule in some.nodes(
                    point, width if np.ndim(width) == 0 else np.asarray(width)[first:stop]
                ):
                    part = weight * (rule @ function(values, first + rows, point))
                    total = np.zeros((*part.shape[:-1], stop - first)) if total is None else total
                    total[..., rows] += part
            return np.zeros(0) if total is None else total

        return np.concatenate(halves(of_rows, len(self.shapes), 100.0 * self.means.size), axis=-1)
