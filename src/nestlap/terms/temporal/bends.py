"""An RW2 away from its knots, at unit precision and with time in steps.

Beyond the ends it goes on bending once a step. Between two knots, a row has the mean and variance that it
would have as one more knot, and rows are correlated as an integrated Wiener process tied to both knots.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from nestlap.arrays import Floats, Mask
from nestlap.terms.temporal.chains import Places
from nestlap.terms.temporal.innovations import operator, recur, runs


def between_knots(places: Places, lead: Floats, trail: Floats) -> tuple[Floats, Floats]:
    """The departure from the straight line: its mean's weights on the bends at the two knots, and its variance.

    A departure e adds e / since and e / until to those bends, and makes a new one of −e / since − e / until.
    `lead` and `trail` are the gaps before and after each knot.
    """
    since, until = places.since, places.until
    left, right = 2 / (since * (lead[places.left] + since)), 2 / (until * (trail[places.right] + until))
    variance = 1 / (left / since + right / until + 2 * (since + until) / (since * until) ** 2)
    weights = -variance[:, None] * np.column_stack([left, right])
    lone = places.left == places.right  # a ring with one knot or none
    return weights * ~lone[:, None], np.where(lone, (since * until) ** 2 / (12 * (since + until)), variance)


def integrated_innovation(
    places: Places, unsettled: Mask, between: Floats, inner_gap: Floats
) -> tuple[Floats, Callable[[], LinearOperator | sparse.csr_array]]:
    """The variance and root of the innovation at the unsettled rows.

    `between` is the variance of the rows between knots, and `inner_gap` the last gap before those beyond them.
    """
    beyond = np.isinf(places.since + places.until)
    distance = np.where(beyond, np.minimum(places.since, places.until), places.since)
    surplus = (inner_gap - 1) / 2  # the end knot's bend has variance (gap + 1) / 2, and the later ones 1
    ahead, variance = unsettled & beyond, between.copy()
    mass, arm, rest = _bends_passed(np.zeros(ahead.sum()), distance[ahead], surplus[ahead])
    variance[ahead] = mass * arm**2 + rest

    def root() -> LinearOperator | sparse.csr_array:
        rows, tied = np.flatnonzero(unsettled), ~beyond[unsettled]
        inner = rows[tied]
        since, until = places.since[inner], places.until[inner]
        width = since + until
        # Each stretch between knots also runs on to its far knot, where it is tied back to zero.
        source = np.concatenate([rows, inner])
        position = np.concatenate([distance[rows], width])
        order = runs(places.stretch[source], position)
        point_rows, end = source[order.rows], position[order.rows]
        start = np.where(order.continues, np.roll(end, 1), 0.0)
        lapse = end - start
        stepwise = _bends_passed(start, end, surplus[point_rows] * ~order.continues)
        mass, arm, rest = np.where(beyond[point_rows], stepwise, (lapse, lapse / 2, lapse**3 / 12))[:, :, None]
        own, far = order.points[: len(rows)], order.points[len(rows) :]

        # A lone knot's slopes must also meet, which quarters the tied process's variance.
        lone = (places.left == places.right)[inner]
        meeting = (lone * since * until / (2 * width))[:, None]
        rescale = np.sqrt(variance[inner] * np.where(lone, 12, 3) * width / (since * until) ** 2)[:, None]

        def draw(z: Floats) -> Floats:
            bend = np.sqrt(mass) * z[: len(end)]
            slope = recur(order.continues, bend)
            level = recur(order.continues, (slope - bend) * lapse[:, None] + arm * bend + np.sqrt(rest) * z[len(end) :])
            values = level[own]
            values[tied] = rescale * (values[tied] - (since / width)[:, None] * level[far] + meeting * slope[far])
            return values

        return operator(unsettled, 2 * len(end), draw)

    return variance, root


def _bends_passed(start: Floats, end: Floats, surplus: Floats) -> tuple[Floats, Floats, Floats]:
    """The bends at the whole steps in [start, end), the first of which has variance 1 + surplus.

    Returns their total variance, their mean distance from `end`, and their second moment about that mean.
    """
    count = np.ceil(end) - np.ceil(start)
    mass, half = count + surplus, (count - 1) / 2
    pull = surplus / np.where(mass > 0, mass, 1.0)
    return mass, end - np.ceil(start) - half * (1 - pull), count * ((count**2 - 1) / 12 + pull * half**2)
