"""How a model's terms stand together: the effects that constraints remove, and terms that clash."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from nestlap.arrays import Floats
from nestlap.data import Encoder, Levels
from nestlap.data.grammar import Variable, terms_of
from nestlap.data.matrix import ModelMatrix
from nestlap.data.times import TimeAxis
from nestlap.errors import ModelError, warn
from nestlap.model.linear import LinearPart
from nestlap.model.recipe import Recipe
from nestlap.model.span import Span
from nestlap.terms.grouped import Grouped
from nestlap.terms.protocol import TermSpec
from nestlap.terms.temporal.slopes import GroupLines


def require_distinct(specs: Sequence[TermSpec]) -> None:
    """Refuse two terms of one name, unless they are bars with different columns."""
    for first, second in combinations(specs, 2):
        if not (isinstance(first, Grouped) and isinstance(second, Grouped)):
            if first.label == second.label:
                raise ModelError(f"The model has two terms named {first.label}. Remove one, or give it another name=.")
        elif set(first.factors) == set(second.factors):
            own = terms_of(second.effects)
            if shared := [term for term in own if term in terms_of(first.effects)]:
                rest = replace(second, effects=_spell([term for term in own if term not in shared]))
                remedy = f"Write {first} + {rest}" if len(shared) < len(own) else "Remove one"
                what = "an intercept" if () in shared else _spell(shared).removeprefix("0 + ")
                raise ModelError(f"{first} and {second} both give {first.label} {what}. {remedy}.")


def warn_of_fixed_and_grouped(specs: Sequence[TermSpec], linear: LinearPart) -> None:
    """Warn of a random intercept whose groups have fixed effects too."""
    for spec in specs:
        if isinstance(spec, Grouped) and () in terms_of(spec.effects):
            for name, columns in linear.encoder.factors.items():
                if set(columns) == set(spec.factors):
                    warn(
                        f"{spec.label} is both the fixed effect {name} and the grouped term {spec}. The fixed effect "
                        "leaves nothing for the random intercept to explain, so keep one of them."
                    )


def with_companions(
    recipe: Recipe, frame: pd.DataFrame, weights: Floats, learn: Callable[[str], LinearPart]
) -> tuple[Recipe, LinearPart]:
    """The recipe with the companions that it lacks, and its fixed effects as `learn` builds them."""
    fixed, specs, added, linear = recipe.fixed, list(recipe.specs), list(recipe.added), learn(recipe.fixed)
    for spec in specs:  # the list grows, so that companions bring their own
        for wanted, reason in spec.companions():
            if isinstance(wanted, str):
                if not all(map(linear.span.contains, Encoder(f"0 + {wanted}", frame, recipe.functions).matrix.T)):
                    fixed += f" + {wanted}"
                    linear = learn(fixed)
                    added.append(f"Added the fixed effect {wanted}: {reason}.")
            elif lacking := _Coverage(specs, linear.span, frame, weights, recipe.functions).lacking(wanted):
                specs.append(lacking)
                added.append(f"Added {lacking if isinstance(lacking, Grouped) else lacking.label}: {reason}.")
    return replace(recipe, fixed=fixed, specs=tuple(specs), added=tuple(added)), linear


class _Coverage:
    """Which effects a model's fixed effects and latent terms provide already."""

    def __init__(
        self, specs: Sequence[TermSpec], span: Span, frame: pd.DataFrame, weights: Floats, functions: Mapping[str, Any]
    ) -> None:
        self.specs, self.span, self.frame, self.weights, self.functions = specs, span, frame, weights, functions

    def lacking(self, wanted: TermSpec) -> TermSpec | None:
        """The part of a companion that is not provided."""
        if isinstance(wanted, Grouped):
            return self._lacking_columns(wanted)
        for spec in self.specs:
            same_place = set(spec.index_columns) == set(wanted.index_columns)
            if same_place and (spec.kind, spec.covariates) == (wanted.kind, wanted.covariates):
                return None
        multiplier = self._columns(wanted, f"0 + {wanted.covariates[0]}")[:, 0] if wanted.covariates else 1.0
        return None if self.span.contains(self._probe(wanted.index_columns) * multiplier) else wanted

    def _lacking_columns(self, wanted: Grouped) -> Grouped | None:
        bars = [spec for spec in self.specs if isinstance(spec, Grouped) and set(spec.factors) == set(wanted.factors)]
        provided, probe, absent = [self._columns(bar, bar.effects) for bar in bars], self._probe(wanted.factors), []
        for term in terms_of(wanted.effects):
            columns = self._columns(wanted, _spell([term]))
            random = Span(ModelMatrix.join(provided, len(self.frame)), self.weights)
            if not all(random.contains(column) or self.span.contains(probe * column) for column in columns.T):
                absent.append(term)
            provided.append(columns)
        return replace(wanted, effects=_spell(absent)) if absent else None

    def _columns(self, spec: TermSpec, text: str) -> Floats:
        frame = self.frame
        if isinstance(spec, GroupLines):
            frame = frame.copy(deep=False)
            frame[spec.time] = TimeAxis(frame[spec.time]).values
        return Encoder(text, frame, self.functions).matrix

    def _probe(self, columns: Sequence[str]) -> Floats:
        """A generic combination of the levels' indicators. Columns that span it span them all."""
        levels = Levels(self.frame[list(columns)])
        return np.random.default_rng(0).normal(size=levels.size)[levels.codes]


def _spell(terms: Sequence[tuple[Variable, ...]]) -> str:
    slopes = [":".join(variable.spelling for variable in term) for term in terms if term]
    return " + ".join(["1" if () in terms else "0", *slopes])
