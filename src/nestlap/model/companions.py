"""How a model's terms stand together: the effects that constraints remove, and terms that clash."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd

from nestlap.arrays import Floats
from nestlap.data import Encoder, Levels
from nestlap.data.grammar import Variable, terms_of
from nestlap.data.matrix import ModelMatrix
from nestlap.errors import ModelError, warn
from nestlap.model.linear import LinearPart
from nestlap.model.recipe import Recipe
from nestlap.model.span import Span
from nestlap.terms.grouped import Grouped
from nestlap.terms.protocol import TermSpec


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
    """The recipe with the companions that it lacks, after its own terms, and its fixed effects as `learn` builds them."""
    fixed, specs, added, linear = recipe.fixed, list(recipe.specs), list(recipe.added), learn(recipe.fixed)
    for spec in specs:  # the list grows, so that companions bring their own
        for wanted, reason in spec.companions():
            if isinstance(wanted, str):
                if not all(map(linear.span.contains, Encoder(f"0 + {wanted}", frame, recipe.functions).matrix.T)):
                    fixed += f" + {wanted}"
                    linear = learn(fixed)
                    added.append(f"Added the fixed effect {wanted}: {reason}.")
            elif lacking := _lacking(wanted, specs, recipe, linear, frame, weights):
                specs.append(lacking)
                added.append(f"Added {lacking if isinstance(lacking, Grouped) else lacking.label}: {reason}.")
    return replace(recipe, fixed=fixed, specs=tuple(specs), added=tuple(added)), linear


def _lacking(
    wanted: TermSpec, specs: list[TermSpec], recipe: Recipe, linear: LinearPart, frame: pd.DataFrame, weights: Floats
) -> TermSpec | None:
    """The part of a companion that no latent term or fixed effect provides."""
    alike = [spec for spec in specs if spec.kind == wanted.kind and {*spec.index_columns} == {*wanted.index_columns}]
    levels = Levels(frame[list(wanted.index_columns)])
    # Fixed effects that span one generic combination of the levels span them all.
    probe = np.random.default_rng(0).normal(size=levels.size)[levels.codes]

    def columns(text: str) -> Floats:
        return Encoder(text, frame, recipe.functions).matrix

    if not isinstance(wanted, Grouped):
        multiplier = columns(f"0 + {wanted.covariates[0]}")[:, 0] if wanted.covariates else 1.0
        latent = any(spec.covariates == wanted.covariates for spec in alike)
        return None if latent or linear.span.contains(probe * multiplier) else wanted
    bars = [columns(spec.effects) for spec in alike if isinstance(spec, Grouped)]
    random = Span(ModelMatrix.join(bars, len(frame)), weights)
    terms = terms_of(wanted.effects)
    absent = [
        term
        for term in terms
        if not all(random.contains(each) or linear.span.contains(probe * each) for each in columns(_spell([term])).T)
    ]
    if not absent:
        return None
    return wanted if len(absent) == len(terms) else replace(wanted, effects=_spell(absent))


def _spell(terms: Sequence[tuple[Variable, ...]]) -> str:
    slopes = [":".join(variable.spelling for variable in term) for term in terms if term]
    return " + ".join(["1" if () in terms else "0", *slopes])
