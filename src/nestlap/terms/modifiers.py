"""The options that every structured term takes: `name=`, `group_var=` and `by=`."""

import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from nestlap.arrays import Floats, Matrix
from nestlap.data import Encoder, quoted
from nestlap.errors import ModelError, show
from nestlap.latent import Precision
from nestlap.terms.grouped import Grouped
from nestlap.terms.protocol import Companion, Context, Effects, Extension, Term, TermSpec

_EXPRESSION = re.compile(r"[`:{]|^[\w.]+\(.*\)$")


@dataclass(frozen=True, kw_only=True)
class Structured(TermSpec):
    """The base of temporal, spatial and smooth terms.

    A subclass gives `kind`, `keyword`, `columns` and `build_plain`, and `centred` if it is constrained.
    It makes its own copies for `group_var`, and then sets its term's `subjects`. It ignores `by`.

    Attributes
    ----------
    name : str, optional
        The term's name in results.
    group_var : str, optional
        A column whose groups each have an independent copy of the term.
    by : str, optional
        A numeric column, or an expression such as ``"log(z)"``, whose coefficient the term is.
    """

    name: str | None = None
    group_var: str | None = None
    by: str | None = None

    def __post_init__(self) -> None:
        for option, value in (("name", self.name), ("group_var", self.group_var), ("by", self.by)):
            if value is not None and not (isinstance(value, str) and value):
                raise ModelError(f"{option}= takes one name as text, and was given {value!r:.60}.")
        if self.group_var in self.columns:
            raise ModelError(f"{self.label} varies over {self.group_var!r}, so group_var= must be another column.")

    @property
    @abstractmethod
    def keyword(self) -> str:
        """The term's function in a formula, such as ``rw1``."""

    @property
    @abstractmethod
    def columns(self) -> tuple[str, ...]:
        """The columns of times, regions or coordinates."""

    @property
    def centred(self) -> bool:
        """Whether a constraint removes the term's level."""
        return False

    @abstractmethod
    def build_plain(self, context: Context) -> Term:
        """The term, named `label`, before it is multiplied by `by`."""

    @property
    def label(self) -> str:
        if self.name:
            return self.name
        multiplier = f"{self.by}:" if self.by else ""
        group = f" | {self.group_var}" if self.group_var else ""
        return f"{multiplier}{self.keyword}({', '.join(self.columns)}{group})"

    @property
    def index_columns(self) -> tuple[str, ...]:
        return (*self.columns, self.group_var) if self.group_var else self.columns

    @property
    def multiplier(self) -> str | None:
        """`by` in the formula's grammar."""
        return self.by if self.by is None or _EXPRESSION.search(self.by) else quoted(self.by)

    @property
    def covariates(self) -> tuple[str, ...]:
        return (self.multiplier,) if self.multiplier else ()

    def companions(self) -> Sequence[Companion]:
        if self.multiplier and self.centred:
            return (Companion(self.multiplier, f"the average coefficient, since {self.label} sums to zero"),)
        return ()

    def group_levels(self, *factors: str) -> Grouped:
        """The bar that gives each group a level of this term: an intercept, or with `by` a slope."""
        return Grouped(factors, f"0 + {self.multiplier}" if self.by else "1")

    def as_factor(self) -> Self:
        """This term as it enters an interaction."""
        return self

    def build(self, context: Context) -> Term:
        if self.multiplier is None:
            return self.build_plain(context)
        encoder = Encoder(f"0 + {self.multiplier}", context.frame, context.functions)
        if len(encoder.names) != 1 or (encoder.names[0].endswith("]") and not self.multiplier.endswith("]")):
            raise ModelError(
                f"{self.label} needs one numeric column as its multiplier, but {self.by!r} gives "
                f"{show(encoder.names)}. For a separate copy in each level of a factor, use group_var=."
            )
        column = encoder.matrix[:, 0]
        size = float(np.sqrt(np.average(column**2, weights=context.weights)))
        if size == 0:
            raise ModelError(f"{self.by!r} is zero in every row, so {self.label} has no effect. Remove the term.")
        per_unit = replace(
            context,
            scale=context.scale / size,
            typical=context.typical / size,
            spans=lambda values: context.spans(column * values),
        )
        return VaryingCoefficient(self.build_plain(per_unit), encoder)


class Wrapped(Term):
    """A term that keeps another's nodes and prior, and reaches them from the rows in its own way."""

    def __init__(self, inner: Term, design: Matrix) -> None:
        self.inner, self.design = inner, design
        self.name, self.notes, self.subjects = inner.name, inner.notes, inner.subjects
        self.size, self.pattern, self.parameters = inner.size, inner.pattern, inner.parameters
        self.constraints, self.maximised = inner.constraints, inner.maximised

    def precision(self, values: Floats) -> Precision:
        return self.inner.precision(values)

    def effects(self) -> Effects:
        return self.inner.effects()

    def report(self, values: Floats) -> dict[str, Floats]:
        return self.inner.report(values)

    def refined(self, values: Floats, information: Floats) -> TermSpec | None:
        return self.inner.refined(values, information)


class VaryingCoefficient(Wrapped):
    """A term multiplied by a covariate. Its nodes and its sd are in the units of that covariate's coefficient."""

    def __init__(self, inner: Term, encoder: Encoder) -> None:
        super().__init__(inner, _scale_rows(inner.design, encoder.matrix[:, 0]))
        self.encoder = encoder

    def refined(self, values: Floats, information: Floats) -> TermSpec | None:
        return self.inner.refined(values, information * self.encoder.matrix[:, 0] ** 2)

    def extend(self, frame: pd.DataFrame) -> Callable[[Floats], Extension]:
        column, plain = self.encoder.encode(frame)[:, 0], self.inner.extend(frame)

        def extension(values: Floats) -> Extension:
            design, variance, root = plain(values)

            def scaled_root() -> LinearOperator:
                return aslinearoperator(sparse.diags_array(column)) @ aslinearoperator(root())

            return Extension(_scale_rows(design, column), column**2 * variance, scaled_root)

        return extension


def _scale_rows(matrix: Matrix, factors: Floats) -> Matrix:
    if isinstance(matrix, np.ndarray):
        return factors[:, None] * matrix
    data = matrix.data * np.repeat(factors, np.diff(matrix.indptr))
    return sparse.csr_array((data, matrix.indices, matrix.indptr), shape=matrix.shape)
