"""The working linear model: coefficients and layers, given Gaussian data at the sites."""

import numpy as np
from scipy import linalg

from nestlap.arrays import Floats
from nestlap.multiscale.lattice import Lattice

_MOST_SWEEPS = 200


def column_dots(a: Floats, b: Floats) -> Floats:
    """The inner product of each pair of columns."""
    return np.einsum("ij,ij->j", a, b)


class Smoother:
    """The posterior precision H of the effects (β, b): the coefficients, then the knots of every layer.

    Arrays of effects have one column for each system that is solved.

    Parameters
    ----------
    lattice : Lattice
    variances : ndarray of shape (layers,)
        The prior variance τ² of the knots of each layer.
    weights : ndarray of shape (sites,)
    design : ndarray of shape (sites, p)
        The mean of the fixed effects' columns at each site.
    within : ndarray of shape (p, p)
        What else is known of β: its prior precision, and the information from contrasts within sites.

    Attributes
    ----------
    information : list of ndarray
        For each layer, the weight A of the data in each knot's window. To a layer the narrower ones are
        noise, so it receives only the share 1/(1 + τ²A) that each of them leaves.
    """

    def __init__(self, lattice: Lattice, variances: Floats, weights: Floats, design: Floats, within: Floats) -> None:
        self.lattice, self.variances, self.weights, self.design = lattice, variances, weights, design
        self._within, self._p = within, design.shape[1]
        self._precision = lattice.per_knot(1 / variances)[:, None]
        self.information: list[Floats] = []
        self._gain: list[Floats] = []
        left = weights
        for level in reversed(range(len(variances))):
            information = lattice.up(level, left)
            kept = 1 / (1 + variances[level] * information)
            self.information.insert(0, information)
            self._gain.insert(0, variances[level] * kept[:, None])
            left = information * kept

        weighted = design * weights[:, None]
        cross = lattice.gather(weighted)
        self._absorbed = self._sweep(cross)
        gram = design.T @ weighted + within
        lengths = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
        norms = np.outer(lengths, lengths)
        # The hold-out can leave a column with no data, hence the pseudo-inverse.
        self._beta_covariance = linalg.pinvh((gram - cross.T @ self._absorbed) / norms) / norms if self._p else gram

    def predictor(self, effects: Floats) -> Floats:
        """Xβ plus the field, at the sites."""
        result = self.lattice.field(effects[self._p :])
        result += self.design @ effects[: self._p]
        return result

    def gather(self, values: Floats) -> Floats:
        """The transpose of `predictor`."""
        return np.concatenate([self.design.T @ values, self.lattice.gather(values)])

    def approximate(self, target: Floats) -> Floats:
        """About H⁻¹ times the target, from one sweep. It errs towards zero."""
        p = self._p
        beta = self._beta_covariance @ (target[:p] - self._absorbed.T @ target[p:])
        knots = self._sweep(target[p:])
        knots -= self._absorbed @ beta
        return np.concatenate([beta, knots])

    def solve(self, target: Floats, start: Floats, tolerance: Floats | float) -> Floats:
        """H⁻¹ times the target, by conjugate gradients on sweeps, until about eᵀHe ≤ tolerance for the error e."""
        solution, residual = start.copy(), target - self._multiply(start)
        direction = self.approximate(residual)
        energy = column_dots(residual, direction)
        for _ in range(_MOST_SWEEPS):
            product = self._multiply(direction)
            step = _ratio(energy, column_dots(direction, product))
            solution += step * direction
            residual -= step * product
            swept = self.approximate(residual)
            energy, previous = column_dots(residual, swept), energy
            if (energy <= tolerance).all():
                break
            direction *= _ratio(energy, previous)
            direction += swept
        return solution + swept  # nearly exact for faint layers, which count for little in that measure

    def _multiply(self, effects: Floats) -> Floats:
        p = self._p
        weighted = self.predictor(effects)
        weighted *= self.weights[:, None]
        result = self.gather(weighted)
        result[:p] += self._within @ effects[:p]
        result[p:] += self._precision * effects[p:]
        return result

    def _sweep(self, target: Floats) -> Floats:
        """From coarse to fine, each knot takes the shrunken local mean of what the broader layers leave."""
        lattice, knots = self.lattice, target.copy()
        passed: Floats | float = 0.0
        for level in range(len(lattice.layers) - 1, 0, -1):
            own = knots[lattice.layers[level]]
            passed = lattice.up(level - 1, passed - self.information[level][:, None] * self._gain[level] * own)
            knots[lattice.layers[level - 1]] += passed
        total = knots[lattice.layers[0]]
        total *= self._gain[0]
        for level, layer in enumerate(lattice.layers[1:], 1):
            total = lattice.down(level - 1, total)
            own = knots[layer]
            own -= self.information[level][:, None] * total
            own *= self._gain[level]
            total += own
        return knots


def _ratio(a: Floats, b: Floats) -> Floats:
    """a / b, and zero for a system that is solved already."""
    return np.divide(a, b, out=np.zeros_like(a), where=b > 0)
