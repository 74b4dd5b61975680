"""The covariance of a Gaussian under exact linear constraints."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack

from nestlap.arrays import Floats, Ints
from nestlap.compiled import kernel
from nestlap.linalg import Design, Factor, NotPositiveDefinite, Structure
from nestlap.workers import halves

_TIE = 1e-3  # an anchor's tie, as a share of its diagonal: firm enough to factorise, loose enough to undo


@kernel
def pair_products(rows: Ints, columns: Ints, vectors: Floats, signs: Floats, out: Floats) -> None:
    """Add the entries of ``vectors @ diag(signs) @ vectors.T`` at the listed places."""
    for place in range(len(rows)):
        i, j, total = np.uint64(rows[place]), np.uint64(columns[place]), 0.0
        for k in range(len(signs)):
            total += signs[k] * vectors[i, k] * vectors[j, k]
        out[place] += total


def inverse_root(matrix: Floats) -> tuple[Floats, float]:
    """R with R Rᵀ = matrix⁻¹, and log |matrix|, for a small positive definite matrix."""
    if not len(matrix):
        return matrix, 0.0
    upper, failed = lapack.dpotrf(matrix)
    if failed or not np.isfinite(upper[-1, -1]):
        raise NotPositiveDefinite
    return lapack.dtrtri(upper)[0], 2 * float(np.log(upper.diagonal()).sum())


@dataclass(frozen=True)
class Covariance:
    """Σ = H⁻¹ + vectors diag(signs) vectorsᵀ, for a factorised H.

    Each constraint takes one vector away, by kriging, and each anchor that is untied adds one.
    `log_det` is that of the precision on the subspace where the constraints hold.
    """

    factor: Factor
    log_det: float
    vectors: Floats
    signs: Floats

    @classmethod
    def factorise(cls, structure: Structure, values: Floats, constraints: Floats, anchors: Ints) -> "Covariance":
        """Factorise the precision in `values`, under constraints given as orthonormal columns."""
        if not constraints.size:
            factor = structure.factor(values)
            return cls(factor, factor.log_det, constraints, np.zeros(0))
        ties = _TIE * np.abs(values[structure.diagonal[anchors]])
        values[structure.diagonal[anchors]] += ties
        factor = structure.factor(values)
        solved = factor.solve(np.hstack([constraints, unit_columns(len(constraints), anchors)]))
        kriging, tied = np.hsplit(solved, [constraints.shape[1]])
        root, log_det_constraints = inverse_root(constraints.T @ kriging)
        kriging = kriging @ root
        tied = (tied - kriging @ kriging[anchors].T) * np.sqrt(ties)
        root, log_det_ties = inverse_root(np.eye(len(ties)) - np.sqrt(ties)[:, None] * tied[anchors])
        signs = np.repeat([-1.0, 1.0], [kriging.shape[1], len(ties)])
        log_det = factor.log_det + log_det_constraints + log_det_ties
        return cls(factor, log_det, np.hstack([kriging, tied @ root]), signs)

    def columns(self, nodes: Ints) -> Floats:
        """The covariance of every node with some."""
        return self.solve(unit_columns(len(self.vectors), nodes))

    def explained_by(self, nodes: Ints) -> tuple[Floats, float]:
        """B with B Bᵀ the covariance that some nodes explain, and the log-determinant of their own."""
        columns = self.columns(nodes)
        root, log_det = inverse_root(columns[nodes])
        explained = np.empty(columns.shape)
        halves(
            lambda i, j: np.matmul(columns[i:j], root, out=explained[i:j]), len(columns), columns.size * len(root) / 3
        )
        return explained, log_det

    def plus(self, vectors: Floats, sign: float, log_det: float = 0.0) -> "Covariance":
        """Σ + sign · vectors vectorsᵀ."""
        signs = np.append(self.signs, np.full(vectors.shape[1], sign))
        return replace(self, log_det=self.log_det + log_det, vectors=np.hstack([self.vectors, vectors]), signs=signs)

    def solve(self, right: Floats) -> Floats:
        """Σ times a vector or a matrix."""
        solved = self.factor.solve(right)
        if self.signs.size:
            solved += self.vectors @ ((right.T @ self.vectors) * self.signs).T
        return solved

    def entries(self, rows: Ints, columns: Ints, positions: Ints) -> Floats:
        """Σ at places of the factor's pattern."""
        entries = self.factor.inverse[positions]
        if self.signs.size:
            pair_products(rows, columns, self.vectors, self.signs, entries)
        return entries

    def variances(self, design: Design, *, fitted: bool = False) -> Floats:
        """diag(A Σ Aᵀ), where `fitted` says that A is the design that the factor was analysed with."""
        variances = self.factor.row_variances() if fitted else self.factor.quadratic_forms(design)

        def of_vectors(first: int, stop: int) -> Floats:
            total = np.zeros(len(variances))
            for part in (slice(start, min(start + 16, stop)) for start in range(first, stop, 16)):
                rows = design @ np.ascontiguousarray(self.vectors[:, part])
                total += np.square(rows, out=rows) @ self.signs[part]
            return total

        count = self.signs.size
        added = halves(of_vectors, count, 20.0 * (count - 16) * len(variances)) if count else []
        return np.maximum(sum(added, variances), 0.0)

    def draw(self, rng: np.random.Generator, count: int, conditions: Floats) -> Floats:
        """Draws with mean zero, as columns. `conditions` spans the combinations that the negative vectors remove."""
        removed, added = self.vectors[:, self.signs < 0], self.vectors[:, self.signs > 0]
        draws = self.factor.colour(rng.standard_normal((len(self.vectors), count)))
        if removed.size:
            draws -= removed @ np.linalg.solve(conditions.T @ removed, conditions.T @ draws)
        return draws + added @ rng.standard_normal((added.shape[1], count))


def unit_columns(size: int, nodes: Ints) -> Floats:
    """The columns of the identity for some nodes."""
    columns = np.zeros((size, len(nodes)))
    columns[nodes, np.arange(len(nodes))] = 1.0
    return columns
