"""Python expressions over columns, learnt on one frame and replayed on others."""

import ast
import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache, partial, reduce
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from nestlap.data.columns import holds_numbers, is_text, numeric, require_comparable, stripped, tidy
from nestlap.data.frames import absent, column_of
from nestlap.data.grammar import unreadable
from nestlap.data.transforms import KNOWN, OTHERS
from nestlap.errors import ModelError, unknown

_STRING_OR_BACKTICKS = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")
_PLAIN_NODES = (
    *(ast.Constant, ast.List, ast.Tuple, ast.Dict, ast.Load, ast.Compare, ast.cmpop, ast.UnaryOp, ast.unaryop),
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.BitAnd, ast.BitOr),
)
# Python's keywords that have no use in a formula, and so can only be columns.
_RESERVED = re.compile(
    _STRING_OR_BACKTICKS.pattern
    + r"|(?<![\w.])(yield|class|from|return|pass|break|global|import|raise|try|with|as|del|def|lambda(?![\w\s,]*:))"
    + r"(?![\w.])"
)
_LABEL_TAKERS = ("C", "isin", "np.isin")


def with_keywords_quoted(code: str) -> str:
    """Python code with backticks around the columns, such as `yield`, whose names Python reserves."""
    return _RESERVED.sub(lambda found: f"`{found[3]}`" if found[3] else found[0], code)


class Code:
    """Python code in which backticks quote the names of columns."""

    def __init__(self, text: str) -> None:
        self._quoted: dict[str, str] = {}
        try:
            self.tree = ast.parse(_STRING_OR_BACKTICKS.sub(self._stand_in, text).strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise unreadable(text, error) from error

    def _stand_in(self, found: re.Match[str]) -> str:
        if found[1]:
            return found[1]
        key = f"_quoted_{len(self._quoted)}_"
        self._quoted[key] = found[2]
        return f" {key} "

    def name(self, node: ast.AST) -> str | None:
        """The plain, dotted or backticked name that a node is, if it is one."""
        if isinstance(node, ast.Attribute):
            return (base := self.name(node.value)) and f"{base}.{node.attr}"
        return self._quoted.get(node.id, node.id) if isinstance(node, ast.Name) else None

    def is_quoted(self, node: ast.AST) -> bool:
        """Whether a node is a name in backticks."""
        return isinstance(node, ast.Name) and node.id in self._quoted

    def text(self, node: ast.AST) -> str:
        """The code of one node, with its backticks back."""
        return re.sub(r"_quoted_\d+_", lambda key: f"`{self._quoted.get(key[0])}`", ast.unparse(node))


class Expression:
    """An expression whose names are settled: each is a column, a function or an option to one.

    Nothing is evaluated until it is called on a frame. Its first call fixes how text columns are read
    and what transforms such as `scale` remember.

    Parameters
    ----------
    text : str
    frame : DataFrame
        The frame whose columns it may name.
    scope : mapping
        Where functions and their options are found.
    term : bool
        Whether it is a factor of a term, where a lone column of text may be labels or numbers.
        Otherwise such a column is passed on as it is.

    Attributes
    ----------
    text : str
        As messages quote it.
    columns : tuple of str
        The columns that it reads.
    functions : dict
        What it takes from `scope`, by dotted name.
    plain : bool
        Whether it holds only columns, literals, arithmetic and known transforms.
    """

    def __init__(self, text: str, frame: pd.DataFrame, scope: Mapping[str, Any], *, term: bool = False) -> None:
        binder = _Binder(Code(text), frame, scope)
        name = binder.code.name(binder.code.tree)
        self.text = name or text
        try:
            self._source = ast.unparse(binder.visit(binder.code.tree))
        except RecursionError as error:
            raise unreadable(text, error) from error
        self._reads, self._calls, self._compared = binder.reads, binder.calls, binder.compared
        self.columns = tuple(dict.fromkeys(name for name, _ in self._reads.values()))
        self.functions, self.plain = binder.functions, binder.plain
        self._alone = self._source in self._reads
        if self._alone and not term:
            self._reads[self._source] = self.columns[0], True
        self._as_numbers: dict[str, bool] = {}
        self._states: dict[str, dict[str, Any]] = {key: {} for key in self._calls}

    def __call__(self, frame: pd.DataFrame) -> Any:
        """The value on complete rows."""
        values: dict[str, Any] = {key: self._read(key, frame) for key in self._reads}
        if self._alone:
            return values[self._source]
        for key, name in self._calls.items():
            value = self.functions[name] if name in self.functions else _built_in(name)
            stateful = getattr(value, "__is_stateful_transform__", False)
            values[key] = partial(value, _state=self._states[key]) if stateful else value
        try:
            with np.errstate(all="ignore"):
                return eval(_compiled(self._source), {**_ARITHMETIC, **values})
        except Exception as error:  # the user's own code may raise anything
            raise ModelError(f"Cannot evaluate {self.text}: {str(error).rstrip('.')}.") from error

    def _read(self, key: str, frame: pd.DataFrame) -> pd.Series:
        name, as_labels = self._reads[key]
        column = tidy(column_of(frame, name))
        if key not in self._as_numbers:
            if key in self._compared:
                require_comparable(stripped(column), self._compared[key])
            text = is_text(column) and not as_labels
            self._as_numbers[key] = holds_numbers(column, alone=self._alone) if text else column.dtype.kind in "fiub"
        if column.dtype.kind in "fiu":  # narrow types would overflow in arithmetic
            wide = np.float64 if column.dtype.kind == "f" else np.int64
            return column if column.dtype == wide else column.astype(wide)
        if self._as_numbers[key] and column.dtype.kind != "b" and not as_labels:
            return pd.Series(numeric(column), index=column.index, name=name)
        return stripped(column)


class _Binder(ast.NodeTransformer):
    """Gives each name in an expression a key of its own, so that a column and a function may share a name."""

    def __init__(self, code: Code, frame: pd.DataFrame, scope: Mapping[str, Any]) -> None:
        self.code, self.frame, self.scope = code, frame, scope
        self.reads: dict[str, tuple[str, bool]] = {}
        self.calls: dict[str, str] = {}
        self.compared: dict[str, str] = {}
        self.functions: dict[str, Any] = {}
        self.plain = True
        self.in_option = self.as_labels = False

    def within(self, node: ast.expr, *, option: bool = False, labels: bool = False) -> ast.expr:
        before = self.in_option, self.as_labels
        self.in_option = self.in_option or option
        self.as_labels = labels and isinstance(node, ast.Name | ast.Attribute)
        node = self.visit(node)
        self.in_option, self.as_labels = before
        return node

    def generic_visit(self, node: ast.AST) -> ast.AST:
        self.plain &= isinstance(node, _PLAIN_NODES)
        return super().generic_visit(node)

    def visit_Name(self, node: ast.Name | ast.Attribute) -> ast.expr:
        name = self.code.name(node) or ""
        if column := self.column(name):
            return self.read(column)
        root = name.partition(".")[0]
        if isinstance(node, ast.Attribute) and (not name or (self.column(root) and name not in KNOWN)):
            self.plain = False
            return ast.Attribute(self.within(node.value, labels=True), node.attr, ast.Load())
        value = None if self.code.is_quoted(node) else self.find(name, called=False)
        in_module = "." in name and isinstance(self.scope.get(root, OTHERS.get(root)), ModuleType)
        fixed = name not in self.functions or (name in self.scope and "." in name) or in_module
        is_data = isinstance(value, pd.Series | pd.DataFrame) or (
            isinstance(value, np.ndarray | list) and np.shape(value)[:1] == (len(self.frame),)
        )
        if value is None or is_data or not (fixed or self.in_option):
            error = absent(name, self.frame)
            if root in self.scope:
                error = ModelError(f"{error} The variable {root!r} is not used: data come only from the frame.")
            raise error
        return self.refer(name)

    visit_Attribute = visit_Name

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name = self.code.name(node.func) or ""
        if name == "Q" and len(node.args) == 1 and isinstance(node.args[0], ast.Constant):
            return self.read(column_of(self.frame, str(node.args[0].value)).name)  # type: ignore[arg-type]
        method = "." in name and self.column(name.partition(".")[0]) and name not in KNOWN
        if not name or method:
            self.plain, function = False, self.visit(node.func)
        elif callable(self.find(name, called=True)):
            function = self.refer(name)
        elif name in ("factor", "as.factor"):
            raise ModelError(f"Write C(...) in place of {name}(...).")
        else:
            raise unknown("function", name, [known for known in KNOWN if "." not in known][::-1])
        before = len(self.reads)
        arguments = [
            self.within(argument, option=bool(i or method), labels=name in _LABEL_TAKERS)
            for i, argument in enumerate(node.args)
        ]
        self.plain &= name not in _LABEL_TAKERS[1:] or len(self.reads) <= before + 1  # isin(a, b) reads all of b
        self.plain &= all(word.arg and not word.arg.startswith("_") for word in node.keywords)
        keywords = [ast.keyword(word.arg, self.within(word.value, option=True)) for word in node.keywords]
        return ast.Call(function, arguments, keywords)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        parts = [node.left, *node.comparators]
        labels = [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
        parts = [self.within(part, labels=bool(labels)) for part in parts]
        self.compared |= {part.id: label for part in parts for label in labels if isinstance(part, ast.Name)}
        return ast.Compare(parts[0], node.ops, parts[1:])

    def visit_List(self, node: ast.List | ast.Tuple) -> ast.AST:
        # A list of columns or of matrices could be broadcast to any size.
        before = len(self.reads)
        self.generic_visit(node)
        inner = [each for part in node.elts if isinstance(part, ast.List | ast.Tuple) for each in part.elts]
        self.plain &= len(self.reads) == before and not any(isinstance(each, ast.List | ast.Tuple) for each in inner)
        return node

    visit_Tuple = visit_List

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        if isinstance(node.op, ast.BitXor):
            raise ModelError(f"In {self.code.text(node)}, ^ is not a power. Write **, as in I(x**2).")
        self.plain &= isinstance(node.op, _PLAIN_NODES)
        left, right = self.visit(node.left), self.visit(node.right)
        if isinstance(node.op, ast.Pow):  # in floats, since integers would overflow or grow without bound
            return ast.Call(ast.Name("_power"), [left, right], [])
        if isinstance(node.op, ast.Add | ast.Sub):
            right = ast.Call(ast.Name("_count"), [right], [])
        if isinstance(node.op, ast.Mult | ast.Mod):  # on text or a list, these could fill the memory
            left, right = (ast.Call(ast.Name("_number"), [side], []) for side in (left, right))
        return ast.BinOp(left, node.op, right)

    def column(self, name: str) -> str | None:
        if name in self.frame.columns:
            return name
        # Python's parser normalises identifiers, which turns the micro sign into the Greek letter.
        return next((c for c in self.frame.columns if unicodedata.normalize("NFKC", str(c)) == name), None)

    def read(self, column: str) -> ast.expr:
        key = f"_column_{len(self.reads)}"
        self.reads[key] = column, self.as_labels
        return ast.Name(key)

    def refer(self, name: str) -> ast.expr:
        key = f"_value_{len(self.calls)}"
        self.calls[key] = name
        return ast.Name(key)

    def find(self, name: str, *, called: bool) -> Any:
        """What a name that is no column stands for, or None. A known one yields only to the user's own."""
        own = self.scope[name] if name in self.scope else _follow(name, self.scope)
        if name in KNOWN:
            rival = isinstance(own, FunctionType) and not own.__module__.startswith(("formulaic", "patsy", "numpy"))
            option = not called and self.in_option and own is not None and not callable(own) and "." not in name
            if not (rival or option):
                return KNOWN[name] if called or not callable(KNOWN[name]) or self.in_option else None
        if own is None:
            self.plain = False
            return _follow(name, OTHERS)
        self.functions[name] = own
        self.plain &= not called and _is_literal(own)
        return own


def _follow(name: str, names: Mapping[str, Any]) -> Any:
    root, *path = name.split(".")
    return reduce(lambda value, part: getattr(value, part, None), path, names.get(root))


def _built_in(name: str) -> Any:
    return KNOWN[name] if name in KNOWN else _follow(name, OTHERS)


def _is_literal(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    return isinstance(value, str | int | float | np.number) or (isinstance(value, np.ndarray) and value.dtype != object)


def _count(value: Any) -> Any:
    """Booleans as integers, so that True + True is 2."""
    return value.astype(np.int64) if getattr(value, "dtype", None) == np.bool_ else value


def _number(value: Any) -> Any:
    if isinstance(value, str | bytes | list | tuple) or getattr(value, "dtype", np.dtype(float)).kind in "OSU":
        raise TypeError("* and % take numbers, not text or lists")
    return value


_ARITHMETIC = {"_power": np.float_power, "_count": _count, "_number": _number}


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<formula>", "eval")
