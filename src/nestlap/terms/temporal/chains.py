"""Nodes in time order, one chain or ring for each group, and the place of any other time among them."""

from typing import NamedTuple

import numpy as np

from nestlap.arrays import Floats, Ints, Mask


class Places(NamedTuple):
    """Where some times lie among the nodes.

    Attributes
    ----------
    left, right : ndarray of int
        The group's nodes at or before each time, and after it; -1 where there is none.
    since, until : ndarray
        The time since `left` and until `right`; infinite where there is none.
    stretch : ndarray of int
        A code shared by the times that no node separates.
    position : ndarray
        Time from any origin within the stretch.
    """

    left: Ints
    right: Ints
    since: Floats
    until: Floats
    stretch: Ints
    position: Floats

    def take(self, rows: Ints | Mask) -> "Places":
        """The places of some of the times."""
        return Places._make(field[rows] for field in self)


class Chains:
    """Nodes sorted by group and then by time. With a period, each group's last node leads back to its first.

    Attributes
    ----------
    groups, times : ndarray of shape (size,)
    first, last : ndarray of int
        Each group's end nodes.
    after : ndarray of shape (size,)
        The gap to the following node; infinite at the end of a chain.
    """

    def __init__(self, groups: Ints, times: Floats, period: float | None = None) -> None:
        self.groups, self.times, self.period, self.size = groups, times, period, len(times)
        self.first = np.flatnonzero(np.diff(groups, prepend=-1))
        self.last = np.append(self.first[1:], self.size) - 1
        self.after = np.diff(times, append=0.0)
        self.after[self.last] = np.inf if period is None else period - self.spans

    @property
    def spans(self) -> Floats:
        """The time from each group's first node to its last."""
        return self.times[self.last] - self.times[self.first]

    @property
    def gaps(self) -> Floats:
        """The gaps between neighbours."""
        return self.after[np.isfinite(self.after)]

    @property
    def following(self) -> Ints:
        """Each node's successor, as if every chain were a ring."""
        nodes = np.arange(1, self.size + 1)
        nodes[self.last] = self.first
        return nodes

    @property
    def preceding(self) -> Ints:
        """Each node's predecessor, as if every chain were a ring."""
        nodes = np.arange(-1, self.size - 1)
        nodes[self.first] = self.last
        return nodes

    @property
    def before(self) -> Floats:
        """The gap to the preceding node; infinite at the start of a chain."""
        return self.after[self.preceding]

    def take(self, kept: Mask) -> "Chains":
        """Some of the nodes, with at least one of every group."""
        return Chains(self.groups[kept], self.times[kept], self.period)

    def in_units_of(self, unit: float) -> "Chains":
        """The same nodes with time in another unit."""
        return Chains(self.groups, self.times / unit, self.period and self.period / unit)

    def place(self, groups: Ints, times: Floats, origin: bool = False) -> Places:
        """Place times among their groups' nodes.

        With `origin`, distances in a group that has no nodes are measured from time zero.
        """
        known = groups < len(self.first)
        first, last = self.first[groups * known], self.last[groups * known]
        # Complex numbers sort by their real part and then by their imaginary part.
        right = np.searchsorted(self.groups + 1j * self.times, groups + 1j * times, side="right")
        early, late = known & (right == first), known & (right > last)
        left = np.where(early, last, right - 1)
        right = np.where(late | ~known, first, right)
        turn = self.period or np.inf
        since = np.where(known, times - self.times[left] + np.where(early, turn, 0), np.inf)
        until = np.where(known, self.times[right] - times + np.where(late, turn, 0), np.inf)
        if origin:
            since = np.where(~known & (times >= 0), times, since)
            until = np.where(known, until, np.where(times < 0, -times, turn - times))
        has_left, has_right = np.isfinite(since), np.isfinite(until)
        stretch = 2 * np.where(known, np.where(has_left, left, right), self.size + groups) + has_left
        position = np.where(has_left, since, times)
        left, right = np.where(known & has_left, left, -1), np.where(known & has_right, right, -1)
        return Places(left, right, since, until, stretch, position)
