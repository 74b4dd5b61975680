"""The error and the warning that users see, and the wording that their messages share."""

import difflib
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from pathlib import Path

_PACKAGE = str(Path(__file__).parent)
_HELD: ContextVar[list[str] | None] = ContextVar("held_warnings", default=None)


class ModelError(ValueError):
    """Input that cannot be fitted. The message names the cause and the remedy."""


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
