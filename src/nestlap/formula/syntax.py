"""Split a formula into its parts, on formulaic's tokens. Nothing is evaluated here."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize

from nestlap import limits
from nestlap.data import quoted
from nestlap.data.expressions import Code, with_keywords_quoted
from nestlap.data.grammar import terms_of, unreadable
from nestlap.errors import ModelError
from nestlap.formula.latent import TERMS, Latent
from nestlap.terms.grouped import Grouped

_CALL = re.compile(r"(\w+)\(")


class Formula(NamedTuple):
    """The parts of a formula.

    Attributes
    ----------
    response : str
        Python code, with columns in backticks. It is empty in a one-sided formula.
    fixed : str
        The fixed effects, in formulaic's grammar.
    offsets : tuple of str
        Python code.
    latent : tuple
        The bars, and the other latent terms with their options still as text, in the order written.
    """

    response: str
    fixed: str
    offsets: tuple[str, ...]
    latent: tuple[Grouped | Latent, ...]


class _Token(NamedTuple):
    kind: str
    text: str
    depth: int

    @property
    def spelling(self) -> str:
        if self.kind == "name":
            return quoted(self.text)
        return f"{{{self.text}}}" if self.kind == "braces" else self.text

    @property
    def function(self) -> str | None:
        """The function that it calls, if that is `offset` or a latent term."""
        call = _CALL.match(self.text) if self.kind == "python" else None
        return call[1] if call and (call[1] in TERMS or call[1] in ("offset", "spatial")) else None


def parse(text: str) -> Formula:
    """The parts of a formula such as ``"y ~ x + (1 | g)"``."""
    formula = _parse(_checked(text, "The formula", "y ~ x + (1 | g)"))
    if not formula.response:
        raise ModelError(f"The formula {text!r:.200} has no response. Write it as 'y ~ x'.")
    return formula


def parse_one_sided(text: str, argument: str) -> Formula:
    """The fixed effects and offsets of a formula such as ``"~ x"``, given as `argument`."""
    formula = _parse(_checked(text, argument, "~ 1"))
    if formula.response or formula.latent:
        raise ModelError(f"{argument} takes only fixed effects and offsets, as in '~ 1 + x', not {text!r:.200}.")
    return formula


def expand_dot(fixed: str, unused: Iterable[str]) -> str:
    """The fixed effects with ``.`` spelled out as the columns that the model does not otherwise use."""
    if " ." not in fixed:
        return fixed
    columns = f"({' + '.join(map(quoted, unused)) or '1'})"
    return " ".join(columns if token[:2] == ("value", ".") else token.spelling for token in _tokens(fixed))


def _checked(text: object, what: str, example: str) -> str:
    if not isinstance(text, str):
        raise ModelError(f"{what} must be text such as {example!r}, not {text!r:.60}.")
    limits.require_at_most(len(text), limits.FORMULA_LENGTH, "characters in its formula", "Shorten the names.")
    depth = max(accumulate((char in "([{") - (char in ")]}") for char in text), default=0)
    limits.require_at_most(depth, limits.FORMULA_DEPTH, "nested brackets", "Compute the expression as a column.")
    return text


@lru_cache(maxsize=256)
def _parse(text: str) -> Formula:
    *left, right = _split(_tokens(text), "~")
    if len(left) > 1:
        raise ModelError(f"A formula has one ~, and {text!r:.200} has {len(left)}.")
    fixed, offsets, latent = "1", [], list[Grouped | Latent]()
    for sign, term in _summands(right, text):
        if not any(token.function or token[:2] == ("operator", "|") for token in term):
            fixed += f" {sign} {_spell(term)}"
        elif sign == "-":
            raise ModelError(f"{_spell(term)} cannot be subtracted. Leave it out, or write offset(-x) for an offset.")
        elif len(term) == 1 and term[0].function == "offset":
            offsets.append(_offset(term[0].text))
        elif any(token[:2] == ("operator", "|") for token in term):
            latent += _bars(term)
        else:
            latent.append(_latent(term))
    return Formula(_response(left[0]) if left and left[0] else "", fixed, tuple(offsets), tuple(latent))


def _tokens(text: str) -> list[_Token]:
    """Formulaic's tokens, with runs of operators taken apart, and the depth of brackets around each."""
    tokens, depth = [], 0
    try:
        for token in tokenize(text):
            kind, word = token.kind.value if token.kind else "", token.token
            if kind == "python" and text[token.source_start or 0] == "{":
                kind = "braces"
            if kind in ("python", "braces"):
                word = with_keywords_quoted(word)
            depth -= kind == "context" and word in ")]"
            words = re.findall(r"\*\*|^in$|.", word) if kind == "operator" else [word]
            tokens += [_Token(kind, "%in%" if (kind, part) == ("operator", "in") else part, depth) for part in words]
            if depth < 0:
                break
            depth += kind == "context" and word in "(["
    except FormulaicError as error:
        raise unreadable(text, error) from error
    if depth:
        raise ModelError(f"The brackets in {text!r:.200} do not match.")
    return tokens


def _spell(tokens: Iterable[_Token]) -> str:
    return " ".join(token.spelling for token in tokens)


def _split(tokens: Sequence[_Token], symbol: str, depth: int = 0) -> list[list[_Token]]:
    parts: list[list[_Token]] = [[]]
    for token in tokens:
        if token == ("operator", symbol, depth):
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def _summands(tokens: Sequence[_Token], text: str) -> Iterator[tuple[str, list[_Token]]]:
    negative, term = False, list[_Token]()
    for token in tokens:
        if token not in (("operator", "+", 0), ("operator", "-", 0)):
            term.append(token)
            continue
        if term:
            yield "-" if negative else "+", term
            negative, term = False, []
        negative ^= token.text == "-"
    if not term:
        raise ModelError(f"The formula {text!r:.200} ends where a term should be. For an intercept alone, write 1.")
    yield "-" if negative else "+", term


def _response(tokens: Sequence[_Token]) -> str:
    if len(tokens) > 1 or tokens[0].kind not in ("name", "python", "braces"):
        raise ModelError(
            f"The response must be one column or call, not {_spell(tokens)!r:.200}. Put arithmetic inside I(), a name "
            "with spaces in backticks, and binomial counts as cbind(successes, failures)."
        )
    return f"`{tokens[0].text}`" if tokens[0].kind == "name" else tokens[0].text


def _offset(text: str) -> str:
    code = Code(text)
    call = code.tree
    if not (isinstance(call, ast.Call) and code.name(call.func) and len(call.args) == 1 and not call.keywords):
        raise ModelError(f"{text} must hold one expression, as in offset(log(exposure)).")
    return code.text(call.args[0])


def _bars(tokens: Sequence[_Token]) -> list[Grouped]:
    inside = tokens[1:-1]
    sides = _split(inside, "|", depth=1)
    enclosed = tokens[0].text == "(" and all(token.depth for token in inside)
    if not (enclosed and len(sides) in (2, 3) and sides[0] and sides[-1] and not any(sides[1:-1])):
        raise ModelError(
            f"Cannot read {_spell(tokens)!r:.200} as a grouped term. Each is a term of its own in brackets, "
            "as in y ~ x + (1 + x | g)."
        )
    if any(token.function for token in inside):
        raise ModelError(
            f"{_spell(tokens)} holds an offset or a latent term. Write that as a term of its own; for one copy in "
            "each group, use group_var=, as in ar1(t, group_var=g)."
        )
    groupings = terms_of(f"0 + {_spell(sides[-1])}")
    if not groupings or not all(term and all(v.code == f"`{v.name}`" for v in term) for term in groupings):
        raise ModelError(
            f"The groups in {_spell(tokens)} must be columns, as in (1 | g), (1 | a:b) or (1 | a/b). "
            "Numbers are taken as labels there."
        )
    effects = _spell(sides[0])
    terms_of(effects)
    return [Grouped(tuple(variable.name for variable in term), effects, len(sides) == 2) for term in groupings]


def _latent(tokens: Sequence[_Token]) -> Latent:
    factors = _split(tokens, ":")
    calls = [factor[0].text for factor in factors if len(factor) == 1 and factor[0].function not in (None, "offset")]
    others = [factor[0] for factor in factors if len(factor) == 1 and not factor[0].function]
    simple = len(calls) + len(others) == len(factors) and all(t.kind in ("name", "python", "braces") for t in others)
    if not simple or len(calls) > 2:
        raise ModelError(
            f"Cannot read {_spell(tokens)!r:.200}. An offset stands alone. A latent term stands alone, or is joined "
            "by : to a covariate, as in z:rw1(t), or to one other, as in icar(region, W):rw1(t)."
        )
    by = others[0].text if len(others) == 1 and others[0].kind == "name" else ":".join(t.spelling for t in others)
    return Latent(tuple(calls), by or None)
