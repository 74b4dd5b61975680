"""The distinct labels of groups, and the matching of other rows to them."""

import datetime
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from nestlap.arrays import Ints
from nestlap.data.columns import as_seen, tidy

_UNTIDY = r"[^!-~ ]|^ | $|  "
_POINT_ZERO = r"^(-?\d+)\.0+$"


def canonical(labels: Any) -> pd.Index:
    """The keys, as text, under which 1, "1" and 1.0 are one label, as are a date and its ISO spelling."""
    index = pd.Index(labels, tupleize_cols=False)
    if index.dtype.kind in "iu":
        return index.astype(str)
    text = index if index.inferred_type == "string" else pd.Index([_spell(label) for label in index.tolist()])
    return text.astype(str).str.replace(_POINT_ZERO, r"\1", regex=True)


class Levels:
    """The observed combinations of one or more columns of labels, in sorted order.

    Categoricals keep their own order. Spellings of a label that look alike, as with a stray space, are merged.

    Parameters
    ----------
    frame : DataFrame
        The columns of labels, with no missing values.

    Attributes
    ----------
    index : Index or MultiIndex
        The user's labels, named by their columns.
    size : int
    codes : ndarray of int
        The level of each row of `frame`.
    """

    def __init__(self, frame: pd.DataFrame) -> None:
        self._names = frame.columns.tolist()
        codes, self._labels = zip(*(distinct(frame[name]) for name in self._names), strict=True)
        self.index: pd.Index
        if len(codes) == 1:
            self.codes, self.index = codes[0], self._labels[0].rename(self._names[0])
        else:
            self.codes = _combine(codes)
            example = np.empty(self.codes.max(initial=-1) + 1, dtype=np.intp)
            example[self.codes] = np.arange(len(frame))
            self._parts = [part[example] for part in codes]
            self.index = pd.MultiIndex(self._labels, self._parts, names=self._names)
        self.size = len(self.index)

    def locate(self, frame: pd.DataFrame) -> Ints:
        """The levels of other rows. Unseen combinations are numbered from `size`, in sorted order."""
        codes = [match(frame[name], labels) for name, labels in zip(self._names, self._labels, strict=True)]
        if len(codes) == 1:
            return codes[0]
        joint = _combine([np.concatenate(pair) for pair in zip(self._parts, codes, strict=True)])
        level = np.full(joint.max() + 1, -1)
        level[joint[: self.size]] = np.arange(self.size)
        found = level[joint[self.size :]]
        if (unseen := found < 0).any():
            found[unseen] = self.size + Levels(frame.loc[unseen, self._names]).codes
        return found


def distinct(column: pd.Series) -> tuple[Ints, pd.Index]:
    """Each row's code, and the sorted labels that a complete column holds."""
    column = tidy(column)
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, used = pd.factorize(column.array.codes, sort=True)
        labels = column.dtype.categories[used]
    elif column.dtype == object and pd.api.types.infer_dtype(column).startswith("mixed"):
        codes, labels = pd.factorize(column)
        order = np.argsort(_keys(labels).to_numpy(), kind="stable")
        codes, labels = np.argsort(order)[codes], labels[order]
    else:
        codes, labels = pd.factorize(column, sort=True)
    if labels.dtype.kind != "O" or (keys := _keys(labels)).is_unique:
        return codes, labels
    merged, _ = pd.factorize(keys, sort=not isinstance(column.dtype, pd.CategoricalDtype))
    kept = labels[np.unique(merged, return_index=True)[1]]
    return merged[codes], pd.Index([as_seen(label) if isinstance(label, str) else label for label in kept])


def match(column: pd.Series, known: pd.Index) -> Ints:
    """Each row's place among known labels. Unseen labels are numbered on from them, in sorted order."""
    codes, labels = distinct(column)
    if labels.dtype.kind in "iuf" and known.dtype.kind in "iuf":
        place = known.get_indexer(labels)
    else:
        place = _keys(known).get_indexer(_keys(labels))
    unseen = place < 0
    return np.where(unseen, len(known) + np.cumsum(unseen) - 1, place)[codes]


def _spell(label: Any) -> str:
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    if isinstance(label, datetime.datetime):
        return str(label).removesuffix(" 00:00:00")
    return str(label)


def _keys(labels: pd.Index) -> pd.Index:
    text = labels if labels.inferred_type == "string" else canonical(labels)
    return canonical(text.map(as_seen) if text.str.contains(_UNTIDY).any() else text)


def _combine(columns: Sequence[Ints]) -> Ints:
    """The rank of each row's combination of codes. Ranking after each column keeps the keys below rows²."""
    joint = columns[0]
    for codes in columns[1:]:
        joint, _ = pd.factorize(joint * (codes.max(initial=0) + 1) + codes, sort=True)
    return joint
