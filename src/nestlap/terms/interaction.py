"""Interactions of space and time (Knorr-Held 2000)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from nestlap.arrays import Floats
from nestlap.errors import ModelError, lists_its_options
from nestlap.terms.grouped import Grouped
from nestlap.terms.modifiers import Structured
from nestlap.terms.product import Copies, Margin, Product
from nestlap.terms.protocol import Companion, Context, Term, TermSpec


@dataclass(frozen=True)
class Interaction(Structured):
    """The product of a term over space and a term over time."""

    space: Structured | Grouped
    time: Structured | Grouped

    @property
    def kind(self) -> Literal["spatiotemporal"]:
        return "spatiotemporal"

    @property
    def keyword(self) -> str:
        factors = (self.space, self.time)
        return ":".join(f"iid({factor.label})" if isinstance(factor, Grouped) else factor.label for factor in factors)

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.space.index_columns, *self.time.index_columns)

    @property
    def label(self) -> str:
        multiplier = f"{self.by}:" if self.by else ""
        return self.name or multiplier + self.keyword + (f" | {self.group_var}" if self.group_var else "")

    def companions(self) -> Sequence[Companion]:
        found: list[Companion] = []
        for factor, other in ((self.space, self.time), (self.time, self.space)):
            if isinstance(factor, Structured) and factor.centred:
                reason = f"a main effect, since {self.label} sums to zero over {', '.join(factor.columns)}"
                found.append(Companion(self._main_effect(other), reason))
        return found

    def _main_effect(self, factor: Structured | Grouped) -> TermSpec:
        if isinstance(factor, Structured):
            return replace(factor, by=self.by, group_var=self.group_var)
        factors = (self.group_var, *factor.factors) if self.group_var else factor.factors
        return self.group_levels(*factors)

    def build_plain(self, context: Context) -> Term:
        single = SpaceTime(self, context)
        return Copies(self, self.group_var, single, context) if self.group_var else single


class SpaceTime(Product):
    """An interaction, built for one data set."""

    def __init__(self, spec: Interaction, context: Context) -> None:
        self.spec = spec
        super().__init__(spec.label, _margin(spec.space, context), _margin(spec.time, context), context)

    def refined(self, values: Floats, information: Floats) -> TermSpec | None:
        space_values, time_values = self.factor_values(values)
        scaled = information * values[0] ** 2  # the factors have unit scale
        space, time = self.left.term.refined(space_values, scaled), self.right.term.refined(time_values, scaled)
        if space is None and time is None:
            return None
        return replace(self.spec, space=_factor(space or self.spec.space), time=_factor(time or self.spec.time))


def _margin(factor: Structured | Grouped, context: Context) -> Margin:
    plain = factor.as_factor() if isinstance(factor, Structured) else factor
    return Margin(plain.build(context), factor.index_columns)


def iid(column: str) -> Grouped:
    """Independent effects of a column's values: an unstructured factor of an interaction.

    On its own it is the random intercept ``(1 | column)``.

    Parameters
    ----------
    column : str
    """
    if not isinstance(column, str):
        raise ModelError(f"iid takes the name of one column, and was given {column!r:.60}.")
    return Grouped((column,))


@lists_its_options
def spatiotemporal(
    space: TermSpec | str,
    time: TermSpec | str,
    *,
    name: str | None = None,
    group_var: str | None = None,
    by: str | None = None,
) -> Interaction:
    """An interaction whose covariance is sd² times the product of a spatial and a temporal one.

    It keeps the factors' other hyperparameters, such as a range or a rho. Where a factor sums to zero,
    the model also gets the other factor as a main effect.

    Parameters
    ----------
    space, time : term or str
        Such as ``spatial_icar("region", W)`` and ``temporal_rw1("year")``. A column's name stands for
        independent effects of its values.
    name : str, optional
        The term's name in results.
    group_var : str, optional
        A column whose groups each have an independent copy, on all the sites and times.
    by : str, optional
        A numeric column whose coefficient the term is.

    Examples
    --------
    >>> spatiotemporal("region", "year").label
    'iid(region):iid(year)'
    """
    first, second = _factor(space), _factor(time)
    if first.kind != second.kind and (first.kind == "temporal" or second.kind == "spatial"):
        first, second = second, first
    if set(first.index_columns) & set(second.index_columns):
        raise ModelError(f"{first.label} and {second.label} share a column. An interaction needs different ones.")
    return Interaction(first, second, name=name, group_var=group_var, by=by)


def _factor(given: object) -> Structured | Grouped:
    if isinstance(given, str):
        return iid(given)
    if isinstance(given, Grouped) and not given.covariates:
        return given
    if not isinstance(given, Structured) or isinstance(given, Interaction):
        shown = given.label if isinstance(given, TermSpec) else f"{given!r:.60}"
        raise ModelError(
            f"{shown} cannot be a factor of an interaction. Use an areal term, a GP, a temporal term, "
            "or a column's name for independent effects."
        )
    if given.name or given.group_var or given.by:
        raise ModelError(
            f"{given.label} is a factor of an interaction, so it takes no name=, group_var= or by=. "
            "Give them to spatiotemporal() instead."
        )
    return given
