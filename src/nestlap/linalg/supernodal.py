"""The Cholesky factor and its selected inverse, panel by panel. Small panels use plain loops, and large ones BLAS."""

import math

import numpy as np

from nestlap.arrays import Floats, Ints
from nestlap.compiled import kernel
from nestlap.linalg.blas import (
    BELOW,
    HEIGHT,
    MINUS_ONE,
    ONE,
    STATUS,
    WIDTH,
    ZERO,
    L,
    N,
    R,
    T,
    gemm,
    potrf,
    potri,
    symm,
    syrk,
    trsm,
)
from nestlap.linalg.layout import place_in

_SMALL = 2000  # width × height² of a panel below which a call to BLAS costs more than it saves


@kernel
def _exchange(
    starts: Ints,
    rows: Ints,
    owners: Ints,
    supernode: int,
    panels: Floats,
    trunk: Floats,
    square: Floats,
    places: Ints,
    gather: bool,
) -> None:
    """Read the entries among a supernode's rows below into a lower triangle, or subtract that triangle from them.

    Columns past the end of `owners` are left alone. Entries past the end of `panels` continue in `trunk`.
    """
    first = starts[supernode, 1] + starts[supernode + 1, 0] - starts[supernode, 0]
    below, target = starts[supernode + 1, 1] - first, np.int64(-1)
    for j in range(below):
        column = rows[first + j]
        if column >= len(owners):
            break
        if owners[column] != target:
            target = np.int64(owners[column])
            for i in range(j, below):
                places[i] = place_in(starts, rows, target, np.int64(rows[first + i]))
        base = starts[target, 2] + (column - starts[target, 0]) * (starts[target + 1, 1] - starts[target, 1])
        own = np.uint64(j * below)
        if gather:
            for k in range(np.uint64(j), np.uint64(below)):
                square[own + k] = panels[np.uint64(base) + places[k]]
        elif base < len(panels):
            for k in range(np.uint64(j), np.uint64(below)):
                panels[np.uint64(base) + places[k]] -= square[own + k]
        else:
            for k in range(np.uint64(j), np.uint64(below)):
                trunk[np.uint64(base - len(panels)) + places[k]] -= square[own + k]


@kernel
def add_multiple(to: Floats, start: int, source: Floats, source_start: int, count: int, factor: float) -> None:
    """to[start:][:count] += factor · source[source_start:][:count]."""
    for k in range(np.uint64(count)):
        to[np.uint64(start) + k] += factor * source[np.uint64(source_start) + k]


@kernel
def cholesky(
    starts: Ints,
    rows: Ints,
    owners: Ints,
    panels: Floats,
    trunk: Floats,
    square: Floats,
    places: Ints,
    scratch: Ints,
    gather: bool,
    first: int,
    stop: int,
) -> float:
    """Eliminate a range of supernodes in place. The result is their log-determinant, or NaN if they have none."""
    log_det, product = 0.0, 1.0
    c, spare = np.int64(scratch.ctypes.data), np.int64(square.ctypes.data)
    for s in range(first, stop):
        at, width, height = starts[s, 2], starts[s + 1, 0] - starts[s, 0], starts[s + 1, 1] - starts[s, 1]
        below = height - width
        if width * height * height < _SMALL or width == 1:
            for k in range(np.uint64(below * below)):
                square[k] = 0.0
            for j in range(width):
                own = at + j * height
                if not panels[own + j] > 0:
                    return np.nan
                scale = 1 / math.sqrt(panels[own + j])
                for k in range(np.uint64(own + j), np.uint64(own + height)):
                    panels[k] *= scale
                for i in range(j + 1, width):
                    add_multiple(panels, at + i * height + i, panels, own + i, height - i, -panels[own + i])
                for i in range(below):
                    add_multiple(square, i * below + i, panels, own + width + i, below - i, panels[own + width + i])
        else:
            scratch[0], scratch[1], scratch[2] = width, height, below
            top = np.int64(panels.ctypes.data) + 8 * at
            potrf(c + L, c + WIDTH, top, c + HEIGHT, c + STATUS)
            if scratch[4] != 0:
                return np.nan
            if below:
                trsm(
                    c + R,
                    c + L,
                    c + T,
                    c + N,
                    c + BELOW,
                    c + WIDTH,
                    c + ONE,
                    top,
                    c + HEIGHT,
                    top + 8 * width,
                    c + HEIGHT,
                )
                syrk(
                    c + L, c + N, c + BELOW, c + WIDTH, c + ONE, top + 8 * width, c + HEIGHT, c + ZERO, spare, c + BELOW
                )
        _exchange(starts, rows, owners, s, panels, trunk, square, places, gather)
        for j in range(width):
            product *= panels[at + j * height + j]
            if not 1e-100 < product < 1e100:  # a logarithm for every column would be a tenth of a chain's time
                log_det, product = log_det + math.log(product), 1.0
    return 2 * (log_det + math.log(product))


@kernel
def invert(
    starts: Ints,
    rows: Ints,
    owners: Ints,
    panels: Floats,
    square: Floats,
    places: Ints,
    scratch: Ints,
    gather: bool,
    spare: Floats,
    first: int,
    stop: int,
) -> None:
    """Overwrite a range of a factor's supernodes with the inverse matrix on its pattern, by Takahashi's recursion.

    With Y = L₂₁ L₁₁⁻¹, Σ₂₁ = −Σ₂₂ Y and Σ₁₁ = (L₁₁ L₁₁ᵀ)⁻¹ − Yᵀ Σ₂₁, where Σ₂₂ lies in later panels.
    """
    c, known, y = np.int64(scratch.ctypes.data), np.int64(square.ctypes.data), np.int64(spare.ctypes.data)
    for s in range(stop - 1, first - 1, -1):
        at, width, height = starts[s, 2], starts[s + 1, 0] - starts[s, 0], starts[s + 1, 1] - starts[s, 1]
        below = height - width
        _exchange(starts, rows, owners, s, panels, panels, square, places, gather)
        if width * height * height < _SMALL or width == 1:
            for j in range(width - 1, -1, -1):
                own = at + j * height
                scale = 1 / panels[own + j]
                for i in range(j + 1, height):
                    spare[i], panels[own + i] = panels[own + i] * scale, 0.0
                variance = scale * scale
                for i in range(j + 1, height):  # a symmetric product, from the lower triangle's column i
                    source = panels if i < width else square
                    start = at + i * height if i < width else (i - width) * below - width
                    total, weight = source[start + i] * spare[i], spare[i]
                    for k in range(i + 1, height):
                        entry = source[np.uint64(start + k)]
                        total += entry * spare[np.uint64(k)]
                        panels[np.uint64(own + k)] -= entry * weight
                    panels[own + i] -= total
                    variance -= panels[own + i] * weight
                panels[own + j] = variance
        else:
            scratch[0], scratch[1], scratch[2] = width, height, below
            top = np.int64(panels.ctypes.data) + 8 * at
            if below:
                for j in range(width):
                    for k in range(np.uint64(below)):
                        spare[np.uint64(j * below) + k] = panels[np.uint64(at + j * height + width) + k]
                trsm(c + R, c + L, c + N, c + N, c + BELOW, c + WIDTH, c + ONE, top, c + HEIGHT, y, c + BELOW)
            potri(c + L, c + WIDTH, top, c + HEIGHT, c + STATUS)
            if below:
                side = top + 8 * width
                symm(
                    c + L,
                    c + L,
                    c + BELOW,
                    c + WIDTH,
                    c + MINUS_ONE,
                    known,
                    c + BELOW,
                    y,
                    c + BELOW,
                    c + ZERO,
                    side,
                    c + HEIGHT,
                )
                gemm(
                    c + T,
                    c + N,
                    c + WIDTH,
                    c + WIDTH,
                    c + BELOW,
                    c + MINUS_ONE,
                    y,
                    c + BELOW,
                    side,
                    c + HEIGHT,
                    c + ONE,
                    top,
                    c + HEIGHT,
                )
