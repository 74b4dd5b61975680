"""The functions that every formula may call. Each treats rows one by one, or remembers what it learnt."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS


@dataclass(frozen=True)
class Categories:
    """What `C(...)` gives: values to be coded as a factor, with formulaic's contrasts."""

    data: Any
    contrasts: Any = None
    levels: Iterable[Any] | None = None


_ELEMENTWISE = (
    *("log", "log2", "log10", "log1p", "exp", "exp2", "expm1", "sqrt", "cbrt", "square", "power", "abs", "sign"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2", "sinh", "cosh", "tanh", "arcsinh", "hypot"),
    *("floor", "ceil", "round", "minimum", "maximum", "clip", "where", "isin", "radians", "pi"),
)
_FORMULAIC = (
    *("I", "center", "scale", "standardize", "poly", "bs", "cc", "cr", "cs"),
    *("Treatment", "Sum", "Helmert", "Diff", "Poly"),
)
_CONTRASTS = ("treatment", "SAS", "sum", "helmert", "diff", "poly", "custom")

KNOWN: dict[str, Any] = {
    **{prefix + name: getattr(np, name) for name in _ELEMENTWISE for prefix in ("", "np.", "numpy.")},
    **{name: TRANSFORMS[name] for name in _FORMULAIC},
    **{f"contr.{name}": getattr(TRANSFORMS["contr"], name) for name in _CONTRASTS},
    "np.e": np.e,
    "C": Categories,
}

# Names that need no import, but that are not known to be safe or to treat rows one by one.
OTHERS: dict[str, Any] = {"np": np, "int": int, "float": float, "str": str, "bool": bool, "len": len, "range": range}
