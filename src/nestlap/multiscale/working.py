"""The rows of a fit, and the Gaussian model at the sites that stands in for them during one round."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from nestlap.arrays import Floats, Ints
from nestlap.likelihood import Likelihood

_NODES = np.sqrt(3) * np.array([[-1.0], [0.0], [1.0]])  # Gauss–Hermite
_MASSES = np.array([1, 4, 1]) / 6


@dataclass(frozen=True)
class Data:
    """Rows, each at one of `sites` sites. A site may have none."""

    sites: int
    site: Ints
    design: Floats
    offset: Floats
    likelihood: Likelihood

    def take(self, rows: Ints) -> "Data":
        return Data(self.sites, self.site[rows], self.design[rows], self.offset[rows], self.likelihood.take(rows))

    @cached_property
    def totals(self) -> sparse.csr_array:
        """The matrix that adds up the rows of each site."""
        rows = len(self.site)
        return sparse.csr_array((np.ones(rows), (self.site, np.arange(rows))), shape=(self.sites, rows))

    def is_replicated(self) -> bool:
        """Whether enough sites have differing responses to tell a site's own effect from noise."""
        response = self.likelihood.start()
        any_one = np.empty(self.sites)
        any_one[self.site] = response
        return bool(np.count_nonzero(self.totals @ (response != any_one[self.site])) > self.sites / 4)

    def expected(self, eta: Floats, variance: Floats, values: Floats, order: int) -> list[Floats]:
        """The kernel of ℓ and its derivatives, averaged over a normal η that has the given variance at each site."""
        if self.likelihood.quadratic:
            return list(self.likelihood.derivatives(eta, values, order))
        nodes = eta + _NODES * np.sqrt(variance)[self.site]
        return [_MASSES @ part for part in self.likelihood.derivatives(nodes, values, order)]


class Working:
    """The working responses z and weights W of the rows, summed by site, with the sites' own effects integrated out.

    Attributes
    ----------
    objective : float
        The expected kernel of the log likelihood, at the point of linearisation.
    row_weights : ndarray of shape (rows,)
    kept : ndarray of shape (sites,)
        The share of a site's information that its own effect leaves to the layers.
    weights : ndarray of shape (sites,)
        That information.
    response : ndarray of shape (sites,)
        The mean of z, times `weights`.
    design : ndarray of shape (sites, p)
        The mean of X.
    within, contrasts : ndarray of shapes (p, p) and (p,)
        The parts of XᵀWX and XᵀWz that come from differences within sites.
    """

    def __init__(self, data: Data, eta: Floats, variance: Floats, values: Floats, site_variance: float) -> None:
        kernel, score, curvature = data.expected(eta, variance, values, 2)
        self.objective = float(kernel.sum())
        self.row_weights = np.maximum(-curvature, 1e-12 * np.abs(curvature).mean())
        weights, response = self.row_weights[:, None], self.row_weights * (eta - data.offset) + score
        information = data.totals @ self.row_weights
        self.kept = 1 / (1 + site_variance * information)
        self.weights = self.kept * information
        self.response = self.kept * (data.totals @ response)
        self.design = data.totals @ (data.design * weights) / np.where(information > 0, information, 1)[:, None]
        centred = data.design - self.design[data.site]
        self.within, self.contrasts = centred.T @ (centred * weights), centred.T @ response
