"""From a name and options to a drawing on its axes."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nestlap.errors import unknown
from nestlap.results.estimates import listed_terms
from nestlap.results.latent_solution import LatentSolution
from nestlap.results.multiscale_solution import MultiscaleSolution
from nestlap.results.plots import curves, diagnostics, intervals, maps
from nestlap.results.plots.canvas import MOST_PANELS, Drawing, axes_for, joined
from nestlap.results.plots.values import Effect
from nestlap.results.solution import Solution

Plot = Callable[..., Drawing]  # whose keyword-only parameters are its options

_PANELS_IN_OVERVIEW = 3


def plot(solution: Solution, what: str | None, ax: Any, **options: Any) -> Any:
    """Draw a fit, and return the axes: one `Axes`, or an array of them if there are several."""
    plots = _plots(solution, what, options.get("regions") is not None)
    offered = [_options(each) for each in plots]
    valid = dict.fromkeys(name for names in offered for name in names)
    for name in options:
        if name not in valid and not (name == "regions" and options[name] is None):
            raise unknown("option of this plot", name, valid)
    drawing = joined(
        [each(**{k: v for k, v in options.items() if k in names}) for each, names in zip(plots, offered, strict=True)]
    )
    axes = axes_for(drawing, ax)
    drawing.draw(axes)
    return axes[0] if len(axes) == 1 else np.array(axes, dtype=object)


def _options(plot: Plot) -> list[str]:
    return list(inspect.signature(plot).parameters)


def _plots(solution: Solution, what: str | None, mapped: bool) -> list[Plot]:
    """The plots under a name. By default they are those of the latent terms, or else the coefficients."""
    named: dict[str, Plot] = {"coefficients": intervals.coefficients, "residuals": diagnostics.residuals}
    terms, default = {}, "coefficients"
    if isinstance(solution, MultiscaleSolution):
        named |= {"scales": maps.scales, "validation": diagnostics.validation}
        named[solution.model.specs[0].label], default = maps.whole_field, "scales"
    elif isinstance(solution, LatentSolution):
        named |= {"hyper": diagnostics.hyperparameters, "trajectories": curves.trajectories}
        terms = listed_terms(solution)
        if terms and what in (None, *terms):
            own = range(len(solution.model.terms)) if what is None else terms[what]
            most = _PANELS_IN_OVERVIEW if what is None and len(terms) > 1 else MOST_PANELS
            return [_of_term(solution, term, most, mapped, alone=len(own) == 1) for term in own]
    if what not in (None, *named):
        raise unknown("plot", what, [*terms, *named])
    return [partial(named[what or default], solution)]


def _of_term(solution: LatentSolution, term: int, most_panels: int, mapped: bool, alone: bool) -> Plot:
    """The plot that suits what a term varies over, and the shape of its index."""
    spec, built = solution.model.specs[term], solution.model.terms[term]
    index, design = built.effects()
    labels = index.to_frame(index=False)
    effect = Effect(solution, term, labels, design, most_panels)
    places = maps.places_of(effect)
    numeric = spec.kind != "grouped" and all(dtype.kind == "f" for dtype in places.dtypes)
    chosen: Plot
    if spec.kind in ("temporal", "smooth"):
        chosen = curves.curves
    elif mapped and places.shape[1] == 1 and (alone or spec.kind != "grouped"):
        chosen = maps.region_maps
    elif numeric and places.shape[1] > 1:
        chosen = maps.field_maps
    elif spec.kind == "spatiotemporal":
        chosen = maps.heat_map
    else:
        chosen = curves.curves if numeric else intervals.caterpillars
    return partial(chosen, effect)
