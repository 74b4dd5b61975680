"""A graph's regions, matched by label to a column of the data."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse import csgraph

from nestlap.arrays import Ints
from nestlap.data import Levels, canonical
from nestlap.data.columns import as_seen, folded
from nestlap.errors import ModelError, show
from nestlap.terms.areal.adjacency import Graph, counted


class Regions:
    """Every region of the graph, then any island that only the data name.

    Parameters
    ----------
    graph : Graph
    column : Series
        The region of each fitted row.
    others : Series, optional
        The regions of rows outside the likelihood. They help to match a graph that cannot name all its regions.

    Attributes
    ----------
    labels : Index
    codes : ndarray of int
        Each row's region.
    later, earlier : ndarray of int
        The two ends of each edge.
    degrees, components : ndarray of int
        Each region's number of neighbours, and its connected component.
    sizes : ndarray of int
        The number of regions in each component.
    """

    def __init__(self, graph: Graph, column: pd.Series, others: pd.Series | None = None) -> None:
        rows = len(column)
        if graph.naming != "all" and others is not None and others.notna().any():
            column = pd.concat([column, others.dropna()], ignore_index=True)
        self.column, seen = str(column.name), Levels(column.to_frame())
        if seen.size < len(spellings := pd.Index(column.unique())):
            _require_alike(self.column, [label for label in spellings if str(label) != as_seen(str(label))], seen.index)
        if graph.naming == "none":
            labels = _matrix_labels(len(graph.labels), column, seen.index)
        else:
            labels = pd.Index(graph.labels, tupleize_cols=False)
        found = canonical(labels).get_indexer(canonical(seen.index))
        if (found < 0).any():
            _require_islands(graph, self.column, seen.index[found < 0], labels, np.isin(range(len(labels)), found))
            islands = seen.index[found < 0]
            found[found < 0] = len(labels) + np.arange(len(islands))
            labels = pd.Index([*labels, *islands], tupleize_cols=False)
        self.size, self.codes = len(labels), found[seen.codes[:rows]]
        labels = seen.index[np.argsort(found)] if seen.size == self.size else _spelled_like(seen.index, labels)
        self.labels = labels.rename(self.column)
        self._keys = canonical(self.labels)

        if not graph.later:
            raise ModelError(f"No two regions are neighbours. For independent regions, use (1 | {self.column}).")
        self.later, self.earlier = np.array(graph.later), np.array(graph.earlier)
        self.degrees = np.bincount(np.concatenate([self.later, self.earlier]), minlength=self.size)
        links = sparse.csr_array((np.ones(len(self.later)), (self.later, self.earlier)), shape=(self.size, self.size))
        _, self.components = csgraph.connected_components(links, directed=False)
        self.sizes = np.bincount(self.components)
        self.description = self._describe(self.size - len(np.unique(self.codes)), graph)

    @property
    def pattern(self) -> tuple[Ints, Ints]:
        """The diagonal, then the edges."""
        nodes = np.arange(self.size)
        return np.concatenate([nodes, self.later]), np.concatenate([nodes, self.earlier])

    def locate(self, frame: pd.DataFrame) -> Ints:
        """The regions of other rows."""
        codes, labels = pd.factorize(frame[self.column])
        found = self._keys.get_indexer(canonical(labels))
        if (found < 0).any():
            _require_alike(self.column, labels[found < 0], self.labels)
            raise ModelError(
                f"{self.column!r} has the regions {show(labels[found < 0])}, which the adjacency lacks. To predict "
                "them, refit with them in it: they need no data, and in a dict an island has an empty list."
            )
        return found[codes]

    def _describe(self, without_data: int, graph: Graph) -> str:
        islands = self.labels[self.degrees == 0]
        parts = [counted(self.size, "region"), counted(len(self.later), "edge")]
        if len(self.sizes) > 1:
            parts.append(counted(len(self.sizes), "connected component"))
        if len(islands):
            parts.append(counted(len(islands), "island", f"({show(islands)})"))
        if without_data:
            parts.append(counted(without_data, "region", "without data"))
        return ", ".join([*parts, *graph.repairs])


def _matrix_labels(size: int, column: pd.Series, seen: pd.Index) -> pd.Index:
    """The labels of a bare matrix's rows."""
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered and len(column.cat.categories) == size:
        return column.cat.categories
    numberings = [pd.RangeIndex(start, start + size) for start in (0, 1)]
    fitting = [labels for labels in numberings if canonical(seen).isin(canonical(labels)).all()]
    if len(fitting) == 1:
        return fitting[0]
    cause = (
        f"has neither 0 nor {size}, so its codes could count from 0 or from 1"
        if fitting
        else f"must hold codes 0 to {size - 1} or 1 to {size}, or be an ordered categorical with {size} categories"
    )
    raise ModelError(
        f"The adjacency matrix has no labels, and {column.name!r} ({show(seen)}) {cause}. "
        "Label it with pandas.DataFrame(matrix, index=labels, columns=labels)."
    )


def _spelled_like(seen: pd.Index, labels: pd.Index) -> pd.Index:
    """The graph's labels as text or as numbers, whichever the data use, so that results join onto the data."""
    keys = canonical(labels)
    if seen.inferred_type == "string" and labels.inferred_type != "string":
        return keys
    if seen.dtype.kind in "iuf":
        numbers = pd.Index(pd.to_numeric(keys.to_series(), errors="coerce"))
        return numbers if canonical(numbers).equals(keys) else labels
    return labels


def _require_islands(graph: Graph, column: str, strays: pd.Index, labels: pd.Index, matched: np.ndarray) -> None:
    """Refuse the data's labels that the graph lacks, unless they can only be islands."""
    _require_alike(column, strays, labels)
    if graph.naming == "linked" and matched.all():
        return
    unused = "" if matched.all() else f", and the adjacency has {show(labels[~matched])}, which the data lack"
    raise ModelError(
        f"{column!r} has {counted(len(strays), 'region')} that the adjacency lacks ({show(strays)}){unused}. "
        "Correct the labels, or if these are islands, give a dict of neighbours in which each has an empty list."
    )


def _require_alike(column: str, strays: Iterable[object], labels: pd.Index) -> None:
    """Refuse labels that miss a region's only by their spelling."""
    spellings = {folded(key): label for key, label in zip(canonical(labels), labels, strict=True)}
    if twins := [f"{stray!r} and {spellings[folded(stray)]!r}" for stray in strays if folded(stray) in spellings]:
        raise ModelError(
            f"Labels in {column!r} and in the adjacency differ only by leading zeros, or only in case or spaces: "
            f"{'; '.join(twins[:5])}. Spell them alike."
        )
