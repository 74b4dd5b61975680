"""What all plots share: their panels, their colours, and the treatment of users' text."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from nestlap.arrays import Ints
from nestlap.errors import ModelError

MAIN, ACCENT, NEUTRAL = "C0", "C1", "0.5"
MOST_PANELS = 12


class Drawing(NamedTuple):
    """A plot that waits for its axes: how many it needs, what draws on them, and the size of each in inches."""

    panels: int
    draw: Callable[[Sequence[Axes]], None]
    size: tuple[float, float] = (4.8, 3.6)


def joined(drawings: Sequence[Drawing]) -> Drawing:
    """Several drawings side by side."""
    if len(drawings) == 1:
        return drawings[0]

    def draw(axes: Sequence[Axes]) -> None:
        for drawing in drawings:
            drawing.draw(axes[: drawing.panels])
            axes = axes[drawing.panels :]

    height = max(3.2, *(drawing.size[1] for drawing in drawings))
    return Drawing(sum(drawing.panels for drawing in drawings), draw, (4.2, min(height, 4.5)))


def axes_for(drawing: Drawing, given: Any) -> list[Axes]:
    """The axes of a new figure, or those given. A single one is split if the drawing needs more."""
    count, (width, height) = drawing.panels, drawing.size
    rows = math.ceil(count / (4 if width < 4 else 3))
    columns = math.ceil(count / rows)
    if given is None:
        size = (width * columns, height * rows) if count > 1 else (max(width, 6.0), max(height, 2.0) + 0.4)
        figure = pyplot.figure(figsize=size, layout="constrained")
        return [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    axes = list(np.ravel(np.array(given, dtype=object)))
    if not all(isinstance(ax, Axes) for ax in axes):
        raise ModelError(f"ax takes matplotlib Axes, one or several, not {given!r:.60}.")
    if len(axes) == 1 < count and (place := axes[0].get_subplotspec()):
        parent, grid = axes[0].figure, place.subgridspec(rows, columns)
        axes[0].remove()
        return [parent.add_subplot(grid[i]) for i in range(count)]
    if len(axes) < count:
        raise ModelError(f"This plot has {count} panels, and ax holds {len(axes)}. Pass {count} axes, or none.")
    return axes[:count]


def plain(label: object, most: int = 48) -> str:
    """A label that matplotlib shows as it is, with no mathtext, and cut in the middle if it is long."""
    text = ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)
    text = " ".join(text.replace(" 00:00:00", "").split())
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[1 - most // 2 :]}"
    return text.replace("$", r"\$")


def label(ax: Axes, title: object = "", x: object = "", y: object = "") -> None:
    """Name a panel and its axes."""
    ax.set_title(plain(title), fontsize="medium")
    ax.set(xlabel=plain(x), ylabel=plain(y))
    ax.spines[["top", "right"]].set_visible(False)


def name_ticks(axis: Any, names: Any, most: int) -> None:
    """Mark some of the positions 0, 1, 2, ... with their names."""
    axis.set_major_locator(MaxNLocator(most, integer=True, min_n_ticks=1))
    axis.set_major_formatter(FuncFormatter(lambda at, _: plain(names[int(at)], 24) if 0 <= at < len(names) else ""))


def evenly(count: int, most: int) -> Ints:
    """At most `most` of the positions up to `count`, evenly spread, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.intp)
