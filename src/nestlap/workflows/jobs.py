"""One model, cut down to what a worker needs, and the running of its fits."""

import inspect
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nestlap.control import Control
from nestlap.errors import ModelError, held_warnings, show, unknown, warn
from nestlap.fitting import checked_control, fit, fit_in_scope
from nestlap.formula import latent_specs, parse
from nestlap.model.recipe import Recipe, write_recipe
from nestlap.results.base import Result

_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(fit).parameters.items()
    if parameter.default is not parameter.empty
}


@dataclass(frozen=True)
class Job:
    """The arguments of `fit` but for the data, with the few names of the caller's that the formula uses."""

    formula: str
    scope: Mapping[str, Any]
    options: Mapping[str, Any]
    control: Control

    def fit(self, data: pd.DataFrame) -> Result:
        """The fit to some rows."""
        return fit_in_scope(self.scope, self.formula, data, control=self.control, **self.options)


class _Borrowed(UserDict[str, Any]):
    """The names that have been looked up in a scope."""

    def __init__(self, scope: Mapping[str, Any]) -> None:
        super().__init__()
        self.scope = scope

    def __missing__(self, name: str) -> Any:
        return self.data.setdefault(name, self.scope[name])


def prepare(
    formula: str, frame: pd.DataFrame, given: Mapping[str, Any], scope: Mapping[str, Any], splitter: object
) -> tuple[Job, Recipe]:
    """Check the arguments once. The recipe's data are the columns to hand out, with any array of trials or weights.

    `splitter` may name the column that splits the rows, which a ``.`` in the formula then leaves out.
    """
    for name in given:
        if name not in _DEFAULTS:
            raise unknown("option of fit", name, _DEFAULTS)
    options = {**_DEFAULTS, **given}
    control, parsed = checked_control(options["mode"], options.pop("control")), parse(formula)
    if isinstance(splitter, str) and "." in parsed.fixed.split() and splitter not in formula:
        frame = frame.drop(columns=splitter)
    terms, borrowed = {name: options[name] for name in ("spatial", "temporal", "latent")}, _Borrowed(scope)
    with held_warnings():  # the fits repeat them
        recipe = write_recipe(
            formula,
            frame,
            options["family"],
            terms=terms,
            maximum_likelihood=options["mode"] == "ml",
            scope=scope,
            **{name: options[name] for name in ("trials", "weights", "zero_inflation", "priors")},
        )
        latent_specs(parsed.latent, borrowed, **terms)
    for argument in ("trials", "weights"):
        if isinstance(values := getattr(recipe, argument), np.ndarray):
            column = argument
            while column in recipe.data.columns:
                column += "_"
            options[argument], recipe = column, replace(recipe, data=recipe.data.assign(**{column: values}))
    return Job(formula, {**borrowed, **recipe.functions}, options, control), recipe


class Outcome(NamedTuple):
    """What a task gave or else why it failed, and the warnings on the way."""

    value: Any
    failure: str | None
    warnings: list[str]


def _attempt(task: Callable[..., Any], *arguments: Any) -> Outcome:
    with held_warnings() as held:
        try:
            return Outcome(task(*arguments), None, held)
        except Exception as error:  # one fit must not lose the others
            return Outcome(None, str(error) if isinstance(error, ModelError) else repr(error), held)


def run(
    task: Callable[..., Any], job: Job, labels: pd.Index, pieces: Iterable[tuple[Any, ...]], n_jobs: int | None
) -> list[Outcome]:
    """The outcome of ``task(job, *piece)`` for each label. Each distinct warning is issued once, here."""
    import joblib
    from tqdm.auto import tqdm

    if n_jobs is not None and (isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ModelError(f"n_jobs must be a number of processes, or -1 for one on each core, not {n_jobs!r:.60}.")
    threads, side_by_side = job.control.threads, min(joblib.effective_n_jobs(n_jobs), len(labels))
    if threads is None and side_by_side > 1:
        threads = max(joblib.cpu_count() // side_by_side, 1)
    quiet = replace(job, control=replace(job.control, threads=threads, progress=False))
    calls = (joblib.delayed(_attempt)(task, quiet, *piece) for piece in pieces)
    # Without max_nbytes, large columns would reach the workers as read-only maps of a temporary file.
    finished = joblib.Parallel(n_jobs, return_as="generator", max_nbytes=None)(calls)
    outcomes = list(
        tqdm(finished, "Fitting", len(labels), False, unit=" fits", delay=2, disable=not job.control.progress)
    )
    sources: dict[str, list[Any]] = {}
    for label, outcome in zip(labels, outcomes, strict=True):
        for message in dict.fromkeys(outcome.warnings):
            sources.setdefault(message, []).append(label)
    for message, own in sources.items():
        warn(message if len(own) == len(labels) else f"For {labels.name or 'the groups'} {show(own)}: {message}")
    return outcomes
