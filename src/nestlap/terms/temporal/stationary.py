"""AR1 and OU: stationary processes whose correlation falls geometrically with elapsed time."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from nestlap.arrays import Floats
from nestlap.errors import ModelError, show
from nestlap.latent import Precision
from nestlap.parameters import Parameter, bounded, length, standard_deviation
from nestlap.terms.pieces import one_hot
from nestlap.terms.protocol import Context, Effects, Extension, Term
from nestlap.terms.temporal.chains import Places
from nestlap.terms.temporal.innovations import markov_extension, runs
from nestlap.terms.temporal.timeline import STEP_TOLERANCE, Timeline


class Stationary(Term):
    """A chain with marginal variance sd², in which neighbours have a correlation φ that depends on their gap.

    Its parameters are the sd and `memory`, which sets φ.
    """

    def __init__(self, name: str, timeline: Timeline, context: Context, lags: Floats, memory: Parameter) -> None:
        self.name, self.timeline, self.subjects = name, timeline, timeline.subjects
        self.size = timeline.chains.size
        self.design = one_hot(timeline.nodes, self.size)
        self.parameters = (standard_deviation(f"{name}.sd", context.scale, context.typical), memory)

        nodes, linked = np.arange(self.size), np.flatnonzero(np.isfinite(timeline.chains.after))
        self.pattern = (np.concatenate([nodes, linked + 1]), np.concatenate([nodes, linked]))
        self._lags, self._link_lag, self._counts = np.unique(lags, return_inverse=True, return_counts=True)
        # The lag before each node and after the last, with one more code for the end of a chain.
        self._node_lag = np.full(self.size + 1, len(self._lags))
        self._node_lag[linked + 1] = self._link_lag

    @abstractmethod
    def correlation(self, lags: Floats, memory: float) -> tuple[Floats, Floats]:
        """φ and 1 − φ² at lags that may be infinite."""

    @abstractmethod
    def d_correlation(self, lags: Floats, memory: float) -> Floats:
        """The derivative of φ by `memory`."""

    @abstractmethod
    def place(self, frame: pd.DataFrame) -> Places:
        """The places of rows, in the unit of the lags."""

    def precision(self, values: Floats) -> Precision:
        sd, memory = values
        phi, fresh = self.correlation(self._lags, memory)
        d_phi = self.d_correlation(self._lags, memory) / fresh
        entries, d_entries = np.empty(len(self.pattern[0])), np.empty((2, len(self.pattern[0])))
        self._fill(entries, phi**2 / fresh / sd**2, -phi / fresh / sd**2)
        entries[: self.size] += 1 / sd**2
        np.multiply(entries, -2 / sd, out=d_entries[0])
        self._fill(d_entries[1], 2 * phi * d_phi / fresh / sd**2, -(1 + phi**2) * d_phi / fresh / sd**2)
        log_det = -2 * self.size * np.log(sd) - self._counts @ np.log(fresh)
        return Precision(entries, log_det, d_entries, np.array([-2 * self.size / sd, 2 * self._counts @ (phi * d_phi)]))

    def _fill(self, entries: Floats, at_ends: Floats, between: Floats) -> None:
        """Write what each distinct lag adds to the diagonal at both its ends, and between them."""
        added = np.append(at_ends, 0.0)[self._node_lag]
        np.add(added[:-1], added[1:], out=entries[: self.size])
        entries[self.size :] = between[self._link_lag]

    def effects(self) -> Effects:
        return Effects(self.timeline.labels(), one_hot(np.arange(self.size), self.size))

    def extend(self, frame: pd.DataFrame) -> Callable[[Floats], Extension]:
        places = self.place(frame)

        def extension(values: Floats) -> Extension:
            def bridge(since: Floats, until: Floats) -> tuple[Floats, Floats, Floats]:
                left, left_fresh = self.correlation(since, values[1])
                right, right_fresh = self.correlation(until, values[1])
                across = left_fresh + left**2 * right_fresh
                return left * right_fresh / across, right * left_fresh / across, left_fresh * right_fresh / across

            return markov_extension(places, bridge, self.size, values[0])

        return extension


class OrnsteinUhlenbeck(Stationary):
    """φ = exp(−decay · gap)."""

    def __init__(self, name: str, timeline: Timeline, context: Context) -> None:
        chains = timeline.chains
        nearest = np.minimum(chains.before, chains.after)
        nearest = nearest[np.isfinite(nearest)]
        spacing, extent = (float(np.median(nearest)), float(chains.spans.max())) if len(nearest) else (1.0, 1.0)
        decay = length(f"{name}.decay", spacing, extent, inverse=True)
        super().__init__(name, timeline, context, chains.gaps, replace(decay, start=0.5 / timeline.median_gap))
        if timeline.axis.unit:
            self.notes = (f"{name}: decay is per day.",)

    def correlation(self, lags: Floats, memory: float) -> tuple[Floats, Floats]:
        return np.exp(-memory * lags), -np.expm1(-2 * memory * lags)

    def d_correlation(self, lags: Floats, memory: float) -> Floats:
        return -lags * np.exp(-memory * lags)

    def place(self, frame: pd.DataFrame) -> Places:
        return self.timeline.chains.place(*self.timeline.read(frame))


class Autoregression(Stationary):
    """φ = rho ^ steps. Only whole steps allow a negative rho."""

    def __init__(self, name: str, timeline: Timeline, context: Context, step: float | None) -> None:
        self.step = step or _own_step(name, timeline)
        lags = timeline.chains.gaps / self.step
        self.whole = bool((_is_whole(lags) & (lags > 0.5)).all())
        start = 0.5 ** min(1.0, self.step / timeline.median_gap)
        rho = bounded(f"{name}.rho", -1.0 if self.whole else 0.0, 1.0, start)
        super().__init__(name, timeline, context, np.round(lags) if self.whole else lags, rho)
        note = f"{name}: rho is the correlation over a step of {timeline.axis.describe(self.step)}"
        self.notes = (note + ("." if self.whole else ", and is positive because some gaps are not whole steps."),)

    def correlation(self, lags: Floats, memory: float) -> tuple[Floats, Floats]:
        return memory**lags, -np.expm1(2 * lags * np.log(max(abs(memory), 1e-300)))

    def d_correlation(self, lags: Floats, memory: float) -> Floats:
        return lags * memory ** (lags - 1)

    def place(self, frame: pd.DataFrame) -> Places:
        groups, times = self.timeline.read(frame)
        places = self.timeline.chains.place(groups, times)
        since, until, position = places.since / self.step, places.until / self.step, places.position / self.step
        if not self.whole:
            return places._replace(since=since, until=until, position=position)

        # Steps count from the nearest node, and in a new group from its earliest row.
        order = runs(places.stretch, position)
        earliest = order.rows[~order.continues][np.cumsum(~order.continues) - 1][order.points]
        position, nearest = position - position[earliest], np.minimum(since, until)
        off = ~_is_whole(np.where(np.isfinite(nearest), nearest, position))
        if off.any():
            axis = self.timeline.axis
            raise ModelError(
                f"{self.name} moves in steps of {axis.describe(self.step)}, and the times "
                f"{show(frame[axis.name][off].unique())} fall between them. To predict at any time, use temporal_ou."
            )
        return places._replace(since=np.round(since), until=np.round(until), position=np.round(position))


def _is_whole(steps: Floats) -> np.ndarray:
    return np.abs(steps - np.round(steps)) <= STEP_TOLERANCE * (1 + 0.1 * np.minimum(np.abs(steps), 100))


def _own_step(name: str, timeline: Timeline) -> float:
    step, axis = timeline.step, timeline.axis
    if step is not None and timeline.regular:
        return step
    cause = (
        f"have no common step (gaps of {show(float(f'{gap:g}') for gap in np.unique(timeline.chains.gaps)[:6])})"
        if step is None
        else f"are typically {axis.describe(timeline.median_gap)} apart, on a common step of only {axis.describe(step)}"
    )
    raise ModelError(
        f"{name} needs regular times, but those in {axis.name!r} {cause}. "
        "Use temporal_ou, or ou() in a formula, which takes any spacing; or state the step with step=."
    )
