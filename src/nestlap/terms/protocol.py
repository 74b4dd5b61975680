"""The protocol of a latent term: a specification that users write, and the term that it builds from data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from nestlap.arrays import Floats, Ints, Matrix
from nestlap.latent import LatentPrior


@dataclass(frozen=True)
class Context:
    """What a term may take from the data. It holds only the complete rows with an observed response.

    Attributes
    ----------
    frame : DataFrame
        Those rows, on a range index.
    weights : ndarray
        Frequency weight times number of trials.
    scale : float
        The scale of the predictor, which sets the default priors.
    typical : float
        The spread of the predictor that the fixed effects leave, which sets where searches start.
    spans : callable
        Whether the fixed effects span a column, given with one value a row.
    maximum_likelihood : bool
    given_priors : frozenset of str
        The names in `priors=`.
    fixed_values : mapping
        Those of them that a number fixes, with the number.
    functions : mapping
        The caller's functions that the formula names.
    left_out : DataFrame, optional
        The caller's other rows. They may say which labels exist, and nothing else.
    """

    frame: pd.DataFrame
    weights: Floats
    scale: float = 1.0
    typical: float = 1.0
    spans: Callable[[Floats], bool] = lambda column: False
    maximum_likelihood: bool = False
    given_priors: frozenset[str] = frozenset()
    fixed_values: Mapping[str, float] = field(default_factory=dict)
    functions: Mapping[str, Any] = field(default_factory=dict)
    left_out: pd.DataFrame | None = None


class Extension(NamedTuple):
    """A term at any rows, new or not: ``design @ nodes + innovation``.

    The innovation is what the fitted nodes leave open, such as a new group's effect or the noise
    in a forecast. It is independent of the nodes.

    Attributes
    ----------
    design : csr_array or ndarray of shape (rows, size)
    variance : ndarray of shape (rows,)
        The innovation's variance.
    root : callable
        Builds the operator B, of shape (rows, any), that makes the innovation from standard normals.
        Only joint draws and covariances call it, and only as ``B @ matrix``.
    """

    design: Matrix
    variance: Floats
    root: Callable[[], Matrix | LinearOperator]


class Effects(NamedTuple):
    """What `effect()` lists: the user's labels, and the map from the nodes to one value for each."""

    labels: pd.Index
    design: Matrix


class Term(LatentPrior):
    """A latent term, built for one data set.

    Attributes
    ----------
    name : str
        Its name in results. Bars on one grouping factor share theirs.
    design : csr_array or ndarray of shape (rows, size)
        The map from its nodes to the predictor of the context's rows.
    subjects : ndarray of int or None
        If the term is independent between groups of rows, each row's group as a code from 0.
    notes : sequence of str
        What the report should say, such as a period or a count of islands.
    """

    name: str
    design: Matrix
    subjects: Ints | None = None
    notes: Sequence[str] = ()

    @abstractmethod
    def effects(self) -> Effects:
        """The term's values at its own groups, times or sites."""

    @abstractmethod
    def extend(self, frame: pd.DataFrame) -> Callable[[Floats], Extension]:
        """Place complete rows, once, and return the function from the parameters' values to their extension."""

    def report(self, values: Floats) -> dict[str, Floats]:
        """The parameters on the user's scale, by name, from values of shape (..., d)."""
        return {parameter.name: values[..., i] for i, parameter in enumerate(self.parameters)}

    def refined(self, values: Floats, information: Floats) -> "TermSpec | None":
        """A finer specification, if this term's resolution is too coarse for the fitted values.

        `information` is the curvature of each row's log-likelihood in this term.
        """
        return None


class Companion(NamedTuple):
    """An effect that a term's constraints remove, which the model adds unless it has it already.

    Attributes
    ----------
    term : TermSpec or str
        A latent term, or a fixed effect in the formula's grammar.
    reason : str
        For the report.
    """

    term: "TermSpec | str"
    reason: str


class TermSpec(ABC):
    """A latent term as the user states it: a frozen dataclass of plain options, which a saved fit stores."""

    @property
    @abstractmethod
    def label(self) -> str:
        """The term's name in results."""

    @property
    @abstractmethod
    def kind(self) -> Literal["grouped", "temporal", "spatial", "spatiotemporal", "smooth"]:
        """What the term varies over. Smooths stay in a prediction with ``effects="none"``."""

    @property
    @abstractmethod
    def index_columns(self) -> tuple[str, ...]:
        """The columns that say where a row lies: its group, time or site."""

    @property
    def covariates(self) -> tuple[str, ...]:
        """The other expressions, in the formula's grammar, that the term evaluates on the data."""
        return ()

    def companions(self) -> Sequence[Companion]:
        """The effects that must stand beside this term."""
        return ()

    @abstractmethod
    def build(self, context: Context) -> Term:
        """The term for these data."""


def no_innovation(design: Matrix) -> Extension:
    """The extension to rows that the fitted nodes determine."""
    rows = design.shape[0]
    return Extension(design, np.zeros(rows), lambda: sparse.csr_array((rows, 0)))
