"""The report of a fit: one description, laid out as text or as HTML."""

import html
import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from nestlap.results.base import Result
from nestlap.results.coarse_to_fine_fit import CoarseToFineFit
from nestlap.results.estimates import at_zero
from nestlap.results.fit import Fit
from nestlap.results.latent_solution import LatentSolution
from nestlap.results.multiscale_solution import MultiscaleSolution
from nestlap.results.solution import Solution

_WIDTH = 100
_MOST_ROWS, _LAST_ROWS = 24, 3
_NOT_CONVERGED = "This fit did not converge, so its numbers may be wrong. Try a simpler model."


class Table(NamedTuple):
    """A heading and rows of text. In each, the first cell is a name, the last a remark, and the rest are numbers."""

    heading: list[str]
    rows: list[list[str]]
    footnote: str = ""


class Description(NamedTuple):
    """All that a report says."""

    formula: str
    warning: str
    facts: dict[str, str]
    tables: list[Table]
    notes: list[str]


def describe(solution: Solution) -> Description:
    """What the report of a solution says."""
    model = solution.model
    family, left_out = model.recipe.family, len(model.observed) - len(model.offset)
    facts = {"Family": f"{family.name}, {family.link.name} link"}
    if model.recipe.zero_inflation is not None:
        facts["Family"] += f", zero inflation {model.recipe.zero_inflation}"
    facts["Rows"] = f"{len(model.offset):,}" + (f" used, {left_out:,} left out" if left_out else "")
    if (weights := model.likelihood.observations).weighted:
        facts["Rows"] += f", with weights that add up to {weights.weights.sum():,.0f}"
    facts["Method"] = f"{solution.backend}: {solution.reason}"
    notes = [*model.notes, *(note for term in model.terms for note in term.notes)]
    tables = [_estimates("Fixed effects", Result(solution).summary(), _fixed_by_user(solution), "summary()")]
    if isinstance(solution, LatentSolution):
        facts |= _evidence(solution)
        tables += [_hyperparameters(solution), _terms(solution)]
    if isinstance(solution, MultiscaleSolution):
        tables.append(_estimates("Hyperparameters", CoarseToFineFit(solution).hyper(), _held(solution), "hyper()"))
        notes.append(_layers(solution))
    warning = "" if solution.converged else _NOT_CONVERGED
    return Description(model.formula, warning, facts, [t for t in tables if t.rows], list(dict.fromkeys(notes)))


def _evidence(solution: LatentSolution) -> dict[str, str]:
    fit = Fit(solution)
    if not solution.maximum_likelihood:
        return {"Log evidence": f"{fit.logLik():,.2f}"}
    aic = f"{2 * (fit.n_params - fit.logLik()):,.2f}, with {fit.n_params:,} parameter{'s' * (fit.n_params != 1)}"
    return {"Log-likelihood": f"{fit.logLik():,.2f}", "AIC": aic}


def _fixed_by_user(solution: Solution) -> dict[str, str]:
    return {name: "fixed" for name, prior in solution.model.recipe.priors.items() if isinstance(prior, float)}


def _held(solution: Solution, zero: Sequence[str] = ()) -> dict[str, str]:
    """Why some hyperparameters, under any of their names, have no interval."""
    return {
        name: "fixed" if each.name not in zero else "zero at the optimum" if name == each.name else ""
        for each in solution.model.parameters
        if each.fixed is not None or each.name in zero
        for name in (each.name, *each.aliases)
    }


def _hyperparameters(solution: LatentSolution) -> Table:
    hyper, remarks = Fit(solution).hyper(), _held(solution, at_zero(solution))
    # A parameter that is fixed at a bound is held just inside it, and the user's own number says more.
    for name in hyper.index.intersection(list(_fixed_by_user(solution))):
        hyper.loc[name, "estimate"] = solution.model.recipe.priors[name]
    return _estimates("Hyperparameters", hyper, remarks, "hyper()")


def _terms(solution: LatentSolution) -> Table:
    rows = []
    for spec, term in zip(solution.model.specs, solution.model.terms, strict=True):
        groups = "" if term.subjects is None else f"{term.subjects.max() + 1:,}"
        rows.append([term.name, f"{term.size:,}", groups, spec.kind])
    return Table(["Latent terms", "nodes", "groups" * any(row[2] for row in rows), ""], rows)


def _layers(solution: MultiscaleSolution) -> str:
    field, unit = solution.field, " km" if solution.coordinates.lonlat else ""
    broad, narrow = (_number(each, 3) for each in field.bandwidths[[0, -1]])
    return (
        f"{solution.model.specs[0].label} has {len(field.bandwidths)} layers, with bandwidths from {broad} down to "
        f"{narrow}{unit}, over {field.starts[-1] - field.starts[-2]:,} sites. It has no evidence, and the intervals "
        "take the hyperparameters as known."
    )


def _estimates(title: str, table: pd.DataFrame, remarks: Mapping[str, str], member: str) -> Table:
    """A table of estimates, cut in the middle if it is long. A row with a remark gives only its estimate."""
    cut, hidden = _MOST_ROWS - _LAST_ROWS - 1, len(table) - _MOST_ROWS + 1
    shown = table if len(table) <= _MOST_ROWS else pd.concat([table[:cut], table[-_LAST_ROWS:]])
    cells = []
    for name, (estimate, error, lower, upper) in zip(shown.index, shown.to_numpy(), strict=True):
        bare = name in remarks or math.isnan(error)
        cells.append([_number(estimate), "", "", ""] if bare else _numbers(estimate, error, lower, upper))
    columns = [_aligned(column) for column in zip(*cells, strict=True) if any(column)]
    rows = [[name, *row, remarks.get(name, "")] for name, *row in zip(shown.index, *columns, strict=True)]
    heading = [title, *["estimate", "std_error", "2.5%", "97.5%"][: len(columns)], ""]
    if shown is table:
        return Table(heading, rows)
    rows.insert(cut, ["...", *[""] * (len(heading) - 1)])
    return Table(heading, rows, f"{hidden:,} more rows are in {member}.")


def _numbers(estimate: float, error: float, lower: float, upper: float) -> list[str]:
    """A row of a table, to the place where three digits of its uncertainty end."""
    # A heavy tail can make the sd and one limit far larger than the distance to the other limit.
    size = min((size for size in (error, estimate - lower, upper - estimate) if 0 < size < math.inf), default=1.0)
    decimals = 2 - math.floor(math.log10(size))

    def written(value: float) -> str:
        if not abs(value) < 100 * (abs(estimate) + size):
            return _number(value, 3)
        if -4 < decimals < 7:
            return f"{value:z.{max(decimals, 0)}f}"
        return f"{value:.{math.floor(math.log10(max(abs(value), size))) + decimals}e}"

    return [written(value) for value in (estimate, error, lower, upper)]


def _number(value: float, digits: int = 4) -> str:
    """A number to some significant digits. An sd at zero is held at 1e-100, and its precision at 1e200."""
    if value and not 1e-50 < abs(value) < 1e50:
        return f"{value * math.inf if abs(value) > 1 else value * 0:zg}"
    return f"{value:.0f}" if 10**digits <= abs(value) < 1e6 else f"{value:.{digits}g}"


def _aligned(column: Sequence[str]) -> list[str]:
    """Numbers padded on the right, so that their decimal points line up."""
    tails = [len(text) - len(re.split("[.e]", text)[0]) for text in column]
    return [text + " " * (max(tails) - tail) for text, tail in zip(column, tails, strict=True)]


def as_text(solution: Solution) -> str:
    """The report, in at most 100 columns."""
    report = describe(solution)
    lines, margin = _wrapped(report.formula, "", "    "), max(map(len, report.facts)) + 2
    if report.warning:
        lines += ["", *_wrapped(report.warning, "Warning: ")]
    lines.append("")
    for name, fact in report.facts.items():
        lines += _wrapped(fact, name.ljust(margin))
    for table in report.tables:
        lines += ["", *_text_table(table), *_wrapped(table.footnote, "  ")]
    if report.notes:
        lines += ["", "Notes", *(line for note in report.notes for line in _wrapped(note, "  ", "    "))]
    return "\n".join(lines)


def _printable(text: str) -> str:
    """Users' text on one line, with nothing that a terminal would obey."""
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def _wrapped(text: str, first: str, later: str | None = None) -> list[str]:
    later = " " * len(first) if later is None else later
    return textwrap.wrap(
        _printable(text), _WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
    )


def _text_table(table: Table) -> Iterator[str]:
    rows = [table.heading, *([f"  {_printable(name)}", *rest] for name, *rest in table.rows)]
    names, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    room = min(max(names, 15), _WIDTH - sum(width + 2 for width in widths if width))
    for name, *numbers, remark in rows:
        if len(name) > room:  # names differ most at their ends
            name = f"{name[: (room - 3) // 2]}...{name[-((room - 2) // 2) :]}"
        cells = (number.rjust(width) for number, width in zip(numbers, widths, strict=False))
        yield "  ".join([name.ljust(room), *cells, remark]).rstrip()


# Colours come from the page or are translucent, so that any notebook theme suits them.
_CELL = "padding:0.15em 0.7em;border:none;vertical-align:top;"
_LEFT = _CELL + "text-align:left;overflow-wrap:anywhere;"
_NUMBER = _CELL + "text-align:right;white-space:pre;font-family:monospace,monospace;"
_RULE = "border-bottom:1px solid rgba(128,128,128,0.6);"
_TABLE = "border-collapse:collapse;border:none;margin:0.9em 0;color:inherit;font-size:inherit;table-layout:auto;"
_PARAGRAPH = "margin:0.3em 0.7em;overflow-wrap:anywhere;"
_ALERT = "margin:0.6em 0.7em;padding:0.4em 0.7em;border-left:4px solid #d9730d;background:rgba(217,115,13,0.15);"


def as_html(solution: Solution) -> str:
    """The report, for a notebook."""
    report = describe(solution)
    parts = [_element("p", report.formula, _PARAGRAPH + "font-family:monospace,monospace;font-weight:bold;")]
    if report.warning:
        parts.append(_element("p", report.warning, _ALERT))
    label = _LEFT + "white-space:nowrap;"
    parts.append(_html_table([_element("th", k, label) + _element("td", v, _LEFT) for k, v in report.facts.items()]))
    for table in report.tables:
        styles = [_LEFT, *[_NUMBER] * (len(table.heading) - 2), _LEFT + "opacity:0.75;"]
        rows = [[_element("th", cell, style + _RULE) for cell, style in zip(table.heading, styles, strict=True)]]
        rows += [[_element("td", cell, style) for cell, style in zip(row, styles, strict=True)] for row in table.rows]
        parts.append(_html_table(["".join(row) for row in rows]))
        if table.footnote:
            parts.append(_element("p", table.footnote, _PARAGRAPH + "opacity:0.75;"))
    parts += [_element("p", note, _PARAGRAPH) for note in report.notes]
    return f'<div class="tex2jax_ignore mathjax_ignore" style="max-width:55em">{"".join(parts)}</div>'


def _element(tag: str, text: str, style: str) -> str:
    # MathJax reads entities as the characters that they stand for, but finds no formula across elements.
    return f'<{tag} style="{style}">{html.escape(text).replace("$", "<span>$</span>")}</{tag}>'


def _html_table(rows: Sequence[str]) -> str:
    return f'<table style="{_TABLE}">{"".join(f"<tr>{row}</tr>" for row in rows)}</table>'
