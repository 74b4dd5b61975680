"""Latent terms, from calls in a formula and from the arguments of `fit`, as specifications."""

import ast
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from nestlap.data.expressions import Code
from nestlap.errors import ModelError, show, unknown
from nestlap.terms.areal import spatial_bym2, spatial_car, spatial_icar
from nestlap.terms.coarse_to_fine import spatial_cf
from nestlap.terms.gp import spatial_gp
from nestlap.terms.interaction import iid, spatiotemporal
from nestlap.terms.protocol import TermSpec
from nestlap.terms.temporal import smooth, temporal_ar1, temporal_ou, temporal_rw1, temporal_rw2

Constructor = Callable[..., TermSpec]

# A constructor's first parameter is a column. If it is named `columns`, it takes all the positional arguments.
TERMS: dict[str, Constructor] = {
    "rw1": temporal_rw1,
    "rw2": temporal_rw2,
    "ar1": temporal_ar1,
    "ou": temporal_ou,
    "icar": spatial_icar,
    "bym2": spatial_bym2,
    "car": spatial_car,
    "gp": spatial_gp,
    "cf": spatial_cf,
    "s": smooth,
    "iid": iid,
}
_AREAL: dict[str, Constructor] = {
    "icar": spatial_icar,
    "bym2": spatial_bym2,
    "car_proper": spatial_car,
    "car": spatial_car,
}
_AREAL_USAGE = "spatial(region) in the formula goes with spatial={'type': 'icar', 'adjacency': W}"


class Latent(NamedTuple):
    """One call such as ``rw1(t)``, or two that interact, and the covariate that multiplies them."""

    calls: tuple[str, ...]
    by: str | None


def latent_specs(
    written: Iterable[TermSpec | Latent], scope: Mapping[str, Any], *, spatial: Any, temporal: Any, latent: Any
) -> tuple[TermSpec, ...]:
    """A model's latent terms, in the order formula, `spatial`, `temporal`, `latent`."""
    areal = spatial if isinstance(spatial, Mapping) else None
    written = list(written)
    specs = [term if isinstance(term, TermSpec) else _build(term, scope, areal) for term in written]
    calls = [call for term in written if isinstance(term, Latent) for call in term.calls]
    if areal is not None and not any(call.startswith("spatial(") for call in calls):
        raise ModelError(f"A dict for spatial= needs the column of regions: {_AREAL_USAGE}.")
    arguments = {"spatial": spatial if areal is None else None, "temporal": temporal, "latent": latent}
    for argument, given in arguments.items():
        for spec in [] if given is None else given if isinstance(given, list | tuple) else [given]:
            if not isinstance(spec, TermSpec):
                raise ModelError(
                    f"{argument}= takes a term or a list of terms, such as temporal_rw1('year') or "
                    f"spatial_gp(['x', 'y']), not {spec!r:.60}."
                )
            specs.append(spec)
    return tuple(specs)


def _build(term: Latent, scope: Mapping[str, Any], areal: Mapping[str, Any] | None) -> TermSpec:
    by = {"by": term.by} if term.by else {}
    if len(term.calls) == 1:
        return _call(term.calls[0], scope, areal, by)
    first, second = (_call(text, scope, areal, {}) for text in term.calls)
    return spatiotemporal(first, second, **by)


def _call(text: str, scope: Mapping[str, Any], areal: Mapping[str, Any] | None, given: dict[str, Any]) -> TermSpec:
    code = Code(text)
    call = code.tree
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise ModelError(f"Cannot read {text}. A latent term is one call, such as rw1(t).")
    if call.func.id == "spatial":
        constructor, given = _areal_constructor(areal), {**(areal or {}), **given}
        del given["type"]
    else:
        constructor = TERMS[call.func.id]
    signature = inspect.signature(constructor)
    first = next(iter(signature.parameters))
    keywords = {str(word.arg): word.value for word in call.keywords}
    for option in [*keywords, *given]:
        if option not in signature.parameters:
            raise unknown(f"option of {call.func.id}", option, list(signature.parameters)[1:])
    positional = call.args
    listed = len(positional) == 1 and isinstance(positional[0], ast.List | ast.Tuple)
    if first == "columns" and positional and not listed:
        positional = [ast.List(positional)]
    try:
        arguments = signature.bind(*positional, **keywords, **given).arguments
    except TypeError as error:
        problem = str(error).rpartition("bind() ")[2]
        raise ModelError(f"Cannot read {text}: {problem}. It takes {show(signature.parameters, 20)}.") from error
    for option, node in arguments.items():
        if option in given:
            continue
        if option == "by" and isinstance(node, ast.Call):
            arguments[option] = code.text(node)
        elif option == "columns" and isinstance(node, ast.List | ast.Tuple):
            arguments[option] = [_column(part, code, text) for part in node.elts]
        elif option == first or (option in ("group_var", "by") and code.text(node) != "None"):
            arguments[option] = _column(node, code, text)
        else:
            arguments[option] = _option(node, code, text, scope)
    return constructor(**arguments)


def _areal_constructor(areal: Mapping[str, Any] | None) -> Constructor:
    if areal is None or "type" not in areal:
        raise ModelError(f"{_AREAL_USAGE}.")
    if not isinstance(areal["type"], str) or areal["type"] not in _AREAL:
        raise unknown("spatial type", areal["type"], _AREAL)
    return _AREAL[areal["type"]]


def _column(node: ast.expr, code: Code, text: str) -> str:
    name = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else code.name(node)
    if not name:
        raise ModelError(
            f"In {text}, {code.text(node)} must be the name of a column. Compute it as a column first; "
            "give options by name, and groups as group_var=."
        )
    return name


def _option(node: ast.expr, code: Code, text: str, scope: Mapping[str, Any]) -> Any:
    if sum(isinstance(part, ast.Pow | ast.LShift) for part in ast.walk(node)) > 1:  # 9**9**9 would take hours
        raise ModelError(f"In {text}, {code.text(node)} has several powers. Compute it first, and give its name.")
    try:
        return eval(code.text(node), {"np": np, "pi": np.pi}, scope)
    except NameError as error:
        raise ModelError(
            f"In {text}, {error.name!r} is not defined where the model is fitted. Define it there, or quote it if "
            "it is a word."
        ) from error
    except Exception as error:  # the user's own code may raise anything
        raise ModelError(f"In {text}, cannot evaluate {code.text(node)}: {error!r}.") from error
