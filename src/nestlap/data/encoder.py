"""From a one-sided formula and a frame to a model matrix, under formulaic's names and in its order."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property, reduce
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from nestlap import limits
from nestlap.arrays import Floats, Matrix
from nestlap.data.expressions import Expression
from nestlap.data.factors import TOO_MANY_COEFFICIENTS, Factor, learn, require_replayable
from nestlap.data.grammar import Variable, codings, terms_of
from nestlap.data.matrix import ModelMatrix, row_products
from nestlap.errors import ModelError, show

_SPARSE_FROM = 16  # dummy columns in one term; fewer are quicker dense


def expressions_of(text: str, frame: pd.DataFrame, scope: Mapping[str, Any]) -> dict[Variable, Expression]:
    """The distinct factors of a one-sided formula, bound but not evaluated."""
    variables = dict.fromkeys(variable for term in terms_of(text) for variable in term)
    return {variable: Expression(variable.code, frame, scope, term=True) for variable in variables}


class Encoder:
    """The columns of a one-sided formula, learnt on one frame and replayed on others.

    Formulaic parses the formula and supplies the transforms, the contrasts and the choice of full-rank
    codings. The columns are multiplied out here, so that a factor of many levels stays sparse.

    Parameters
    ----------
    text : str
        Such as ``"1 + x + C(f)"`` or ``"0 + z"``.
    frame : DataFrame
        Complete rows.
    functions : mapping, optional
        The caller's functions that the text names, and their options.

    Attributes
    ----------
    names : list of str
    columns : ModelMatrix
        The columns for `frame`.
    factors : dict
        The data's columns behind each term that consists of categorical factors alone.
    """

    def __init__(self, text: str, frame: pd.DataFrame, functions: Mapping[str, Any] | None = None) -> None:
        self._expressions = expressions_of(text, frame, functions or {})
        values = {variable: expression(frame) for variable, expression in self._expressions.items()}
        self._factors = {variable: learn(variable.name, value, frame) for variable, value in values.items()}
        read = {variable: self._factors[variable].read(value, frame) for variable, value in values.items()}
        for expression in self._expressions.values():
            require_replayable(expression, frame)
        spanning = frozenset(variable for variable, factor in self._factors.items() if factor.spans_intercept)
        for term in terms_of(text):
            cells = 2 ** len(spanning.intersection(term))
            limits.require_at_most(cells, limits.COEFFICIENTS, "cells in one term", "Use fewer interactions.")
        self._products = codings(terms_of(text), spanning)
        self.names = self._name_columns()
        self.columns = self._multiply(read, len(frame))
        self.factors = {
            ":".join(variable.name for variable in term): tuple(
                column for variable in term for column in self._expressions[variable].columns
            )
            for term in terms_of(text)
            if term and all(isinstance(self._factors[variable], Factor) for variable in term)
        }

    @cached_property
    def matrix(self) -> Floats:
        """The columns for the frame that it learnt from, dense."""
        return self.columns.toarray()

    def encode(self, frame: pd.DataFrame) -> Floats:
        """The columns for other complete rows, dense."""
        return self.replay(frame).toarray()

    def replay(self, frame: pd.DataFrame) -> ModelMatrix:
        """The columns for other complete rows."""
        if not len(frame):
            return ModelMatrix.join([np.zeros((0, len(self.names)))], 0)
        read = {v: self._factors[v].read(expression(frame), frame) for v, expression in self._expressions.items()}
        return self._multiply(read, len(frame))

    def _name_columns(self) -> list[str]:
        parts = [[self._factors[variable].names(reduced) for variable, reduced in term] for term in self._products]
        count = sum(prod(map(len, term)) for term in parts)
        limits.require_at_most(count, limits.COEFFICIENTS, "coefficients", TOO_MANY_COEFFICIENTS)
        names = [":".join(cell[::-1]) or "Intercept" for term in parts for cell in product(*term[::-1])]
        if len(set(names)) < count:
            twice = [name for name, times in Counter(names).items() if times > 1]
            raise ModelError(f"Two coefficients would be named {show(twice)}. Rename the column.")
        return names

    def _multiply(self, read: Mapping[Variable, Any], rows: int) -> ModelMatrix:
        blocks: list[Matrix] = []
        dense = 0
        for term in self._products:
            factors = [(self._factors[variable], read[variable], reduced) for variable, reduced in term]
            dummies = prod(len(factor.names(reduced)) for factor, _, reduced in factors if isinstance(factor, Factor))
            if dummies < _SPARSE_FROM:
                dense += prod(len(factor.names(reduced)) for factor, _, reduced in factors)
                limits.require_memory(32.0 * rows * dense, "The model matrix", "Use fewer coefficients or rows.")
            parts = [factor.columns(values, reduced, dummies >= _SPARSE_FROM) for factor, values, reduced in factors]
            blocks.append(reduce(row_products, parts) if parts else np.ones((rows, 1)))
        return ModelMatrix.join(blocks, rows)
