"""The decorator of every compiled loop."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core import event

_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract"},
    "no_cfunc_wrapper": True,
}


class _FirstCompilation(event.Listener):
    """Says once why the first fit is slow. Loading from the cache raises no such event."""

    said = False

    def on_start(self, event: Any) -> None:
        if not self.said and event.data["dispatcher"].py_func.__module__.startswith("nestlap."):
            self.said = True
            print("nestlap is compiling its numerical loops. Later runs reuse them.", file=sys.stderr)

    def on_end(self, event: Any) -> None:
        pass


event.register("numba:compile", _FirstCompilation())


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function on first use, to run without Python's lock and with its sums in any order."""
    compiled = numba.njit(function, **_OPTIONS)
    with suppress(RuntimeError):  # with nowhere to write a cache, each process compiles for itself
        compiled.enable_caching()
    return compiled
