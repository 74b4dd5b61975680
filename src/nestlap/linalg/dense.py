"""Dense lower triangles in Fortran's order, such as the last panel, by blocks that two threads share."""

from nestlap.arrays import Floats
from nestlap.linalg.blas import call, succeeds
from nestlap.workers import halves, spread, together

NARROWEST = 256  # columns, below which blocks gain nothing


def _blocks(lower: Floats) -> tuple[Floats, Floats, Floats]:
    half = len(lower) // 2
    return lower[:half, :half], lower[half:, :half], lower[half:, half:]


def cholesky(lower: Floats) -> bool:
    """Factorise a matrix in place, and say whether it was positive definite."""
    if len(lower) < NARROWEST:
        return succeeds("dpotrf", b"L", len(lower), lower)
    (top, side, rest), work = _blocks(lower), len(lower) ** 3 / 50
    if not cholesky(top):
        return False
    halves(lambda i, j: call("dtrsm", b"RLTN", j - i, len(top), 1.0, top, side[i:j]), len(side), work)
    first, across, second = _blocks(rest)
    above, below = side[: len(first)], side[len(first) :]

    def diagonal() -> None:
        for rows, block in (above, first), (below, second):
            call("dsyrk", b"LN", *rows.shape, -1.0, rows, 1.0, block)

    together(diagonal, lambda: call("dgemm", b"NT", *across.shape, len(top), -1.0, below, above, 1.0, across), work / 2)
    return cholesky(rest)


def solve(lower: Floats, right: Floats, *, transposed: bool) -> None:
    """Overwrite columns with L⁻¹ or L⁻ᵀ times them. SciPy's own solver would hold Python's lock."""
    call("dtrsm", b"LLTN" if transposed else b"LLNN", *right.shape, 1.0, lower, right)


def invert(lower: Floats) -> None:
    """Turn a factor L into (L Lᵀ)⁻¹ = XᵀX, with X = L⁻¹."""
    (top, side, rest), work = _blocks(lower), len(lower) ** 3 / 50
    spread(lambda own: succeeds("dtrtri", b"LN", len(own), own), (top, rest), work / 3)
    halves(lambda i, j: call("dtrmm", b"RLNN", j - i, len(top), -1.0, top, side[i:j]), len(rest), work)
    halves(lambda i, j: call("dtrmm", b"LLNN", len(rest), j - i, 1.0, rest, side[:, i:j]), len(top), work)
    kept = side.copy(order="F")

    def left() -> None:
        succeeds("dlauum", b"L", len(top), top)
        call("dsyrk", b"LT", len(top), len(rest), 1.0, kept, 1.0, top)

    def right() -> None:
        call("dtrmm", b"LLTN", *side.shape, 1.0, rest, side)
        succeeds("dlauum", b"L", len(rest), rest)

    together(left, right, work)
