"""The error and the warning that users see, and the wording that their messages share."""

import difflib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from itertools import islice
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_PACKAGE = str(Path(__file__).parent)
_HELD: ContextVar[list[str] | None] = ContextVar("held_warnings", default=None)


class ModelError(ValueError):
    """Input that cannot be fitted. The message names the cause and the remedy."""


class RowsError(ModelError):
    """A fault that lies in some rows alone, which the mask `rows` marks."""

    def __init__(self, message: str, rows: Any = None) -> None:
        super().__init__(message)
        self.rows = rows


class OptionError(ModelError, TypeError):
    """A keyword that a function does not take."""


class ModelWarning(UserWarning):
    """Something about a fit that its user should know."""


def warn(message: str) -> None:
    """Issue a `ModelWarning` that points at the user's own line."""
    if (held := _HELD.get()) is not None:
        held.append(message)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ModelWarning, stacklevel=level)


@contextmanager
def held_warnings() -> Iterator[list[str]]:
    """Collect this thread's warnings in place of issuing them. `warnings.catch_warnings` is not safe among threads."""
    held: list[str] = []
    token = _HELD.set(held)
    try:
        yield held
    finally:
        _HELD.reset(token)


def show(values: Iterable[object], most: int = 5) -> str:
    """The first few values, as they appear in a message."""
    first = list(islice(values, most + 1))
    words = [repr(str(value)) if isinstance(value, str) else str(value) for value in first[:most]]
    return ", ".join(words + ["..."] * (len(first) > most))


def unknown(what: str, given: object, valid: Iterable[str]) -> ModelError:
    """The error for a name that is not among the valid ones."""
    names = list(valid)
    nearest = difflib.get_close_matches(str(given), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return ModelError(f"Unknown {what} {given!r}.{hint} Choose from: {show(names, 40) or 'none'}.")


def lists_its_options(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a function answer a misspelled keyword with the valid ones."""
    valid = [name for name in inspect.signature(function).parameters if name != "self"]

    @wraps(function)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        for keyword in kwargs:
            if keyword not in valid:
                raise OptionError(*unknown("option", keyword, valid).args)
        return function(*args, **kwargs)

    return checked
