"""The Kronecker product of two terms, which makes both interactions and independent copies."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from nestlap import limits
from nestlap.arrays import Floats, Ints, Matrix
from nestlap.errors import ModelError
from nestlap.latent import Constraints, Precision
from nestlap.linalg import Design, Factor, Structure
from nestlap.parameters import Parameter, standard_deviation
from nestlap.terms.contrasts import constraint_count, with_fewer_constraints
from nestlap.terms.grouped import Grouped
from nestlap.terms.modifiers import Structured
from nestlap.terms.pieces import as_operator, entry_products
from nestlap.terms.protocol import Context, Effects, Extension, Term, TermSpec

_FEW_CONSTRAINTS = 30
_CONSTRAINTS_PER_NODE = 4  # of the shorter factor: kriging then costs about what the factorisation's dense blocks do


class Margin:
    """One factor of a product, at an sd of 1.

    The sd is its first parameter. Its constraints, if any, remove just the directions that have no precision.
    """

    def __init__(self, term: Term, columns: Sequence[str]) -> None:
        self.term, self.columns, self.rank = term, list(columns), term.size - constraint_count(term)

    @cached_property
    def structure(self) -> Structure:
        """The analysis of the prior's precision."""
        return Structure(self.term.size, self.term.pattern)

    @cached_property
    def null_space(self) -> Floats:
        """The directions that the constraints remove, as orthonormal columns."""
        constraints = self.term.constraints
        return np.linalg.qr(constraints.matrix.toarray().T)[0] if constraints else np.zeros((self.term.size, 0))

    def tied_prior(self, values: Floats) -> Factor:
        """The prior with its anchors tied down. Projecting out the null space gives the constrained one."""
        panels = self.structure.zeros()
        panels[self.structure.positions(*self.term.pattern)] = self.term.precision(values).entries
        if self.term.constraints:
            panels[self.structure.diagonal[self.term.constraints.anchors]] *= 2
        return self.structure.factor(panels)

    def extend(self, frame: pd.DataFrame) -> Callable[[Floats], "Placed"]:
        """The factor at the distinct places among some rows."""
        keys = frame.groupby(self.columns, sort=False, observed=True).ngroup().to_numpy()
        _, first, places = np.unique(keys, return_index=True, return_inverse=True)
        extension = self.term.extend(frame.iloc[first].reset_index(drop=True))
        return lambda values: Placed(self, places, extension(values), cache(lambda: self.tied_prior(values)))


class Placed(NamedTuple):
    """A factor at some rows: the part that its nodes determine, and an innovation."""

    margin: Margin
    places: Ints
    extension: Extension
    prior: Callable[[], Factor]

    def determined_variance(self) -> Floats:
        """Each row's prior variance of the determined part."""
        design, null = sparse.csr_array(self.extension.design), self.margin.null_space
        variance = self.prior().quadratic_forms(Design([design]))
        if null.size:
            solved, along = self.prior().solve(null), design @ null
            variance += (along * (along @ (null.T @ solved) - 2 * (design @ solved))).sum(axis=1)
        return np.maximum(variance, 0.0)[self.places]

    def determined_root(self) -> LinearOperator:
        """The map from standard normals to the determined part at the distinct places."""
        design, null = self.extension.design, self.margin.null_space

        def draw(normals: Floats) -> Floats:
            nodes = self.prior().colour(normals)
            return design @ (nodes - null @ (null.T @ nodes))

        return as_operator(design.shape, draw)


class Product(Term):
    """sd² times the Kronecker product of two factors' covariances. The right factor's nodes run fastest."""

    def __init__(self, name: str, left: Margin, right: Margin, context: Context) -> None:
        for margin in (left, right):
            if not margin.rank:
                raise ModelError(f"{name} needs more distinct values of {', '.join(margin.columns)}. Remove the term.")
        self.name, self.notes = name, (*left.term.notes, *right.term.notes)
        self.left, self.right = left, right = _within_budget(left, right)
        self.size = left.term.size * right.term.size
        places = 2.0 * len(left.term.pattern[0]) * len(right.term.pattern[0])
        limits.require_at_most(self.size, limits.NODES, f"nodes in {name}", "Use fewer sites, times or copies.")
        limits.require_memory(120 * places, name, "Use fewer sites or times, or a sparse approximation of a GP.")

        self.subjects = right.term.subjects if left.term.subjects is None else left.term.subjects
        self.parameters = (standard_deviation(f"{name}.sd", context.scale, context.typical), *self._inherited())
        self.design = _row_kronecker(left.term.design, right.term.design)
        self.pattern, self._left_place, self._right_place = _kronecker_pattern(left.term, right.term)
        self.constraints = _kronecker_constraints(left.term, right.term)

    def _inherited(self) -> list[Parameter]:
        """The factors' other parameters under this term's name, with the factor's columns where two would clash."""
        owned = [(margin, own) for margin in (self.left, self.right) for own in margin.term.parameters[1:]]
        endings = [own.name.removeprefix(margin.term.name) for margin, own in owned]
        renamed = []
        for (margin, own), ending in zip(owned, endings, strict=True):
            tag = f"[{', '.join(margin.columns)}]" if endings.count(ending) > 1 else ""
            renamed.append(replace(own, name=f"{self.name}{ending}{tag}", aliases={}))
        return renamed

    def factor_values(self, values: Floats) -> tuple[Floats, Floats]:
        """Each factor's parameters."""
        count = len(self.left.term.parameters)
        return np.concatenate([[1.0], values[1:count]]), np.concatenate([[1.0], values[count:]])

    def precision(self, values: Floats) -> Precision:
        sd, (left_values, right_values) = values[0], self.factor_values(values)
        left, right = self.left.term.precision(left_values), self.right.term.precision(right_values)
        a, b = (left.entries / sd**2)[self._left_place], right.entries[self._right_place]
        entries, rank = a * b, self.left.rank * self.right.rank
        d_left = (left.d_entries[1:] / sd**2).take(self._left_place, axis=1) * b
        d_right = right.d_entries[1:].take(self._right_place, axis=1) * a
        log_det = self.right.rank * left.log_det + self.left.rank * right.log_det - 2 * rank * np.log(sd)
        d_log_det = ([-2 * rank / sd], self.right.rank * left.d_log_det[1:], self.left.rank * right.d_log_det[1:])
        return Precision(entries, log_det, np.vstack([-2 / sd * entries, d_left, d_right]), np.concatenate(d_log_det))

    def effects(self) -> Effects:
        left, right = self.left.term.effects(), self.right.term.effects()
        i, j = np.divmod(np.arange(len(left.labels) * len(right.labels)), len(right.labels))
        sides = (left.labels[i], right.labels[j])
        labels = pd.MultiIndex.from_arrays([side.get_level_values(k) for side in sides for k in range(side.nlevels)])
        return Effects(labels, _row_kronecker(left.design[i], right.design[j]))

    def extend(self, frame: pd.DataFrame) -> Callable[[Floats], Extension]:
        left, right = self.left.extend(frame), self.right.extend(frame)

        def extension(values: Floats) -> Extension:
            left_values, right_values = self.factor_values(values)
            return _joint_extension(left(left_values), right(right_values), values[0])

        return extension


class Copies(Product):
    """An independent copy of a term for each group of the spec's `group_var`."""

    def __init__(self, spec: Structured, group_var: str, single: Term, context: Context) -> None:
        groups = Margin(Grouped((group_var,)).build(context), [group_var])
        super().__init__(spec.label, groups, Margin(single, spec.columns), context)

    def refined(self, values: Floats, information: Floats) -> TermSpec | None:
        return self.right.term.refined(values, information)


def _within_budget(left: Margin, right: Margin) -> tuple[Margin, Margin]:
    """The factors, changed to contrasts until the product has few constraints.

    Each constraint of one factor is repeated for every node of the other. So the shorter factor loses all of its
    own, and the longer keeps what is affordable, since contrasts add fill.
    """
    short, long = sorted((left, right), key=lambda margin: margin.term.size)
    coupled = len(short.term.pattern[0]) > short.term.size
    most = max(_FEW_CONSTRAINTS // short.rank, _CONSTRAINTS_PER_NODE * coupled)
    first = Margin(with_fewer_constraints(short.term, 0), short.columns)
    second = Margin(with_fewer_constraints(long.term, most), long.columns)
    return (first, second) if short is left else (second, first)


def _row_kronecker(left: Matrix, right: Matrix) -> sparse.csr_array:
    rows, i, j, values = entry_products(sparse.csr_array(left), sparse.csr_array(right))
    starts = np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=left.shape[0]))])
    shape = (left.shape[0], left.shape[1] * right.shape[1])
    return sparse.csr_array((values, i * right.shape[1] + j, starts), shape=shape)


def _kronecker_pattern(left: Term, right: Term) -> tuple[tuple[Ints, Ints], Ints, Ints]:
    """The lower triangle of the product, and for each of its places the one in each factor's pattern."""
    (rows, columns), (inner_rows, inner_columns) = np.asarray(left.pattern, dtype=np.intp), right.pattern
    i, j = np.divmod(np.arange(len(rows) * len(inner_rows)), len(inner_rows))
    # Blocks below the diagonal hold both triangles of the right factor.
    mirrored = (rows != columns)[i] & (inner_rows != inner_columns)[j]
    left_place, right_place = np.concatenate([i, i[mirrored]]), np.concatenate([j, j[mirrored]])
    pattern = (
        rows[left_place] * right.size + np.concatenate([inner_rows[j], inner_columns[j[mirrored]]]),
        columns[left_place] * right.size + np.concatenate([inner_columns[j], inner_rows[j[mirrored]]]),
    )
    return pattern, left_place, right_place


def _kronecker_constraints(left: Term, right: Term) -> Constraints | None:
    """The constraints of the one factor that has any, at every node of the other."""
    if left.constraints:
        matrix = sparse.kron(left.constraints.matrix, sparse.eye_array(right.size), format="csr")
        return Constraints(matrix, np.add.outer(left.constraints.anchors * right.size, np.arange(right.size)).ravel())
    if right.constraints:
        matrix = sparse.kron(sparse.eye_array(left.size), right.constraints.matrix, format="csr")
        return Constraints(matrix, np.add.outer(np.arange(left.size) * right.size, right.constraints.anchors).ravel())
    return None


def _joint_extension(left: Placed, right: Placed, sd: float) -> Extension:
    """Of the four products of a determined part or an innovation on each side, three are the innovation."""
    design = _row_kronecker(left.extension.design[left.places], right.extension.design[right.places])
    left_new, right_new = left.extension.variance[left.places], right.extension.variance[right.places]
    variance = left_new * right_new
    if left_new.any():
        variance += left_new * right.determined_variance()
    if right_new.any():
        variance += right_new * left.determined_variance()

    def root() -> LinearOperator | Matrix:
        lefts = [left.determined_root(), *([left.extension.root()] if left_new.any() else [])]
        rights = [right.determined_root(), *([right.extension.root()] if right_new.any() else [])]
        parts = [_paired_root(a, left.places, b, right.places) for a in lefts for b in rights][1:]
        if not parts:
            return sparse.csr_array((len(variance), 0))
        ends = np.cumsum([part.shape[1] for part in parts])

        def draw(normals: Floats) -> Floats:
            owned = zip(parts, np.split(normals, ends[:-1]), strict=True)
            return sd * np.sum([part @ own for part, own in owned], axis=0)

        return as_operator((len(variance), ends[-1]), draw)

    return Extension(design, sd**2 * variance, root)


def _paired_root(
    wide: LinearOperator | Matrix, wide_places: Ints, narrow: LinearOperator | Matrix, narrow_places: Ints
) -> LinearOperator:
    """The root whose row i is the Kronecker product of two roots' rows, at that row's place in each."""
    if wide.shape[1] < narrow.shape[1]:
        return _paired_root(narrow, narrow_places, wide, wide_places)

    def draw(normals: Floats) -> Floats:
        loadings, total = narrow @ np.eye(narrow.shape[1]), np.zeros((len(wide_places), normals.shape[1]))
        for loading, own in zip(loadings.T, np.split(normals, narrow.shape[1]), strict=True):
            rows = np.flatnonzero(loading[narrow_places])
            total[rows] += loading[narrow_places[rows], None] * (wide @ own)[wide_places[rows]]
        return total

    return as_operator((len(wide_places), wide.shape[1] * narrow.shape[1]), draw)
