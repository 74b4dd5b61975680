"""The graph of a symmetric matrix, and an order of elimination that keeps its factor sparse."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from nestlap.arrays import Ints, Mask
from nestlap.compiled import kernel

_FLOPS_PER_EDGE = 2500  # a factor that costs less than this is not worth nested dissection


class Graph(NamedTuple):
    """Each node's neighbours."""

    pointers: Ints
    neighbours: Ints

    def matrix(self) -> sparse.csr_array:
        """The adjacency matrix."""
        size, links = len(self.pointers) - 1, np.ones(len(self.neighbours), dtype=bool)
        return sparse.csr_array((links, self.neighbours, self.pointers), shape=(size, size))


class Elimination(NamedTuple):
    """An order, with each column's parent in the elimination tree and its count of entries, by place in the order."""

    order: Ints
    parents: Ints
    counts: Ints

    @property
    def flops(self) -> float:
        return float(np.square(self.counts, dtype=float).sum())


def graph(size: int, rows: Ints, columns: Ints, design: sparse.csr_array) -> Graph:
    """Join the listed pairs, and any two nodes that share a row of the design."""
    ends = np.empty((len(rows), 2), dtype=np.int32)
    ends[:, 0], ends[:, 1] = rows, columns
    starts, members = np.zeros(len(design.indptr), dtype=np.int64), np.empty(design.nnz, dtype=np.int32)
    indices = design.indptr.astype(np.int64), design.indices.astype(np.int32, copy=False)
    starts = starts[: _drop_repeats(*indices, np.full(size, -1), starts, members) + 1]
    members = np.concatenate([members[: starts[-1]], ends.ravel()])
    starts = np.concatenate([starts, starts[-1] + 2 * np.arange(1, len(rows) + 1)])
    cursors = np.concatenate([[0], np.bincount(members, minlength=size).cumsum()], dtype=np.int64)
    sets, pointers = np.empty(len(members), dtype=np.int32), np.zeros(size + 1, dtype=np.int64)
    _invert(starts, members, cursors.copy(), sets)
    _neighbours(starts, members, cursors, sets, np.full(size, -1, dtype=np.int32), pointers, members[:0])
    neighbours = np.empty(pointers[-1], dtype=np.int32)
    _neighbours(starts, members, cursors, sets, np.full(size, -1, dtype=np.int32), pointers, neighbours)
    return Graph(pointers, neighbours)


@kernel
def _drop_repeats(pointers: Ints, nodes: Ints, latest: Ints, starts: Ints, members: Ints) -> int:
    """List the rows that join nodes, less those that repeat the latest with the same first node, and count them."""
    count = 0
    for row in range(len(pointers) - 1):
        first, length = pointers[row], pointers[row + 1] - pointers[row]
        if length < 2:
            continue
        other = latest[nodes[first]]
        same = other >= 0 and starts[other + 1] - starts[other] == length
        for k in range(length):
            members[starts[count] + k] = nodes[first + k]
            same = same and members[starts[other] + k] == nodes[first + k]
        if not same:
            latest[nodes[first]], starts[count + 1] = count, starts[count] + length
            count += 1
    return count


@kernel
def _invert(starts: Ints, members: Ints, cursors: Ints, sets: Ints) -> None:
    for each in range(len(starts) - 1):
        for place in range(starts[each], starts[each + 1]):
            sets[cursors[members[place]]] = each
            cursors[members[place]] += 1


@kernel
def _neighbours(starts: Ints, members: Ints, cursors: Ints, sets: Ints, seen: Ints, pointers: Ints, out: Ints) -> None:
    """Count each node's neighbours, and list them if `out` has room."""
    found = 0
    for node in range(len(seen)):
        seen[node] = node
        for own in range(cursors[node], cursors[node + 1]):
            for place in range(starts[sets[own]], starts[sets[own] + 1]):
                if seen[members[place]] != node:
                    seen[members[place]] = node
                    if found < len(out):
                        out[found] = members[place]
                    found += 1
        pointers[node + 1] = found


@kernel
def _tree(
    pointers: Ints, neighbours: Ints, order: Ints, ranks: Ints, budget: float, parents: Ints, counts: Ints, seen: Ints
) -> bool:
    """Walk each row's subtree, which finds the tree and the counts together. Gives up past `budget` flops."""
    for row in range(len(order)):
        seen[row] = row
        for place in range(pointers[order[row]], pointers[order[row] + 1]):
            column = ranks[neighbours[place]]
            while column < row and seen[column] != row:
                seen[column] = row
                counts[column] += 1
                budget -= 2 * counts[column]
                if parents[column] < 0:
                    parents[column] = row
                column = parents[column]
        if budget < 0:
            return False
    return True


@kernel
def _postorder(parents: Ints, sizes: Ints, places: Ints) -> None:
    """Number each subtree consecutively, its root last. Parents follow their children, so two sweeps do."""
    for node in range(len(parents)):
        if parents[node] >= 0:
            sizes[parents[node]] += sizes[node]
    end = len(parents)
    for node in range(len(parents) - 1, -1, -1):
        size = sizes[node]
        if parents[node] < 0:
            places[node] = end - 1
            end -= size
        else:
            places[node] = sizes[parents[node]] - 1
            sizes[parents[node]] -= size
        sizes[node] = places[node]  # from here on, the end of the room that is left for its children


def ranks_of(order: Ints, size: int) -> Ints:
    """Each node's place in an order. Nodes that it leaves out come after all of them."""
    ranks = np.full(size, len(order), dtype=np.int32)
    ranks[order] = np.arange(len(order), dtype=np.int32)
    return ranks


def _eliminate(graph: Graph, order: Ints, budget: float) -> Elimination | None:
    order, size = order.astype(np.int32), len(order)
    parents, counts, places = (
        np.full(size, -1, dtype=np.int32),
        np.ones(size, dtype=np.int32),
        np.empty(size, dtype=np.int32),
    )
    if not _tree(*graph, order, ranks_of(order, len(graph.pointers) - 1), budget, parents, counts, places):
        return None
    _postorder(parents, np.ones(size, dtype=np.int32), places)
    was = ranks_of(places, size)
    return Elimination(order[was], np.where(parents < 0, parents, places[parents])[was], counts[was])


def _dissection(graph: Graph, nodes: Ints, busy: Mask) -> Ints:
    """METIS's order, with the busy nodes set aside to go last."""
    import pymetis

    rest = np.sort(nodes[~busy])
    matrix = graph.matrix()[rest][:, rest].sorted_indices()
    options = pymetis.Options(niter=1)  # more rounds of refinement leave as much fill
    order, _ = pymetis.nested_dissection(pymetis.CSRAdjacency(matrix.indptr, matrix.indices), options=options)
    return np.concatenate([rest[np.asarray(order)], nodes[busy]])


def elimination(graph: Graph, nodes: Ints) -> Elimination:
    """An order for some of the nodes.

    Sorting by degree leaves no fill in chains, panels and nested groups, and takes the largest factor
    of a crossed design first. Nested dissection is tried only where that leaves much.
    """
    # From both ends towards the middle, a chain has two branches for two threads.
    nodes = np.concatenate([nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :][::-1]])
    degrees = np.diff(graph.pointers)[nodes]
    ranking = np.argsort(degrees, kind="stable")
    by_degree, usual = nodes[ranking], degrees[ranking[len(nodes) // 2 :][:1]].sum()
    busy = degrees > max(10 * np.sqrt(len(nodes)), 2 * usual)  # they touch a large part of the graph
    least, edges = np.square(degrees[~busy] / 2).sum() + busy.sum() ** 3, degrees.sum() / 2 - degrees[busy].sum()
    plain = _eliminate(graph, by_degree, 1e6 + 5 * least + _FLOPS_PER_EDGE * np.clip(edges, 0, 25.0 * len(nodes)))
    if plain is not None:
        return plain
    dissected = _eliminate(graph, _dissection(graph, nodes, busy), np.inf)
    assert dissected is not None
    return _eliminate(graph, by_degree, 1.2 * dissected.flops) or dissected
