"""Solves with a supernodal factor, and quadratic forms in its inverse."""

import numpy as np

from nestlap.arrays import Floats, Ints
from nestlap.compiled import kernel
from nestlap.linalg.blas import BELOW, COLUMNS, HEIGHT, MINUS_ONE, ONE, WIDTH, ZERO, L, N, R, T, gemm, gemv, trsm, trsv
from nestlap.linalg.layout import place_in
from nestlap.linalg.supernodal import add_multiple

_SMALL = 400  # entries of a panel times right-hand sides, below which plain loops are quicker than BLAS


@kernel
def substitute(
    starts: Ints,
    rows: Ints,
    panels: Floats,
    x: Floats,
    count: int,
    forward: bool,
    spare: Floats,
    scratch: Ints,
    low: int,
    stop: int,
) -> None:
    """Overwrite x, which holds `count` columns row by row, with L⁻¹ x or with L⁻ᵀ x, for a range of supernodes."""
    c, side = np.int64(scratch.ctypes.data), np.int64(spare.ctypes.data)
    for step in range(stop - low):
        s = low + step if forward else stop - 1 - step
        first, listed, at = starts[s, 0], starts[s, 1], starts[s, 2]
        width, height = starts[s + 1, 0] - first, starts[s + 1, 1] - listed
        if width * height * count < _SMALL or width == 1:
            for turn in range(width):
                j = turn if forward else width - 1 - turn
                own = at + j * height
                scale = 1 / panels[own + j]  # a division in the loop would hold up each next column
                for k in range(count):
                    mine = np.uint64((first + j) * count + k)
                    value = x[mine]
                    if forward:
                        value *= scale
                        for i in range(np.uint64(j + 1), np.uint64(height)):
                            x[np.uint64(rows[np.uint64(listed) + i] * count + k)] -= panels[np.uint64(own) + i] * value
                    else:
                        for i in range(np.uint64(j + 1), np.uint64(height)):
                            value -= panels[np.uint64(own) + i] * x[np.uint64(rows[np.uint64(listed) + i] * count + k)]
                        value *= scale
                    x[mine] = value
            continue
        scratch[0], scratch[1], scratch[2], scratch[3] = width, height, height - width, count
        top, block = np.int64(panels.ctypes.data) + 8 * at, np.int64(x.ctypes.data) + 8 * first * count
        if count == 1:  # the routines for matrices would first repack the panel
            below, stride = top + 8 * width, c + COLUMNS
            if forward:
                trsv(c + L, c + N, c + N, c + WIDTH, top, c + HEIGHT, block, stride)
                gemv(c + N, c + BELOW, c + WIDTH, c + ONE, below, c + HEIGHT, block, stride, c + ZERO, side, stride)
                for i in range(np.uint64(height - width)):
                    x[np.uint64(rows[np.uint64(listed + width) + i])] -= spare[i]
            else:
                for i in range(np.uint64(height - width)):
                    spare[i] = x[np.uint64(rows[np.uint64(listed + width) + i])]
                gemv(
                    c + T, c + BELOW, c + WIDTH, c + MINUS_ONE, below, c + HEIGHT, side, stride, c + ONE, block, stride
                )
                trsv(c + L, c + T, c + N, c + WIDTH, top, c + HEIGHT, block, stride)
        elif forward:
            trsm(c + R, c + L, c + T, c + N, c + COLUMNS, c + WIDTH, c + ONE, top, c + HEIGHT, block, c + COLUMNS)
            gemm(
                c + N,
                c + T,
                c + COLUMNS,
                c + BELOW,
                c + WIDTH,
                c + ONE,
                block,
                c + COLUMNS,
                top + 8 * width,
                c + HEIGHT,
                c + ZERO,
                side,
                c + COLUMNS,
            )
            for i in range(height - width):
                add_multiple(x, rows[listed + width + i] * count, spare, i * count, count, -1.0)
        else:
            for i in range(height - width):
                for k in range(count):
                    spare[np.uint64(i * count + k)] = x[np.uint64(rows[listed + width + i] * count + k)]
            gemm(
                c + N,
                c + N,
                c + COLUMNS,
                c + WIDTH,
                c + BELOW,
                c + MINUS_ONE,
                side,
                c + COLUMNS,
                top + 8 * width,
                c + HEIGHT,
                c + ONE,
                block,
                c + COLUMNS,
            )
            trsm(c + R, c + L, c + N, c + N, c + COLUMNS, c + WIDTH, c + ONE, top, c + HEIGHT, block, c + COLUMNS)


@kernel
def put(x: Floats, order: Ints, out: Floats, first: int, stop: int) -> None:
    """out[order[first:stop]] = x[first:stop], for matrices that are flattened row by row."""
    count = np.uint64(len(x) // max(len(order), 1))
    for row in range(np.uint64(first), np.uint64(stop)):
        if count == 1:
            out[np.uint64(order[row])] = x[row]
            continue
        for k in range(count):
            out[np.uint64(order[row]) * count + k] = x[row * count + k]


@kernel
def quadratic_forms(
    starts: Ints,
    rows: Ints,
    owners: Ints,
    factor: Floats,
    inverse: Floats,
    pointers: Ints,
    nodes: Ints,
    entries: Floats,
    lists: Ints,
    values: Floats,
    budget: float,
    out: Floats,
) -> None:
    """aᵀH⁻¹a for sparse rows a, whose nodes are sorted in the order of elimination.

    A row is eliminated up the tree until what is left of it lies within one supernode's rows, where
    the selected inverse has every pair. A row within the pattern takes no step at all. One that would
    read more than `budget` entries of the factor is given up, as −∞.
    """
    support, merged, places, value, kept, local = lists[0], lists[1], lists[2], values[0], values[1], values[2]
    for row in range(len(out)):
        count, total = pointers[row + 1] - pointers[row], 0.0
        left = budget
        for i in range(count):
            support[i], value[i] = nodes[pointers[row] + i], entries[pointers[row] + i]
        while count:
            s, outside = np.int64(owners[support[0]]), 0
            for i in range(count):
                places[i] = place_in(starts, rows, s, support[i])
                outside += places[i] < 0
            if not outside:
                break
            listed, width, height = starts[s, 1], starts[s + 1, 0] - starts[s, 0], starts[s + 1, 1] - starts[s, 1]
            left -= width * height
            if left < 0:
                count, total = 0, -np.inf
                break
            for i in range(height):
                local[i] = 0.0
            outside, lowest = 0, places[0]
            for i in range(count):
                if places[i] < 0:
                    merged[outside], kept[outside] = support[i], value[i]
                    outside += 1
                else:
                    local[places[i]] = value[i]
            for j in range(lowest, width):
                solved = local[j] / factor[starts[s, 2] + j * height + j]
                total += solved * solved
                add_multiple(local, j + 1, factor, starts[s, 2] + j * height + j + 1, height - j - 1, -solved)
            count, i, j = outside + height - width, 0, width
            for k in range(count):
                if j == height or (i < outside and merged[i] < rows[listed + j]):
                    support[k], value[k], i = merged[i], kept[i], i + 1
                else:
                    support[k], value[k], j = rows[listed + j], local[j], j + 1
        s = np.int64(owners[support[0]]) if count else np.int64(0)
        for j in range(count):
            if owners[support[j]] != s:
                s = np.int64(owners[support[j]])
                for i in range(j, count):
                    places[i] = place_in(starts, rows, s, support[i])
            base = starts[s, 2] + (support[j] - starts[s, 0]) * (starts[s + 1, 1] - starts[s, 1])
            across = 0.0
            for i in range(j + 1, count):
                across += inverse[np.uint64(base + places[np.uint64(i)])] * value[np.uint64(i)]
            total += value[j] * (2 * across + value[j] * inverse[base + places[j]])
        out[row] = total


@kernel
def squared_norms(
    starts: Ints,
    rows: Ints,
    owners: Ints,
    factor: Floats,
    pointers: Ints,
    nodes: Ints,
    entries: Floats,
    x: Floats,
    reached: Ints,
    spare: Floats,
    scratch: Ints,
    forward: bool,
    out: Floats,
) -> None:
    """Add |L⁻¹a|² for a few sparse rows a, together and over only the supernodes that they reach.

    `x` and `reached` are zero before and after.
    """
    count = len(out)
    for k in range(count):
        for place in range(pointers[k], pointers[k + 1]):
            x[nodes[place] * count + k], reached[owners[nodes[place]]] = entries[place], 1
    for s in range(len(reached)):
        if not reached[s]:
            continue
        substitute(starts, rows, factor, x, count, forward, spare, scratch, s, s + 1)
        reached[s], below = 0, starts[s, 1] + starts[s + 1, 0] - starts[s, 0]
        if below < starts[s + 1, 1]:
            reached[owners[rows[below]]] = 1
        for column in range(starts[s, 0], starts[s + 1, 0]):
            own = x[column * count : (column + 1) * count]
            for k in range(count):
                out[k], own[k] = out[k] + own[k] * own[k], 0.0
