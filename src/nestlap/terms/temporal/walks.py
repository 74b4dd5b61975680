"""What random walks share, and the walk of first order."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from nestlap.arrays import Floats, Ints
from nestlap.latent import Constraints, Precision
from nestlap.parameters import standard_deviation
from nestlap.terms.pieces import ScaledStructure, one_hot, weighted_rows
from nestlap.terms.protocol import Context, Effects, Extension, Term
from nestlap.terms.temporal.chains import Chains
from nestlap.terms.temporal.innovations import markov_extension
from nestlap.terms.temporal.scaling import first_order_variances
from nestlap.terms.temporal.timeline import Timeline


class Walk(Term):
    """A process with independent increments, scaled so that its one parameter is an sd of its values.

    A single walk is centred by constraints. In a panel each group's first knot is zero, and is no node.

    Parameters
    ----------
    knots : Chains
        The times at which the walk has values, in steps.
    increments : csr_array
        The map from those values to independent increments of unit variance, at unit precision.
    log_det : float
        The log-determinant of that precision, on the values that the walk may take.
    spread : float
        The sd² that goes with unit precision.
    """

    def __init__(
        self,
        name: str,
        timeline: Timeline,
        context: Context,
        knots: Chains,
        increments: sparse.csr_array,
        log_det: float,
        spread: float,
    ) -> None:
        self.name, self.timeline, self.subjects = name, timeline, timeline.subjects
        self.knots, self.spread = knots, spread
        aliases = {f"{name}.precision": (spread, -2.0)}
        sd = standard_deviation(f"{name}.sd", context.scale, context.typical, aliases)
        # A stiff walk takes a fast cycle for noise. To follow one, each step must move by a fair share of the spread.
        restarts = 0.2 * context.typical * np.sqrt(spread) / 10.0 ** np.arange(8)
        self.parameters = (replace(sd, restarts=tuple(restarts[restarts > 2 * context.typical])),)
        if timeline.period:
            self.notes = (f"{name}: the period is {timeline.axis.describe(timeline.period)}.",)

        free = np.ones(knots.size, dtype=bool)
        free[knots.first] = self.subjects is None
        self.size = max(int(free.sum()), 1)  # a panel of single visits keeps one node, which no row reads
        self.at_knots = weighted_rows((np.cumsum(free) - 1)[:, None], 1.0 * free[:, None], self.size)
        if self.subjects is not None:
            increments = increments @ self.at_knots
        structure = (increments.T @ increments).tocoo()
        if not structure.data.any():  # too few times to move, so any proper precision will do
            structure = sparse.eye_array(self.size, format="coo")
        lower = structure.row >= structure.col
        self.pattern = (structure.row[lower], structure.col[lower])

        rank = self.size
        if self.subjects is None:
            removed, anchors = self.centring()
            self.constraints = Constraints(sparse.csr_array(removed), anchors)
            rank -= len(anchors)
        self._structure = ScaledStructure(spread * structure.data[lower], log_det + rank * np.log(spread), rank)

    def centring(self) -> tuple[Floats, Ints]:
        """The directions in which a single walk has no precision, and an anchor for each."""
        return np.ones((1, self.size)), np.array([0])

    def precision(self, values: Floats) -> Precision:
        return self._structure.precision(values[0])

    def report(self, values: Floats) -> dict[str, Floats]:
        sd = values[..., 0]
        return {f"{self.name}.sd": sd, f"{self.name}.precision": self.spread / sd**2}


class FirstOrderWalk(Walk):
    """RW1: independent increments, with variance proportional to the gap."""

    def __init__(self, name: str, timeline: Timeline, context: Context) -> None:
        self.step = timeline.step or timeline.median_gap
        knots = timeline.chains.in_units_of(self.step)
        ends = np.column_stack([np.arange(knots.size), knots.following])
        increments = weighted_rows(ends, np.array([-1.0, 1.0]) / np.sqrt(knots.after)[:, None], knots.size)
        increments.sum_duplicates()

        # By the matrix-tree theorem, a ring adds the factor `period` and centring the factor `size`.
        log_det = len(knots.first) * np.log(knots.period or 1.0) - np.log(knots.gaps).sum()
        if timeline.subjects is None:
            log_det += np.log(knots.size)
            spread = geometric_mean(first_order_variances(knots.times, knots.period)) if knots.size > 1 else 1.0
        else:
            spread = knots.period / 4 if knots.period else float(knots.spans.max()) or 1.0
        super().__init__(name, timeline, context, knots, increments, log_det, spread)
        self.design = one_hot(timeline.nodes, self.size) if self.subjects is None else self.at_knots[timeline.nodes]

    def effects(self) -> Effects:
        return Effects(self.timeline.labels(), self.at_knots)

    def extend(self, frame: pd.DataFrame) -> Callable[[Floats], Extension]:
        groups, times = self.timeline.read(frame)
        places = self.knots.place(groups, times / self.step, origin=True)
        unit = markov_extension(places, _brownian_bridge, self.knots.size, self.spread**-0.5)
        return scaled_by_sd(unit._replace(design=unit.design @ self.at_knots))


def geometric_mean(variances: Floats) -> float:
    """The geometric mean."""
    return float(np.exp(np.log(variances).mean()))


def scaled_by_sd(unit: Extension) -> Callable[[Floats], Extension]:
    """The extension of a walk at any sd, from that at an sd of 1."""
    return lambda values: Extension(unit.design, values[0] ** 2 * unit.variance, lambda: unit.root() * values[0])


def _brownian_bridge(since: Floats, until: Floats) -> tuple[Floats, Floats, Floats]:
    near, far = np.minimum(since, until), np.maximum(since, until)
    weight = 1 / (1 + near / far)
    left = np.where(since <= until, weight, 1 - weight)
    return left, 1 - left, near * weight
