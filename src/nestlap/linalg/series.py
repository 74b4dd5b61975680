"""A large dense block that is nearly diagonal, handled by power series in place of a Cholesky factor.

Widely crossed groups leave such a block. Scaled to a unit diagonal it is C. Its few strong directions U are
eliminated exactly, with B = CU and G = UᵀB, which leaves M = C − BG⁻¹Bᵀ + UUᵀ = I − R for a small R. Then

    log |C| = log |G| − Σ tr(Rᵏ) / k      C⁻¹ = UG⁻¹Uᵀ + P (Σ Rᵏ) Pᵀ      P = I − UG⁻¹Bᵀ
"""

from itertools import count

import numpy as np

from nestlap.arrays import Floats
from nestlap.compiled import kernel
from nestlap.linalg.blas import call
from nestlap.linalg.schur import Schur
from nestlap.workers import spread

ERROR = 0.01  # the most that a log-determinant may be off
_DIRECTIONS, _PROBES = 5, 8
_MOST_FOURTH_POWER = 0.02  # tr(R⁴), which bounds what the series leave out
_RUN = 32  # columns in one task


@kernel
def _row_squares(upper: Floats, weights: Floats, out: Floats) -> None:
    """Add Σⱼ Sᵢⱼ² weightsⱼ over j ≠ i, for a symmetric S given by its upper triangle."""
    for i in range(len(out)):
        total, weight = 0.0, weights[i]
        for j in range(np.uint64(i + 1), np.uint64(len(out))):
            square = upper[i, j] * upper[i, j]
            total += square * weights[j]
            out[j] += square * weight
        out[i] += total


class Series:
    """A matrix S, given by its sparse parts. It is also written out into `lower`, which is not kept.

    Attributes
    ----------
    accurate : bool
        Whether the series converge quickly. If not, nothing else may be used.
    log_det : float
    """

    def __init__(self, parts: Schur, lower: Floats) -> None:
        parts.write(lower)
        self.parts, self.accurate = parts, bool((lower.diagonal() > 0).all())
        if not self.accurate:
            return
        rng, self.scale = np.random.default_rng(0), lower.diagonal()[:, None] ** -0.5
        self.u = np.linalg.qr(rng.standard_normal((len(lower), _DIRECTIONS)))[0]
        for _ in range(3):  # the block power method
            self.u = np.linalg.qr(self.u - self._scaled_times(self.u))[0]
        self.b = self._scaled_times(self.u)
        self.strengths, turn = np.linalg.eigh(self.u.T @ self.b)  # which makes G diagonal
        self.u, self.b = self.u @ turn, self.b @ turn
        once = self._rest_times(rng.choice([-1.0, 1.0], (len(lower), _PROBES)))
        twice = self._rest_times(once)
        third, fourth = np.vdot(once, twice) / _PROBES, np.vdot(twice, twice) / _PROBES
        self.accurate = bool(self.strengths[0] > 0 and fourth < _MOST_FOURTH_POWER)
        if self.accurate:
            self.squares, first = self._squared_diagonal(lower), np.vdot(self.b, self.b / self.strengths) - _DIRECTIONS
            rest = first + self.squares.sum() / 2 + third / 3 + fourth / 4
            self.log_det = float(np.log(self.strengths).sum() - rest - 2 * np.log(self.scale).sum())

    def _scaled_times(self, x: Floats) -> Floats:
        """C x."""
        return self.scale * self.parts.times(self.scale * x)

    def _low_rank_times(self, x: Floats) -> Floats:
        """F x, where R = I − C + F."""
        return (self.b / self.strengths) @ (self.b.T @ x) - self.u @ (self.u.T @ x)

    def _rest_times(self, x: Floats) -> Floats:
        """R x."""
        return x - self._scaled_times(x) + self._low_rank_times(x)

    def _squared_diagonal(self, lower: Floats) -> Floats:
        """The diagonal of R², from the rows of I − C and the columns of F."""
        weights, own = self.scale[:, 0] ** 2, np.zeros(len(lower))
        _row_squares(lower.T, weights, own)
        vectors, signs = np.hstack([self.b, self.u]), np.r_[1 / self.strengths, -np.ones(_DIRECTIONS)]
        moved = vectors - np.hstack([self._scaled_times(self.b), self.b])
        return weights * own + (vectors * (2 * moved + self._low_rank_times(vectors))) @ signs

    def _power(self, x: Floats, exponent: float, tolerance: float = 1e-6) -> Floats:
        """M to a power, times x."""
        total, term, least = x.copy(), x, tolerance * np.linalg.norm(x, axis=0)
        for k in count():
            term = self._rest_times(term) * (k - exponent) / (k + 1)
            total += term
            if not (np.linalg.norm(term, axis=0) > least).any():
                break
        return total

    def _projected(self, x: Floats) -> Floats:
        """P x."""
        return x - (self.u / self.strengths) @ (self.b.T @ x)

    def solve(self, right: Floats) -> Floats:
        """S⁻¹ times a matrix."""
        right = self.scale * right
        strong = (self.u / self.strengths).T @ right
        return self.scale * (self.u @ strong + self._projected(self._power(right - self.b @ strong, -1.0)))

    def colour(self, noise: Floats) -> Floats:
        """Standard normal columns, turned into draws with the covariance S⁻¹."""
        strong = (self.u / np.sqrt(self.strengths)) @ (self.u.T @ noise)
        return self.scale * (strong + self._projected(self._power(noise, -0.5)))

    def invert(self, lower: Floats) -> None:
        """Overwrite S with its inverse, in which M⁻¹ is I + R and the diagonal of R²."""
        a, solved = self.u / self.strengths, self._power(self.b, -1.0, 1e-2)
        cross = a @ (self.b.T @ solved + np.diag(self.strengths)) / 2 - solved
        left = np.asfortranarray(self.scale * np.hstack([self.b / self.strengths, -self.u, a, cross]))
        right = np.asfortranarray(self.scale * np.hstack([self.b, self.u, cross, a]))
        weights = self.scale[:, 0] ** 2
        lower[np.diag_indices_from(lower)] -= (2 + self.squares) / weights

        def of_columns(first: int) -> None:
            block = lower[first:, first : first + _RUN]
            block *= weights[first:, None]
            block *= weights[first : first + _RUN]
            call("dgemm", b"NT", *block.shape, left.shape[1], 1.0, left[first:], right[first:], -1.0, block)

        spread(of_columns, range(0, len(lower), _RUN), np.inf)
