"""The model: a recipe, built on its observed rows."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from nestlap import limits
from nestlap.arrays import Floats
from nestlap.data import Encoder, as_frame
from nestlap.errors import ModelError, held_warnings, show
from nestlap.families import Cloglog, Family, Identity, Log, Observations, ZeroInflated
from nestlap.formula import parse_one_sided
from nestlap.model.companions import require_distinct, warn_of_fixed_and_grouped, with_companions
from nestlap.model.fixed import FixedEffects
from nestlap.model.linear import LinearPart
from nestlap.model.placed import Placed
from nestlap.model.priors import with_priors
from nestlap.model.recipe import Recipe, columns_of, write_recipe
from nestlap.model.response import Response
from nestlap.model.rows import observed_rows
from nestlap.parameters import Parameter
from nestlap.terms.coarse_to_fine import CoarseToFine
from nestlap.terms.protocol import Context, Term, TermSpec


class Model:
    """A checked model. It takes the arguments of `fit`, and `scope` for the formula's functions and term options.

    Attributes
    ----------
    recipe : Recipe
    formula, response_name : str
    family : Family
        With its zero inflation.
    data : DataFrame
        A copy of the caller's rows and columns. A model from a recipe has only those in `columns`.
    columns : tuple of str
        The columns that the model reads.
    observed : ndarray of bool
        The rows of `data` that are in the likelihood.
    frame : DataFrame
        Those rows of `columns`, on a range index.
    response : Response
    linear : LinearPart
    zero : LinearPart or None
        The fixed effects and offsets of the mean, and of the zero inflation.
    fixed : FixedEffects
    user_offset, offset : ndarray
        The formula's offset, and that plus X @ fixed.centre.
    likelihood : Rows
    scale : float
        The scale of the predictor.
    specs : tuple of TermSpec
        The latent terms, with their companions last.
    notes : tuple of str
        For the report.
    """

    def __init__(
        self,
        formula: str,
        data: Any,
        family: str | Family = "gaussian",
        *,
        temporal: Any = None,
        spatial: Any = None,
        latent: Any = None,
        trials: Any = None,
        weights: Any = None,
        zero_inflation: str | None = None,
        priors: Mapping[str, Any] | None = None,
        maximum_likelihood: bool = False,
        scope: Mapping[str, Any] | None = None,
    ) -> None:
        self.data = pd.DataFrame(as_frame(data), copy=True)
        recipe = write_recipe(
            formula,
            self.data,
            family,
            terms={"spatial": spatial, "temporal": temporal, "latent": latent},
            trials=trials,
            weights=weights,
            zero_inflation=zero_inflation,
            priors=priors,
            maximum_likelihood=maximum_likelihood,
            scope={} if scope is None else scope,
        )
        self._build(recipe, add_companions=True)

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self:
        """The model that a recipe came from, without its warnings. See `Recipe.is_plain` before trusting one."""
        model = cls.__new__(cls)
        model.data = recipe.data
        with held_warnings():
            model._build(recipe, add_companions=False)
            _ = model.parameters
        return model

    def _build(self, recipe: Recipe, *, add_companions: bool) -> None:
        limits.require_at_most(len(recipe.specs), limits.HYPERPARAMETERS, "latent terms", "Use fewer terms.")
        require_distinct(recipe.specs)
        self.formula, self.columns = recipe.formula, tuple(recipe.data.columns)
        self.family = recipe.family if recipe.zero_inflation is None else ZeroInflated(recipe.family)
        self.observed, rows, trials, frequencies = observed_rows(recipe)
        self.frame, weights = rows.reset_index(drop=True), trials * frequencies
        self.response = Response(recipe.response, rows, trials, recipe.family, recipe.functions)
        self.response_name, y = self.response.name, self.response.values
        self.family.check(y, None if recipe.trials is None else trials, self.response_name)

        def learn(fixed: str, offsets: Sequence[str] = recipe.offsets) -> LinearPart:
            return LinearPart(fixed, offsets, rows, weights, recipe.functions)

        self.recipe, self.linear = (
            with_companions(recipe, rows, weights, learn) if add_companions else (recipe, learn(recipe.fixed))
        )
        self.specs, self.user_offset = self.recipe.specs, self.linear.offset
        warn_of_fixed_and_grouped(self.specs, self.linear)
        if isinstance(self.family.link, Log | Cloglog):
            self.linear.warn_of_raw_exposure(rows, frequencies * y, frequencies)
        observations, self.zero = Observations(y, trials, frequencies), None
        if recipe.zero_inflation is not None:
            formula = parse_one_sided(recipe.zero_inflation, "zero_inflation=")
            self.zero = learn(formula.fixed, formula.offsets)
            observations = replace(
                observations, zero_design=self.zero.span.matrix.toarray(), zero_offset=self.zero.offset
            )
        self._set_priors(observations, weights)
        self.notes = (*self.response.notes, *self._notes_on_aliasing(), *self.recipe.added)

    def _set_priors(self, observations: Observations, weights: Floats) -> None:
        recipe, span, given = self.recipe, self.linear.span, frozenset(self.recipe.priors)
        if dropped := given.intersection(self.linear.aliased):
            raise ModelError(f"priors= names {show(sorted(dropped))}, which the other columns span. Drop one of them.")
        self.scale, level = self.family.scales(observations, self.user_offset)
        typical = 1.0
        if isinstance(self.family.link, Identity):
            working = self.family.working_response(observations) - self.user_offset
            self._require_variation(working)
            typical = max(span.unexplained(working), 1e-6 * self.scale)
        elif not self.family.discrete and observations.y.all():
            self._require_variation(self.family.link.forward(observations.y) - self.user_offset)
        self.fixed = FixedEffects(self.linear, self.scale, level, recipe.priors, recipe.maximum_likelihood)
        self.offset = self.user_offset + span.matrix @ self.fixed.centre
        self.likelihood = self.family.bind(
            observations, self.scale, typical, self.zero.names if self.zero else (), given
        )
        self._context = Context(
            self.frame,
            weights,
            self.scale,
            typical,
            span.contains,
            recipe.maximum_likelihood,
            given,
            fixed_values={name: prior for name, prior in recipe.priors.items() if isinstance(prior, float)},
            functions=recipe.functions,
            left_out=None if self.observed.all() else recipe.data[~self.observed],
        )

    def _require_variation(self, working: Floats) -> None:
        if np.ptp(working) <= 1e-14 * np.abs(working).max():
            raise ModelError(
                f"The response {self.response_name!r}{', less the offset,' if self.recipe.offsets else ''} is "
                f"constant, so the {self.family.name} family has no variation to fit. Check the column and the rows."
            )

    def _notes_on_aliasing(self) -> list[str]:
        aliased = self.linear.aliased + [f"zero_inflation.{name}" for name in (self.zero.aliased if self.zero else ())]
        return [f"Dropped {show(aliased, 20)}: empty, or aliased with earlier columns."] if aliased else []

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        """The latent terms, built. A coarse-to-fine model has none."""
        if any(isinstance(spec, CoarseToFine) for spec in self.specs):
            return ()
        terms: list[Term] = []
        for spec in self.specs:
            terms.append(self._build_term(spec))
            limits.require_at_most(sum(term.size for term in terms), limits.NODES, "latent nodes", "Use coarser terms.")
        return tuple(terms)

    def _build_term(self, spec: TermSpec) -> Term:
        try:
            return spec.build(self._context)
        except ModelError:
            # If a covariate is at fault, its own error names the rows by the caller's labels.
            for text in spec.covariates:
                Encoder(text, self.frame.set_axis(self.data.index[self.observed]), self.recipe.functions)
            raise

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """Each term's hyperparameters in order and then the likelihood's, with `priors=` applied."""
        defaults = [parameter for part in (*self.terms, self.likelihood) for parameter in part.parameters]  # type: ignore[attr-defined]
        return with_priors(defaults, self.recipe.priors, self.fixed.names)

    @cached_property
    def population_columns(self) -> frozenset[str]:
        """The columns that a prediction reads even with ``effects="none"``."""
        smooths = self.recipe.term_columns([spec for spec in self.specs if spec.kind == "smooth"])
        return frozenset([*smooths, *columns_of(self.recipe.linear_expressions() + self.recipe.zero_expressions())])

    def place(self, newdata: Any = None) -> Placed:
        """Other rows as this model sees them, or by default all the caller's own."""
        return Placed(self, newdata)

    def with_specs(self, specs: Sequence[TermSpec]) -> Self:
        """This model with other terms over the same columns, such as finer ones."""
        model = copy.copy(self)
        model.specs, model.recipe = tuple(specs), replace(self.recipe, specs=tuple(specs))
        model.__dict__.pop("parameters", None)
        if "terms" in self.__dict__:
            built = {id(spec): term for spec, term in zip(self.specs, self.terms, strict=False)}
            model.terms = tuple(built.get(id(spec)) or model._build_term(spec) for spec in specs)
        return model
