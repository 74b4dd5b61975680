"""Curves with bands: trends, smooths, the copies of a panel term, and subjects' trajectories."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from nestlap.arrays import Floats, Ints
from nestlap.data.times import TimeAxis
from nestlap.errors import ModelError, unknown
from nestlap.model import Model
from nestlap.results.family_error import FamilyError
from nestlap.results.latent_solution import LatentSolution
from nestlap.results.plots.canvas import MAIN, MOST_PANELS, NEUTRAL, Drawing, evenly, label, plain
from nestlap.results.plots.values import Effect, band, facets, marginals_of
from nestlap.results.response import link_of_mean
from nestlap.results.tables import tails

_MOST_POINTS = 2400  # over all the panels


class Panels(NamedTuple):
    """The rows to draw, panel after panel and in order of time, with each panel's title and length."""

    titles: list[str]
    rows: Ints
    lengths: list[int]


def _panels(keys: pd.DataFrame, times: pd.Series, groups: Any, most: int) -> Panels:
    titles, parts = zip(*facets(keys, groups, most, "groups"), strict=True)
    clock = np.zeros(len(times))
    clock[np.concatenate(parts)] = TimeAxis(times.iloc[np.concatenate(parts)]).values
    ordered = [rows[np.argsort(clock[rows], kind="stable")] for rows in parts]
    thinned = [rows[evenly(len(rows), max(_MOST_POINTS // len(parts), 200))] for rows in ordered]
    return Panels(list(titles), np.concatenate(thinned), [len(rows) for rows in thinned])


def curves(effect: Effect, *, level: float = 0.95, groups: Any = None) -> Drawing:
    """A term along the last level of its index, with a panel for each of some groups."""
    times = effect.labels.iloc[:, -1]
    panels = _panels(effect.labels.iloc[:, :-1], times, groups, effect.most_panels)
    limits = band(effect.marginals(panels.rows), level)
    if panels.titles == [""]:
        return _bands(panels._replace(titles=[effect.name]), times, limits, f"effect and {100 * level:g}% interval")
    return _bands(panels, times, limits, effect.name)


def trajectories(
    solution: LatentSolution,
    *,
    level: float = 0.95,
    groups: Any = None,
    subject: str | None = None,
    time: str | None = None,
) -> Drawing:
    """Some subjects' responses, with the band of their fitted mean at their own covariates.

    Where rows of a subject share a time, the line and the band pass through their averages.
    """
    model, probabilities = solution.model, (0.5, *tails(level))
    subjects, times = _subjects_and_times(model)
    keys = _observed(model, subjects if subject is None else [subject], "subject")
    along = _observed(model, times if time is None else [time], "time").iloc[:, 0]
    panels = _panels(keys, along, groups, MOST_PANELS)
    rows, terms = panels.rows, range(len(model.specs))
    fixed, likelihood = [block[rows] for block in model.fixed.blocks], model.likelihood.take(rows)
    error = FamilyError.of(solution)
    predictor = (error.given if error else solution).predictor(model.frame.take(rows), fixed, model.offset[rows], terms)
    linked = link_of_mean(marginals_of(predictor), likelihood, solution.family_values, None)
    if error:
        linked = error.in_rows(predictor, likelihood, None).added_to(linked)
    limits = np.array([model.family.link.inverse(linked.quantile(each)) for each in probabilities])
    seen = likelihood.observations
    return _bands(
        panels, along, limits, model.response_name + " per trial" * bool(seen.trials.max() > 1), seen.y / seen.trials
    )


def _subjects_and_times(model: Model) -> tuple[list[str], list[str]]:
    """The columns of a panel term, or else those of a bar and of a trend, a random slope or a smooth."""
    trends = [spec.index_columns for spec in model.specs if spec.kind == "temporal"]
    for time, *subjects in trends:
        if subjects:
            return subjects, [time]
    bars = sorted((spec for spec in model.specs if spec.kind == "grouped"), key=lambda spec: not spec.covariates)
    subjects = list(bars[0].index_columns) if bars else []
    others = model.recipe.term_columns([*bars[:1], *(spec for spec in model.specs if spec.kind == "smooth")])
    numeric = [name for name in others if name not in subjects and model.frame[name].dtype.kind in "iuf"]
    return subjects, [*(columns[0] for columns in trends), *numeric][:1]


def _observed(model: Model, columns: list[str], option: str) -> pd.DataFrame:
    """Columns of the observed rows, which the model itself need not use."""
    if not columns:
        raise ModelError(f"No term of this model says which column is the {option}. Name it with {option}=.")
    if not isinstance(columns[0], str) or columns[0] not in model.data:
        raise unknown(f"column for {option}=", columns[0], map(str, model.data.columns))
    frame = model.frame[columns] if columns[0] in model.frame else model.data.loc[model.observed, columns]
    if frame.isna().any(axis=None):
        raise ModelError(f"{columns[0]!r} is missing in some fitted rows, so it cannot be the {option} of a plot.")
    return frame


def _bands(panels: Panels, times: pd.Series, limits: Floats, name: str, observed: Floats | None = None) -> Drawing:
    shown = times.iloc[panels.rows]
    several = len(panels.titles) > 1

    def draw(axes: Sequence[Axes]) -> None:
        parts = np.split(np.arange(len(shown)), np.cumsum(panels.lengths)[:-1])
        for ax in axes[1:]:
            ax.sharex(axes[0])
            ax.sharey(axes[0])
        x = _time_axis(axes[0], shown, 4 if several else 7)
        for ax, title, part in zip(axes, panels.titles, parts, strict=True):
            if observed is None:
                ax.axhline(0, color=NEUTRAL, linewidth=0.8)
            else:
                ax.plot(x[part], observed[part], "o", color=NEUTRAL, markersize=3.5 if len(part) < 50 else 2)
            at, tie, counts = np.unique(x[part], return_inverse=True, return_counts=True)
            middle, lower, upper = (np.bincount(tie, each) / counts for each in limits[:, part])
            if len(at) > 1:
                ax.fill_between(at, lower, upper, color=MAIN, alpha=0.25, linewidth=0)
                ax.plot(at, middle, color=MAIN, linewidth=1.5 if len(at) < 500 else 0.8)
            else:
                ax.vlines(at, lower, upper, color=MAIN, alpha=0.25, linewidth=5)
                ax.plot(at, middle, "_", color=MAIN)
            label(ax, title, times.name, name)

    return Drawing(len(panels.titles), draw, (2.9, 2.3) if several else (4.8, 3.6))


def _time_axis(ax: Axes, times: pd.Series, ticks: int) -> Floats:
    """Mark the axis as suits the times, and return their positions on it."""
    if times.dtype.kind == "M":
        locator = dates.AutoDateLocator(minticks=2, maxticks=ticks + 1)
        ax.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
        return dates.date2num(times.dt.tz_localize(None).to_numpy())
    if times.dtype.kind in "iuf":
        ax.xaxis.set_major_locator(MaxNLocator(ticks, steps=[1, 2, 5, 10], integer=bool((times % 1 == 0).all())))
        return times.to_numpy(dtype=float)
    # Text, periods, durations and categories are marked as the user wrote them, at times that occur.
    values = TimeAxis(times).values
    distinct, first = np.unique(values, return_index=True)
    names = [plain(each, 20) for each in times.iloc[first]]
    count = max(min(ticks, 8 * ticks // (max(map(len, names)) + 2)), 2)
    marked = np.unique(np.abs(distinct[:, None] - np.linspace(distinct[0], distinct[-1], count)).argmin(axis=0))
    ax.set_xticks(distinct[marked], [names[i] for i in marked])
    return values
