"""The specification of a coarse-to-fine field, which `nestlap.multiscale` fits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn

import numpy as np

from nestlap.data.sites import checked_lonlat
from nestlap.errors import ModelError, lists_its_options
from nestlap.terms.protocol import Context, TermSpec


@dataclass(frozen=True)
class CoarseToFine(TermSpec):
    """A spatial field that is a sum of layers, from broad to narrow. See `spatial_cf`."""

    columns: tuple[str, ...]
    lonlat: bool | None = None
    name: str | None = None

    @property
    def label(self) -> str:
        return self.name or f"cf({', '.join(self.columns)})"

    @property
    def kind(self) -> Literal["spatial"]:
        return "spatial"

    @property
    def index_columns(self) -> tuple[str, ...]:
        return self.columns

    def build(self, context: Context) -> NoReturn:
        raise ModelError(
            f"{self.label} has a fitter of its own, which takes fixed effects and an offset but no other latent term. "
            f"Use gp({', '.join(self.columns)}) in its place, which combines with every term."
        )


@lists_its_options
def spatial_cf(columns: Sequence[str], lonlat: bool | None = None, name: str | None = None) -> CoarseToFine:
    """A coarse-to-fine field: a fast map of large point data, split into broad, medium and local patterns.

    Parameters
    ----------
    columns : sequence of str
        The two columns of coordinates.
    lonlat : bool, optional
        Whether they are longitude and latitude in degrees, as for `spatial_gp`.
    name : str, optional
        The term's name in results, ``cf(x, y)`` by default.
    """
    names = tuple(columns) if isinstance(columns, Sequence | np.ndarray) and not isinstance(columns, str) else ()
    if len(names) != 2 or not all(isinstance(column, str) for column in names) or names[0] == names[1]:
        raise ModelError(
            f"cf takes the names of two different coordinate columns, as in cf(x, y) or spatial_cf(['x', 'y']), "
            f"and was given {columns!r}. For another number of coordinates use gp."
        )
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise ModelError(f"name must be some text, and was given {name!r}.")
    return CoarseToFine(tuple(map(str, names)), checked_lonlat(lonlat), name)
