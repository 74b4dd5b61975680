"""The terms of a one-sided formula, as formulaic reads and codes them."""

import keyword
import re
from functools import lru_cache
from typing import Any, NamedTuple

import pandas as pd
from formulaic import SimpleFormula
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Factor, Term

from nestlap import limits
from nestlap.errors import ModelError

_PARSER = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.NONE)
# Formulaic cannot parse a call on a column that has a name such as `yield`, so it is given a stand-in.
_KEYWORD = re.compile(rf"`({'|'.join(keyword.kwlist)})`")
_STAND_IN = re.compile(r"_keyword_([A-Za-z]+)_")


class Variable(NamedTuple):
    """One factor of a term: its name in coefficients, and its Python code, with columns in backticks."""

    name: str
    code: str

    @property
    def spelling(self) -> str:
        """The factor in the formula's grammar."""
        return quoted(self.name) if self.code == f"`{self.name}`" else f"{{{self.code}}}"


def quoted(name: str) -> str:
    """A column's name as a formula spells it, in backticks where it needs them."""
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`"


def unreadable(text: str, error: Exception) -> ModelError:
    """The error for text that a parser rejected."""
    reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    return ModelError(f"Cannot read {text.strip()!r:.200} as part of a formula: {reason}.")


@lru_cache(maxsize=256)
def terms_of(text: str) -> tuple[tuple[Variable, ...], ...]:
    """The terms of a one-sided formula in formulaic's order, each as its factors. The intercept has none."""
    try:
        tree = _PARSER.get_ast(_KEYWORD.sub(r"_keyword_\1_", text))
        _require_modest(tree)
        terms: Any = _PARSER.get_terms_from_ast(tree, context={}).root
    except ModelError:
        raise
    except Exception as error:  # malformed text reaches formulaic's parser and Python's, which raise many kinds
        raise unreadable(text, error) from error
    return tuple(sorted((_variables(term) for term in terms), key=len))


@lru_cache(maxsize=256)
def codings(
    terms: tuple[tuple[Variable, ...], ...], spanning: frozenset[Variable]
) -> tuple[tuple[tuple[Variable, bool], ...], ...]:
    """The products of factors that give each term full rank, with whether each factor loses a column there.

    `spanning` holds the factors whose columns add up to the intercept. Formulaic decides, on two stand-in rows.
    """
    if not spanning:
        return tuple(tuple((variable, False) for variable in term) for term in terms)
    keys = {variable: f"v{i}" for i, variable in enumerate(dict.fromkeys(sum(terms, ())))}
    variables = {key: variable for variable, key in keys.items()}
    rows = pd.DataFrame({key: pd.Categorical([0, 1]) if v in spanning else [0.0, 1.0] for v, key in keys.items()})
    one = [Factor("1", eval_method="literal")]
    formula = SimpleFormula([Term([Factor(keys[v], eval_method="lookup") for v in term] or one) for term in terms])
    structure: Any = formula.get_model_matrix(rows, output="numpy").model_spec.structure
    return tuple(
        tuple((variables[part.factor.expr], part.reduced) for part in product.factors)
        for term in structure
        for product in term.scoped_terms
    )


def _variables(term: Term) -> tuple[Variable, ...]:
    variables = []
    for factor in term.factors:
        if factor.eval_method is not Factor.EvalMethod.LITERAL:
            lookup = factor.eval_method is Factor.EvalMethod.LOOKUP
            name = _STAND_IN.sub(r"\1", factor.expr)
            variables.append(Variable(name, f"`{name}`" if lookup else _STAND_IN.sub(r"`\1`", factor.expr)))
        elif factor.expr != "1":
            raise ModelError(f"The term {term} has a number as a factor. Put arithmetic inside I(), as in I(2 * x).")
    return tuple(variables)


def _require_modest(tree: Any) -> None:
    """Bound the number of terms before they are expanded, and refuse a power that would do nothing."""
    nodes = [tree]
    for node in nodes:
        nodes.extend(node.args if isinstance(node, ASTNode) else ())
    counts: dict[int, int] = {}
    widths: dict[int, int] = {}
    for node in reversed(nodes):
        count = width = 1
        if isinstance(node, ASTNode):
            sizes, symbol = [counts[id(part)] for part in node.args], node.operator.symbol
            count = sum(sizes)
            width = (sum if symbol in (":", "*", "/", "in") else max)(widths[id(part)] for part in node.args)
            if symbol in (":", "*"):
                count = sizes[0] * sizes[1] + (count if symbol == "*" else 0)
            elif symbol in ("**", "^"):
                base, power = node.args
                if sizes[0] == 1:
                    raise ModelError(
                        f"In a formula, {base}{symbol}{power} crosses a term with itself, which leaves it as it is. "
                        f"For a power, write I({base}**{power})."
                    )
                count = sizes[0] ** min(int(str(power)), 64)
        limits.require_at_most(count, 4 * limits.COEFFICIENTS, "terms to expand", "Use fewer interactions.")
        limits.require_at_most(width, limits.FORMULA_DEPTH, "factors in one term", "Use fewer interactions.")
        counts[id(node)], widths[id(node)] = count, width
