"""An order of sites from coarse to fine, and their neighbours within their own groups."""

from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from nestlap.arrays import Floats, Ints
from nestlap.terms.gp.layout import Places

# Searches run on whole numbers, so that ties on a regular grid break alike in any units.
_STEPS = np.pi * 2**24  # across the extent
_GROUP_GAP = 1e14
_CHUNK = 50_000
_THINNINGS = (3, 9, 27, 81, 243)
_LOPSIDED = 0.4  # the offset of the neighbours' centre from the target, over their root mean square distance


class Neighbourhoods:
    """Searches among distinct places. Results index them, and are padded at the end with −1."""

    def __init__(self, places: Places, extent: float) -> None:
        self.places, self._extent = places, extent
        self._keys = self._snap(places)

    @cached_property
    def order(self) -> Ints:
        """An approximate max-min order: each site is far from those before it.

        Each pass halves the cells of a grid, and takes the most central site of every cell that has none yet.
        """
        keys = self._keys
        waiting, cells = np.arange(len(keys)), self.places.groups.astype(np.int64)
        within = keys[:, 1:] - keys[:, 1:].min(axis=0)
        width = within.max() + 1
        taken = np.zeros(len(keys), dtype=bool)
        order = np.zeros(0, dtype=np.intp)
        while width >= 1 and len(order) < len(keys):
            free = np.flatnonzero(np.bincount(cells, taken)[cells] == 0)
            free = free[np.lexsort([((within[free] - width / 2) ** 2).sum(axis=1), cells[free]])]
            chosen = free[np.diff(cells[free], prepend=-1) > 0]
            gaps = _tree(keys[order]).query(keys[waiting[chosen]], distance_upper_bound=2 * width)[0]
            chosen = chosen[np.argsort(-gaps, kind="stable")[: np.count_nonzero(gaps >= 0.4 * width)]]
            taken[chosen] = True
            order = np.concatenate([order, waiting[chosen]])

            open_ = np.bincount(cells, ~taken)[cells] > 0
            waiting, cells, within, taken = waiting[open_], cells[open_], within[open_], taken[open_]
            width /= 2
            upper = within >= width
            within -= width * upper
            cells = np.unique(8 * cells + upper @ 2 ** np.arange(upper.shape[1]), return_inverse=True)[1]
        return np.concatenate([order, waiting[~taken]])

    def earlier(self, count: int) -> Ints:
        """For each place, the nearest `count` of those before it in `order`."""
        keys = self._keys[self.order]
        found = np.full((len(keys), count), -1, dtype=np.int32)
        start = 0
        while start < len(keys):
            stop = min(len(keys), start + min(max(start // 4, 4 * count), _CHUNK))
            tree, rows, reach = _tree(keys[:stop]), np.arange(start, stop), count + count // 2 + 2
            while len(rows):
                nearest = _query(tree, keys[rows], reach)
                before = (nearest >= 0) & (nearest < rows[:, None])
                slot = np.cumsum(before, axis=1) - 1
                row, column = np.nonzero(before & (slot < count))
                found[self.order[rows[row]], slot[row, column]] = self.order[nearest[row, column]]
                rows, reach = rows[(slot[:, -1] < count - 1) & (nearest[:, -1] >= 0)], 2 * reach
            start = stop
        return found

    def around(self, targets: Places, count: int, extra: int) -> Ints:
        """The places from which to krige each target: the nearest `count`, and more where those do not surround it.

        In a gap or beyond the edge the nearest all lie on one side, so `extra` from each thinning join them.
        """
        keys = self._snap(targets)
        near = _query(self._whole, keys, count)
        centre, spread = np.zeros(keys.shape), np.zeros(len(keys))
        for column in near.T:
            offset = (self._keys[column] - keys) * (column >= 0)[:, None]
            centre += offset
            spread += np.einsum("ij,ij->i", offset, offset)
        exposed = np.flatnonzero(np.einsum("ij,ij->i", centre, centre) > _LOPSIDED**2 * count * spread)
        if not len(exposed):
            return near
        distant = [_query(tree, keys[exposed], extra) for tree in self._thinned]
        merged = np.sort(np.hstack([near[exposed], *(np.where(each >= 0, self.order[each], -1) for each in distant)]))
        merged[:, 1:][merged[:, 1:] == merged[:, :-1]] = -1
        width = max(count, np.count_nonzero(merged >= 0, axis=1).max())
        found = np.pad(near, [(0, 0), (0, width - count)], constant_values=-1)
        found[exposed] = np.sort(merged)[:, ::-1][:, :width]
        return found

    def match(self, targets: Places, tolerance: float) -> Ints:
        """The place within `tolerance` times the extent of each target, or −1."""
        return _query(self._whole, self._snap(targets), 1, tolerance * _STEPS)[:, 0]

    @cached_property
    def _whole(self) -> KDTree:
        return _tree(self._keys)

    @cached_property
    def _thinned(self) -> list[KDTree]:
        counts = [len(self._keys) // thinning for thinning in _THINNINGS]
        return [_tree(self._keys[self.order[:count]]) for count in counts if count]

    def _snap(self, places: Places) -> Floats:
        steps = np.rint(places.points * (_STEPS / self._extent)).clip(-_GROUP_GAP / 10, _GROUP_GAP / 10)
        return np.column_stack([_GROUP_GAP * places.groups, steps])


def _tree(keys: Floats) -> KDTree:
    return KDTree(keys, balanced_tree=False)


def _query(tree: KDTree, keys: Floats, count: int, within: float = _GROUP_GAP / 2) -> Ints:
    found = np.empty((len(keys), count), dtype=np.int32)
    for start in range(0, len(keys), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        found[chunk] = tree.query(keys[chunk], k=count, distance_upper_bound=within)[1].reshape(-1, count)
    found[found == tree.n] = -1
    return found
