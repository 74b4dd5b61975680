"""One fit for each species, study or other group of rows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from nestlap.data import Levels, as_frame
from nestlap.data.frames import select
from nestlap.errors import ModelError, show, warn
from nestlap.fitting import callers_scope
from nestlap.workflows.jobs import Job, prepare, run


class Fits(Mapping[Any, Any]):
    """A mapping from each group's label to its fit, in sorted order.

    Attributes
    ----------
    failures : dict
        From the label of each group that could not be fitted to the reason.
    """

    def __init__(self, fits: dict[Any, Any], failures: dict[Any, str], columns: list[str]) -> None:
        self._fits, self.failures, self._columns = fits, failures, columns

    def __getitem__(self, label: Any) -> Any:
        if label in self.failures:
            raise KeyError(f"{label!r} could not be fitted: {self.failures[label]}")
        return self._fits[label]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._fits)

    def __len__(self) -> int:
        return len(self._fits)

    def summary(self, exponentiate: bool = False, level: float = 0.95) -> pd.DataFrame:
        """The fits' tables of fixed effects, indexed by group and coefficient.

        Parameters
        ----------
        exponentiate, level
            As in `Fit.summary`.
        """
        tables = [fit.summary(exponentiate, level) for fit in self.values()]
        return pd.concat(tables, keys=list(self), names=[*self._columns, "coefficient"])

    def __repr__(self) -> str:
        lines = [f"{len(self)} fits by {', '.join(self._columns)}: {show(self, 10)}"]
        return "\n".join(lines + [f"Failed for {label!r}: {reason}" for label, reason in self.failures.items()])


def fit_by(
    column: str | Sequence[str],
    formula: str,
    data: Any,
    family: Any = "gaussian",
    *,
    n_jobs: int | None = None,
    **fit_options: Any,
) -> Fits:
    """Fit one model to each group of rows.

    Parameters
    ----------
    column : str or list of str
        The column of labels, such as species. With several, each label is a tuple.
    formula, data, family
        As in `fit`.
    n_jobs : int, optional
        How many fits run at once, with -1 for one on each core. By default one, or as `joblib.parallel_config` says.
    **fit_options
        The other arguments of `fit`. An array of `trials` or `weights` has one number for each row of `data`.

    Returns
    -------
    Fits
        A mapping from label to fit. A group that cannot be fitted is left out, with a warning, and
        listed in `failures`.

    Raises
    ------
    ModelError
        If no group can be fitted.
    """
    frame = as_frame(data)
    columns: list[Any] = list(column) if isinstance(column, list | tuple) else [column]
    if not (columns and all(isinstance(name, str) for name in columns)):
        raise ModelError(f"fit_by takes the name of a column first, or a list of names, not {column!r:.60}.")
    keys = select(frame, columns)
    job, recipe = prepare(formula, frame, {"family": family, **fit_options}, callers_scope(), column)
    labelled = np.flatnonzero(keys.notna().all(axis=1))
    if not labelled.size:
        raise ModelError(f"No row has a label in {show(columns)}, so there is nothing to fit.")
    if len(labelled) < len(frame):
        warn(f"Left out {len(frame) - len(labelled)} of {len(frame)} rows, which have no label in {show(columns)}.")
    groups = Levels(keys.take(labelled))
    members = np.split(labelled[np.argsort(groups.codes, kind="stable")], np.cumsum(np.bincount(groups.codes))[:-1])
    outcomes = run(Job.fit, job, groups.index, ((recipe.data.take(rows),) for rows in members), n_jobs)
    fits, failures = {}, {}
    for label, (fit, failure, _) in zip(groups.index, outcomes, strict=True):
        if failure is None:
            fits[label], fit._solution.control = fit, job.control  # it no longer shares the cores
        else:
            failures[label] = failure
    if failures:
        first, reason = next(iter(failures.items()))
        if not fits:
            raise ModelError(f"No group of {show(columns)} could be fitted. For {first!r}: {reason}")
        warn(f"Could not fit {len(failures)} of {groups.size} groups ({show(failures)}): see .failures. {reason}")
    return Fits(fits, failures, list(keys.columns))
