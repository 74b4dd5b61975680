"""Estimates with their intervals: coefficients and caterpillars."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from nestlap.arrays import Floats, Ints
from nestlap.errors import ModelError
from nestlap.results.base import Result
from nestlap.results.plots.canvas import MAIN, NEUTRAL, Drawing, evenly, joined, label, plain
from nestlap.results.plots.values import Effect, band, chosen, facets
from nestlap.results.solution import Solution

_MOST_NAMED, _MOST_DRAWN = 40, 300


def coefficients(solution: Solution, *, level: float = 0.95, exponentiate: bool = False, names: Any = None) -> Drawing:
    """The fixed effects, less an intercept that would set the scale for the rest."""
    table = Result(solution).summary(exponentiate, level)
    if table.empty:
        raise ModelError("This model has no fixed effects to plot.")
    if names is not None:
        table = table.iloc[chosen(table.index, names, "names")]
    elif len(table) > 1:
        table = table.drop("Intercept", errors="ignore")
    count = len(table)
    if count > _MOST_NAMED and names is None:
        table = table.sort_values("estimate", ascending=False).iloc[evenly(count, _MOST_DRAWN)]
    limits, shown = table[["estimate", "lower", "upper"]].to_numpy().T, count <= _MOST_NAMED or names is not None
    return _ladder("Fixed effects", limits, list(table.index) if shown else None, count, level, exponentiate)


def caterpillars(effect: Effect, *, level: float = 0.95, groups: Any = None) -> Drawing:
    """A term's values in order of size, with a panel for each coefficient of a bar or each copy of a field."""
    spec, labels, means = effect.solution.model.specs[effect.term], effect.labels, effect.means()
    extra = labels.columns[len(spec.index_columns) :].tolist()
    extra += [name for name in labels.columns if name == getattr(spec, "group_var", None)]

    def caterpillar(title: str, rows: Ints) -> Drawing:
        drawn = rows[np.argsort(-means[rows])[evenly(len(rows), _MOST_DRAWN)]]
        names = list(pd.MultiIndex.from_frame(labels.iloc[drawn].drop(columns=extra)))
        title = f"{effect.name}: {title.removeprefix('coefficient = ')}" if title else effect.name
        limits = band(effect.marginals(drawn), level)
        return _ladder(title, limits, names if len(rows) <= _MOST_NAMED else None, len(rows), level)

    most = effect.most_panels
    return joined([caterpillar(*facet) for facet in facets(labels[extra], groups, most, "groups", sort=False)])


def _ladder(
    title: str, limits: Floats, names: Sequence[object] | None, count: int, level: float, ratios: bool = False
) -> Drawing:
    """Intervals from the top down, under their names or else by their rank among `count`."""
    places = np.arange(count) if names else 1 + evenly(count, limits.shape[1])

    def draw(axes: Sequence[Axes]) -> None:
        (ax,) = axes
        ax.axvline(float(ratios), color=NEUTRAL, linewidth=0.8)
        ax.hlines(
            places, limits[1], limits[2], color=MAIN, linewidth=1.5 if names else 0.8, alpha=0.6 if names else 0.35
        )
        ax.plot(limits[0], places, "o", color=MAIN, markersize=4.5 if names else 1.5)
        ranks = f"rank among {count:,}" + f" ({len(places)} drawn)" * (len(places) < count)
        label(ax, title, f"{'ratio' if ratios else 'estimate'} and {100 * level:g}% interval", "" if names else ranks)
        if ratios:
            ax.set_xscale("log")
            ax.xaxis.set_major_formatter("{x:g}")
            if np.ptp(np.log10(ax.get_xlim())) < 1:
                ax.xaxis.set(major_locator=MaxNLocator(6, steps=[1, 2, 5, 10]), minor_locator=NullLocator())
        if names:
            size = "medium" if count <= 20 else "x-small"
            ax.set_yticks(places, [plain(name, 32) for name in names], fontsize=size)
            ax.set_ylim(-0.7, count - 0.3)
        ax.invert_yaxis()

    return Drawing(1, draw, (4.8, 1.2 + min(0.25 * count, 2.4 + 0.07 * count) if names else 3.6))
