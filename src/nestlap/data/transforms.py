"""The functions that every formula may call. Each treats rows one by one, or remembers what it learnt."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS

from nestlap import limits


@dataclass(frozen=True)
class Categories:
    """What `C(...)` gives: values to be coded as a factor, with formulaic's contrasts."""

    data: Any
    contrasts: Any = None
    levels: Iterable[Any] | None = None


def _bounded(transform: Callable[..., Any]) -> Callable[..., Any]:
    """A basis that refuses a size past the limits, before it builds anything."""
    signature = inspect.signature(transform)

    @wraps(transform)
    def bounded(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind_partial(*args, **kwargs).arguments
        columns = given.get("df") or np.size(given.get("knots", ()))
        limits.require_at_most(int(given.get("degree", 0)), limits.DEGREE, "degrees in a basis", "Use a smooth, s(x).")
        limits.require_at_most(columns, limits.SPLINE_COLUMNS, "columns in a spline", "Use a smooth, s(x).")
        return transform(*args, **kwargs)

    return bounded


_ELEMENTWISE = (
    *("log", "log2", "log10", "log1p", "exp", "exp2", "expm1", "sqrt", "cbrt", "square", "power", "abs", "sign"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2", "sinh", "cosh", "tanh", "arcsinh", "hypot"),
    *("floor", "ceil", "round", "minimum", "maximum", "clip", "where", "isin", "radians", "pi"),
)
_FORMULAIC = ("I", "center", "scale", "standardize", "Treatment", "Sum", "Helmert", "Diff", "Poly")
_BASES = ("poly", "bs", "cc", "cr", "cs")
_CONTRASTS = ("treatment", "SAS", "sum", "helmert", "diff", "poly", "custom")

KNOWN: dict[str, Any] = {
    **{prefix + name: getattr(np, name) for name in _ELEMENTWISE for prefix in ("", "np.", "numpy.")},
    **{name: TRANSFORMS[name] for name in _FORMULAIC},
    **{name: _bounded(TRANSFORMS[name]) for name in _BASES},
    **{f"contr.{name}": getattr(TRANSFORMS["contr"], name) for name in _CONTRASTS},
    "np.e": np.e,
    "C": Categories,
}

# Names that need no import, but that are not known to be safe or to treat rows one by one.
OTHERS: dict[str, Any] = {"np": np, "int": int, "float": float, "str": str, "bool": bool, "len": len, "range": range}
