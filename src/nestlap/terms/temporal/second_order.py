"""RW2: a broken line whose slope changes independently at each knot (Lindgren and Rue 2008)."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import sparse

from nestlap.arrays import Floats, Ints, Mask
from nestlap.errors import warn
from nestlap.latent import TETHER, Constraints, Precision
from nestlap.parameters import COEFFICIENT_SD
from nestlap.terms.pieces import weighted_rows
from nestlap.terms.protocol import Context, Effects, Extension
from nestlap.terms.temporal.bends import between_knots, integrated_innovation
from nestlap.terms.temporal.chains import Chains, Places
from nestlap.terms.temporal.scaling import second_order_variances
from nestlap.terms.temporal.timeline import Timeline
from nestlap.terms.temporal.walks import Walk, geometric_mean, scaled_by_sd

_RESOLUTION = 1e-4  # the least gap between the knots of irregular times, as a share of the span
_MOST_KNOTS = 6000  # of one walk on regular times: the condition number of Q grows as their fourth power


class SecondOrderWalk(Walk):
    """RW2. The change of slope at a knot has half the gaps on its two sides as its variance.

    With `linear`, a single open walk gets back the line that its constraints remove, as a last node.
    """

    _thinned = False

    def __init__(self, name: str, timeline: Timeline, context: Context, linear: bool) -> None:
        knots, self.step = self.choose_knots(timeline)
        knots, panel = knots.in_units_of(self.step), timeline.subjects is not None
        # A panel's slope is zero until its first knot, so it bends there too. A single walk's ends do not.
        before, after = knots.before, knots.after
        self.lead = np.where(np.isinf(before), 0.0, before) if panel else before
        masses = (self.lead + after) / 2
        bending = np.isfinite(masses)
        around = np.column_stack([knots.preceding, np.arange(knots.size), knots.following])
        weights = np.column_stack([1 / before, -1 / before - 1 / after, 1 / after]) * bending[:, None]
        self.bends = weighted_rows(around, weights, knots.size)
        self.bends.sum_duplicates()

        log_det = 3 * len(knots.first) * np.log(knots.period or 1.0)
        log_det -= 2 * np.log(knots.gaps).sum() + np.log(masses[bending]).sum()
        increments = sparse.diags_array(masses**-0.5) @ self.bends
        masses = np.where(bending, masses, 0.0)
        if panel:
            spread = _drift(knots, masses)
        elif knots.size > (1 if knots.period else 2):
            log_det += np.log(knots.size if knots.period else knots.size**2 * knots.times.var())
            spread = geometric_mean(second_order_variances(knots.times, masses, knots.period))
        else:
            log_det, spread = 0.0, 1.0
        super().__init__(name, timeline, context, knots, increments, log_det, spread)
        if self._thinned:
            self.notes = (*self.notes, f"{name}: the times are interpolated between {knots.size:,} knots.")

        self._slope_precision: float | None = None
        if linear and not panel and not knots.period and knots.size > 1:
            self._add_line(context)
        chains = timeline.chains
        self.at_times = self._broken_line(knots.place(chains.groups, chains.times / self.step)) @ self.at_knots
        self.design = self.at_times[timeline.nodes]

    def choose_knots(self, timeline: Timeline) -> tuple[Chains, float]:
        """The knots and the step. Where the times are too many or too close for an accurate Q, some are no knot."""
        knots = _thin(timeline.chains) if timeline.regular else _space_out(timeline.chains)
        self._thinned = timeline.regular and knots.size < timeline.chains.size
        return knots, timeline.step or float(np.median(knots.gaps))

    def refined(self, values: Floats, information: Floats) -> None:
        """No finer walk would be accurate, so warn if the fit smooths over less than the gap between thinned knots."""
        if not self._thinned:
            return
        gap = float(np.median(self.knots.gaps))
        # An RW2 smooths over (its precision / the data's information per step)^¼ steps.
        if gap**3 * information.sum() / self.knots.size > self.spread / values[0] ** 2:
            warn(
                f"{self.name} changes faster than its knots can follow, which on so long a series are "
                f"{self.timeline.axis.describe(gap * self.step)} apart. Add ar1() or a cycle for the fast changes."
            )

    def settled(self, groups: Ints, times: Floats) -> Mask:
        """Which rows lie on the broken line itself."""
        return self.timeline.chains.place(groups, times).since == 0

    def centring(self) -> tuple[Floats, Ints]:
        if self.knots.period or self.size == 1:
            return super().centring()
        return np.array([np.ones(self.size), _standardised(self.knots.times)]), np.array([0, self.size - 1])

    def _add_line(self, context: Context) -> None:
        times, rows = self.knots.times, self.timeline.chains.times[self.timeline.nodes] / self.step
        if self.constraints is None or context.spans((rows - times.mean()) / times.std()):
            return
        node, self.size = self.size, self.size + 1
        nodes = np.column_stack([np.arange(node), np.full(node, node)])
        self.at_knots = weighted_rows(nodes, np.column_stack([np.ones(node), _standardised(times)]), self.size)
        matrix, anchors = self.constraints
        widened = sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), shape=(len(anchors), self.size))
        self.constraints = Constraints(widened, anchors)
        self.pattern = (np.append(self.pattern[0], node), np.append(self.pattern[1], node))
        self._slope_precision = (TETHER if context.maximum_likelihood else COEFFICIENT_SD**-2) / context.scale**2
        if context.maximum_likelihood:
            self.maximised = np.array([node])

    def precision(self, values: Floats) -> Precision:
        walk, slope = super().precision(values), self._slope_precision
        if slope is None:
            return walk
        d_entries = np.append(walk.d_entries, 0.0)[None]
        log_det = walk.log_det + (0.0 if self.maximised.size else np.log(slope))
        return Precision(np.append(walk.entries, slope), log_det, d_entries, walk.d_log_det)

    def effects(self) -> Effects:
        return Effects(self.timeline.labels(), self.at_times)

    def extend(self, frame: pd.DataFrame) -> Callable[[Floats], Extension]:
        groups, times = self.timeline.read(frame)
        knots = self.knots
        places = knots.place(groups, times / self.step, origin=True)
        unsettled = ~self.settled(groups, times) & (places.since > 0)
        inside = unsettled & np.isfinite(places.since + places.until)

        weights = np.zeros((len(times), 2))
        variance: Floats = np.zeros(len(times))
        weights[inside], variance[inside] = between_knots(places.take(inside), self.lead, knots.after)
        curve = weighted_rows(np.column_stack([places.left, places.right]), weights, knots.size) @ self.bends
        design = (self._broken_line(places) + curve) @ self.at_knots

        _, _, inner_gap = self._end_slopes(places)
        variance, root = integrated_innovation(places, unsettled, variance, inner_gap)
        return scaled_by_sd(Extension(design, variance / self.spread, lambda: root() * self.spread**-0.5))

    def _end_slopes(self, places: Places) -> tuple[Ints, Ints, Floats]:
        """For rows beyond the knots: the end knot, its neighbour, and their gap, which is zero for a level end."""
        late = np.isinf(places.until)
        end = np.where(late, places.left, places.right)
        gap = np.where(late, self.knots.before[end], self.knots.after[end])
        level = (end < 0) | np.isinf(gap) | (~late & (self.subjects is not None))
        return end, np.where(late, end - 1, end + 1), np.where(level, 0.0, gap)

    def _broken_line(self, places: Places) -> sparse.csr_array:
        """The map from the knots to the line through them, which runs straight on beyond the ends."""
        beyond = np.isinf(places.since + places.until)
        end, neighbour, gap = self._end_slopes(places)
        nodes = np.column_stack([np.where(beyond, end, places.left), np.where(beyond, neighbour, places.right)])
        distance = np.where(beyond, -np.minimum(places.since, places.until), places.since)
        share = distance / np.where(beyond, np.where(gap > 0, gap, np.inf), places.since + places.until)
        return weighted_rows(nodes, np.column_stack([1 - share, share]) * (nodes[:, :1] >= 0), self.knots.size)


class Spline(SecondOrderWalk):
    """An RW2 on evenly spaced knots, shared by all groups, and straight between them."""

    def __init__(self, name: str, timeline: Timeline, context: Context, linear: bool, most_knots: int) -> None:
        distinct = np.unique(timeline.chains.times)
        self.grid = np.linspace(0.0, distinct[-1], min(most_knots, len(distinct)))
        super().__init__(name, timeline, context, linear)

    def choose_knots(self, timeline: Timeline) -> tuple[Chains, float]:
        groups = np.arange(len(timeline.chains.first))
        knots = Chains(np.repeat(groups, len(self.grid)), np.tile(self.grid, len(groups)))
        return knots, float(self.grid[1]) if len(self.grid) > 1 else 1.0

    def settled(self, groups: Ints, times: Floats) -> Mask:
        return (groups < len(self.knots.first)) & (times >= 0) & (times <= self.grid[-1])

    def effects(self) -> Effects:
        axis = self.timeline.axis
        if axis.kind != "numbers":  # knots that fall between dates or categories have no label
            return super().effects()
        values = pd.Index(np.tile(self.timeline.origin + self.grid, len(self.knots.first)), name=axis.name)
        return Effects(self.timeline.with_groups(self.knots.groups, values), self.at_knots)


def _thin(chains: Chains) -> Chains:
    """At most `_MOST_KNOTS` of each group's times, at even ranks from its first to its last."""
    first, last = chains.first[chains.groups], chains.last[chains.groups]
    slots = (np.arange(chains.size) - first) * (_MOST_KNOTS - 1) // np.maximum(last - first, 1)
    keep = np.diff(slots, prepend=-1) != 0
    keep[chains.first] = True
    return chains.take(keep)


def _space_out(chains: Chains) -> Chains:
    """The times without those that crowd another, since Q grows as 1 / gap²."""
    least_gap = _RESOLUTION * (chains.period or chains.spans.max())
    if chains.gaps.min() >= least_gap:
        return chains
    # Of the first times in successive cells, no three lie within one cell's width.
    keep = np.diff(chains.times // (2 * least_gap), prepend=0.0) != 0
    keep[chains.first] = True
    spaced = chains.take(keep)
    keep = spaced.before >= least_gap
    keep[spaced.last] &= spaced.after[spaced.last] >= least_gap
    keep[spaced.first] = True
    return spaced.take(keep)


def _standardised(times: Floats) -> Floats:
    return (times - times.mean()) / times.std()


def _drift(knots: Chains, masses: Floats) -> float:
    """A panel's variance at the end of its longest groups, or halfway round its ring."""
    if knots.period:
        return knots.period**3 / 192
    remaining = knots.times[knots.last][knots.groups] - knots.times
    variances = np.add.reduceat(masses * remaining**2, knots.first)
    return float(variances[knots.spans >= knots.spans.max() * (1 - 1e-9)].mean()) or 1.0
