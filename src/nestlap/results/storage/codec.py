"""Values as JSON and arrays, and back. Only the allow-list's constructors are ever called."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nestlap.errors import ModelError
from nestlap.results.storage.forms import FORMS, Unstorable

_NATIVE = {type(None), bool, int, str}
_TAGS = {form.kind: tag for tag, form in FORMS.items()}


def encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """A value as JSON, with its arrays appended to `arrays`. What JSON lacks is written ``{tag: [parts]}``."""
    kind = type(value)
    if kind in _NATIVE or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return value if _NATIVE.issuperset(map(type, value)) else [encode(each, arrays) for each in value]
    if kind is np.ndarray and not value.dtype.hasobject:
        arrays.append(value)
        return {"array": len(arrays) - 1}
    for parent in kind.__mro__:
        if tag := _TAGS.get(parent):
            return {tag: [encode(part, arrays) for part in FORMS[tag].split(value)]}
    raise Unstorable(value)


def decode(node: Any, arrays: Sequence[np.ndarray]) -> Any:
    """The value that `encode` wrote."""
    if isinstance(node, list):
        return node if _NATIVE.issuperset(map(type, node)) else [decode(each, arrays) for each in node]
    if not isinstance(node, dict):
        return node
    ((tag, parts),) = node.items()
    if tag == "array":
        return arrays[parts]
    if tag not in FORMS:
        raise ModelError(f"This file holds a {tag!r}, which this nestlap does not know. Upgrade nestlap.")
    return FORMS[tag].join(*decode(parts, arrays))


def is_storable(value: Any) -> bool:
    """Whether `encode` takes a value."""
    try:
        encode(value, [])
    except Unstorable:
        return False
    return True
