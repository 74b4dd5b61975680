"""Supernodes, and the one layout of panels that a matrix, its factor and its selected inverse share.

A supernode is a run of columns with the same rows below them. Its panel is dense and stored by
column: its own rows first, then the rows below in order, of which the last are the border's.
"""

from typing import NamedTuple

import numpy as np

from nestlap import limits
from nestlap.arrays import Ints
from nestlap.compiled import kernel
from nestlap.linalg.ordering import Graph, elimination, ranks_of


class Layout(NamedTuple):
    """Where a factor's entries lie, with nodes numbered in the order of elimination.

    Attributes
    ----------
    starts : ndarray of shape (supernodes + 1, 3)
        Where each supernode's columns, rows and entries start.
    rows : ndarray
    owners : ndarray
        Each column's supernode.
    """

    starts: Ints
    rows: Ints
    owners: Ints

    def column_ends(self) -> Ints:
        """Where each column stops among the panels."""
        starts, _, owners = self
        return starts[owners, 2] + (np.arange(1, len(owners) + 1) - starts[owners, 0]) * np.diff(starts[:, 1])[owners]


@kernel
def _supernodes(parents: Ints, counts: Ints, owners: Ints) -> None:
    """Join a column to its child's run where that stores few zeros. Narrow runs may hold more, to save overhead."""
    supernode, width, filled = -1, 0, 0
    for column in range(len(parents)):
        stored = (width + 1) * counts[column] + width * (width + 1) // 2
        allowed = 0.5 if width < 4 else 0.25 if width < 16 else 0.1 if width < 48 else 0.03
        follows = column > 0 and parents[column - 1] == column
        if not (
            follows and (counts[column - 1] == counts[column] + 1 or filled + counts[column] >= (1 - allowed) * stored)
        ):
            supernode, width, filled = supernode + 1, 0, 0
        owners[column], width, filled = supernode, width + 1, filled + counts[column]


@kernel
def _list_rows(
    pointers: Ints,
    neighbours: Ints,
    order: Ints,
    ranks: Ints,
    border: int,
    above: Ints,
    owners: Ints,
    cursors: Ints,
    rows: Ints,
) -> None:
    """Append each row to the supernodes of its subtree, which leaves every list sorted."""
    for row in range(len(order)):
        rows[cursors[owners[row]]] = row
        cursors[owners[row]] += 1
        if row >= len(order) - border:
            for supernode in range(owners[row]):
                rows[cursors[supernode]] = row
                cursors[supernode] += 1
            continue
        for place in range(pointers[order[row]], pointers[order[row] + 1]):
            if ranks[neighbours[place]] < row:
                supernode = owners[ranks[neighbours[place]]]
                while rows[cursors[supernode] - 1] != row:
                    rows[cursors[supernode]] = row
                    cursors[supernode] += 1
                    supernode = above[supernode]


def analyse(graph: Graph, border: Ints) -> tuple[Ints, Layout, float]:
    """The order of elimination, which ends with the border, the factor's layout, and the flops that it takes."""
    size, inner = len(graph.pointers) - 1, np.ones(len(graph.pointers) - 1, dtype=bool)
    inner[border] = False
    found = elimination(graph, np.flatnonzero(inner))
    tail = np.arange(len(found.order) + 1, size + 1)
    order = np.concatenate([found.order, border], dtype=np.int32)
    parents = np.concatenate([np.where(found.parents < 0, len(found.order), found.parents), tail], dtype=np.int32)
    counts = np.concatenate([found.counts + len(border), size + 1 - tail], dtype=np.int32)
    owners = np.empty(size, dtype=np.int32)
    _supernodes(parents, counts, owners)

    widths = np.bincount(owners)
    last = widths.cumsum() - 1
    heights = widths - 1 + counts[last]
    starts = np.zeros((len(widths) + 1, 3), dtype=np.int64)
    starts[1:] = np.cumsum([widths, heights, widths * heights], axis=1).T
    remedy = "Use fewer or coarser latent terms, or a sparser approximation."
    limits.require_memory(40.0 * starts[-1, 2], f"The factor of {size:,} latent nodes", remedy)
    limits.require_at_most(starts[-1, 2], 2**32 - 1, "entries in its factor", remedy)
    rows, above = np.empty(starts[-1, 1], dtype=np.int32), owners.take(parents[last], mode="clip") if size else owners
    _list_rows(*graph, order, ranks_of(order, size), len(border), above, owners, starts[:-1, 1].copy(), rows)
    return order, Layout(starts, rows, owners), float(np.square(counts, dtype=float).sum())


class Branches(NamedTuple):
    """The supernodes [0, middle) and [middle, trunk), two ranges that touch only themselves and the trunk."""

    middle: int
    trunk: int
    work: float  # to factorise the smaller one
    entries: int  # in the smaller one


def branches(layout: Layout) -> Branches:
    """The split that two threads finish soonest. In a postorder, a range first touches its last one's parent."""
    starts, rows, owners = layout
    widths, heights, areas = np.diff(starts, axis=0).T
    if len(widths) < 64:
        return Branches(0, 0, 0.0, 0)
    # A flop in BLAS is far cheaper than an entry that is visited or scattered.
    below = heights - widths + 0.0
    done = np.cumsum(widths * (heights * below + widths**2 / 3) / 6 + 4 * below**2 + 30 * areas)
    parents = np.where(below > 0, owners[rows.take(starts[:-1, 1] + widths, mode="clip")], len(widths))
    saved = np.minimum(done, done[parents - 1] - done)
    middle, trunk = int(saved.argmax()) + 1, int(parents[saved.argmax()])
    return Branches(middle, trunk, float(saved.max()), int(np.diff(starts[[0, middle, trunk], 2]).min()))


@kernel
def place_in(starts: Ints, rows: Ints, supernode: int, row: int) -> int:
    """A row's place in a supernode's panel, or −1."""
    if row < starts[supernode + 1, 0]:
        return row - starts[supernode, 0]
    first, low, high = starts[supernode, 1], starts[supernode, 1], starts[supernode + 1, 1] - 1
    back = high - (rows[high] - row)  # where it is if the list ends in a consecutive run, as the border is
    if low <= back <= high and rows[back] == row:
        return back - first
    while low < high:
        middle = (low + high) >> 1
        if rows[middle] < row:
            low = middle + 1
        else:
            high = middle
    return low - first if rows[low] == row else -1


@kernel
def position(starts: Ints, rows: Ints, owners: Ints, i: int, j: int) -> int:
    """Where an entry of the pattern lies among the panels."""
    row, column = (i, j) if i > j else (j, i)
    supernode = np.int64(owners[column])
    height = starts[supernode + 1, 1] - starts[supernode, 1]
    return starts[supernode, 2] + (column - starts[supernode, 0]) * height + place_in(starts, rows, supernode, row)


@kernel
def positions(starts: Ints, rows: Ints, owners: Ints, left: Ints, right: Ints, out: Ints) -> None:
    """`position` for many entries."""
    for k in range(len(out)):
        out[k] = position(starts, rows, owners, np.int64(left[k]), np.int64(right[k]))
