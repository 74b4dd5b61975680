"""All that defines a model, with nothing left in the caller's namespace."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from nestlap.arrays import Floats
from nestlap.data import as_frame
from nestlap.data.encoder import expressions_of
from nestlap.data.expressions import Expression
from nestlap.data.frames import select
from nestlap.data.grammar import terms_of
from nestlap.errors import ModelError
from nestlap.families import Family
from nestlap.families import family as choose_family
from nestlap.formula import expand_dot, latent_specs, parse, parse_one_sided
from nestlap.model.priors import checked_priors
from nestlap.model.response import per_row_argument, response_code
from nestlap.terms.grouped import Grouped
from nestlap.terms.protocol import TermSpec


@dataclass(frozen=True, eq=False)
class Recipe:
    """What `Model.from_recipe` needs to rebuild a model. Making one evaluates nothing.

    Attributes
    ----------
    formula : str
        As the user wrote it, for display. The fields below are what counts.
    data : DataFrame
        The columns that the model reads, for all the caller's rows and on the caller's index.
    family : Family
        Without its zero inflation.
    response : str
    offsets : tuple of str
        Python code, with columns in backticks.
    fixed : str
        In formulaic's grammar.
    specs : tuple of TermSpec
    trials, weights : str, ndarray or None
        Python code, or one number for each row of `data`.
    zero_inflation : str or None
    priors : dict
    maximum_likelihood : bool
    functions : dict
        The caller's functions and their options, under the dotted names that the formula uses.
    added : tuple of str
        A note for each companion that has joined `fixed` or `specs`.
    """

    formula: str
    data: pd.DataFrame
    family: Family
    response: str
    offsets: tuple[str, ...]
    fixed: str
    specs: tuple[TermSpec, ...]
    trials: str | Floats | None
    weights: str | Floats | None
    zero_inflation: str | None
    priors: Mapping[str, Any]
    maximum_likelihood: bool
    functions: Mapping[str, Any]
    added: tuple[str, ...] = ()

    def is_plain(self) -> bool:
        """Whether building the model evaluates nothing but columns, literals, arithmetic and known transforms."""
        specs, pending = [], list(self.specs)
        while pending:
            specs.append(spec := pending.pop())
            pending += [part for part in vars(spec).values() if isinstance(part, TermSpec)]
        try:
            bars = self.bound([spec.effects for spec in specs if isinstance(spec, Grouped)])
            return all(expression.plain for expression in self.expressions(specs) + bars)
        except ModelError:
            return False

    def expressions(self, specs: Sequence[TermSpec]) -> list[Expression]:
        """Every expression that the model evaluates, with these latent terms."""
        return [
            *self.bound(codes=[self.response]),
            *self.linear_expressions(),
            *self.bound(formulas=[text for spec in specs for text in spec.covariates]),
            *self.zero_expressions(),
            *self.bound(codes=[code for code in (self.trials, self.weights) if isinstance(code, str)]),
        ]

    def linear_expressions(self) -> list[Expression]:
        """Those of the fixed effects and the offsets."""
        return self.bound([self.fixed], self.offsets)

    def zero_expressions(self) -> list[Expression]:
        """Those of the zero-inflation formula."""
        if self.zero_inflation is None:
            return []
        formula = parse_one_sided(self.zero_inflation, "zero_inflation=")
        return self.bound([formula.fixed], formula.offsets)

    def term_columns(self, specs: Sequence[TermSpec]) -> list[str]:
        """The columns that some latent terms read."""
        covariates = self.bound(formulas=[text for spec in specs for text in spec.covariates])
        return list(dict.fromkeys([*(name for spec in specs for name in spec.index_columns), *columns_of(covariates)]))

    @property
    def response_columns(self) -> list[str]:
        """The columns that the response is computed from."""
        return columns_of(self.bound(codes=[self.response]))

    def bound(self, formulas: Iterable[str] = (), codes: Iterable[str] = ()) -> list[Expression]:
        """The expressions in some one-sided formulas and pieces of code, not yet evaluated."""
        factors = [each for text in formulas for each in expressions_of(text, self.data, self.functions).values()]
        return factors + [Expression(code, self.data, self.functions) for code in codes]


def columns_of(expressions: Iterable[Expression]) -> list[str]:
    """The columns that some expressions read."""
    return list(dict.fromkeys(name for expression in expressions for name in expression.columns))


def write_recipe(
    text: str,
    data: Any,
    family: str | Family,
    *,
    terms: Mapping[str, Any],
    trials: Any,
    weights: Any,
    zero_inflation: str | None,
    priors: Any,
    maximum_likelihood: bool,
    scope: Mapping[str, Any],
) -> Recipe:
    """Check the arguments of `fit`, and keep of the data and the scope only what the model uses."""
    formula, frame, chosen = parse(text), as_frame(data), choose_family(family)
    response, implied_trials = response_code(formula.response)
    if (implied_trials or trials is not None) and not chosen.takes_trials:
        raise ModelError(
            f"The {chosen.name} family takes no trials, by trials= or by cbind(). Use family='binomial', "
            "or for an exposure offset(log(exposure))."
        )
    if implied_trials and trials is not None:
        raise ModelError("cbind(successes, failures) gives the trials already. Leave out trials=.")
    recipe = Recipe(
        formula=text,
        data=frame,
        family=chosen,
        response=response,
        offsets=formula.offsets,
        fixed="1",
        specs=latent_specs(formula.latent, scope, **terms),
        trials=implied_trials or per_row_argument(trials, "trials", frame),
        weights=per_row_argument(weights, "weights", frame),
        zero_inflation=zero_inflation,
        priors=checked_priors(priors, maximum_likelihood),
        maximum_likelihood=maximum_likelihood,
        functions=scope,
    )
    expressions = recipe.expressions(recipe.specs)
    index = [name for spec in recipe.specs for name in spec.index_columns]
    taken = {*columns_of(expressions), *index}
    fixed = expand_dot(formula.fixed, (name for name in frame.columns if name not in taken))
    expressions += recipe.bound([fixed])
    if any(variable.code == response for term in terms_of(fixed) for variable in term):
        raise ModelError(f"The response {response.strip('`')!r} is on the right of the formula too. Remove it there.")
    return replace(
        recipe,
        data=select(frame, dict.fromkeys([*columns_of(expressions), *index])).set_axis(frame.index),
        fixed=fixed,
        functions={name: value for expression in expressions for name, value in expression.functions.items()},
    )
