"""The Gaussian process as users state it, and the choice of its representation."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

from nestlap.data.sites import checked_lonlat
from nestlap.errors import ModelError, lists_its_options, unknown
from nestlap.terms.gp.basis import Box
from nestlap.terms.gp.exact import ExactField
from nestlap.terms.gp.field import Field
from nestlap.terms.gp.hsgp import WaveField
from nestlap.terms.gp.layout import Layout
from nestlap.terms.gp.nngp import NeighbourField
from nestlap.terms.gp.spde import MeshField
from nestlap.terms.modifiers import Structured
from nestlap.terms.protocol import Context

_EXACT_SITES = 500
_EXACT_GROUPS = 50
_MESH_SITES = 3000


def _choose(spec: "GaussianProcess", layout: Layout, context: Context) -> Field:
    """Exact where that is quick, a mesh where it needs few nodes, and otherwise neighbours."""
    sizes = layout.group_sizes
    if sizes.max() <= _EXACT_SITES and len(sizes) <= _EXACT_GROUPS:
        return ExactField(spec, layout, context)
    if sizes.mean() >= _MESH_SITES and spec.nu >= 1 and Box.dimensions(layout) <= 2:
        return MeshField(spec, layout, context)
    return NeighbourField(spec, layout, context)


_REPRESENTATIONS: dict[str, Callable[["GaussianProcess", Layout, Context], Field]] = {
    "auto": _choose,
    "exact": ExactField,
    "nngp": NeighbourField,
    "spde": MeshField,
    "hsgp": WaveField,
}


@dataclass(frozen=True)
class GaussianProcess(Structured):
    """A Matérn field. See `spatial_gp`."""

    coordinates: tuple[str, ...]
    nu: float = 1.0
    approx: str = "auto"
    lonlat: bool | None = None
    neighbours: int | None = None
    resolution: int | None = None
    buffer: float | None = None

    @property
    def kind(self) -> Literal["spatial"]:
        return "spatial"

    @property
    def keyword(self) -> str:
        return "gp"

    @property
    def columns(self) -> tuple[str, ...]:
        return self.coordinates

    def build_plain(self, context: Context) -> Field:
        layout = Layout(context.frame, self.coordinates, self.lonlat, self.group_var)
        return _REPRESENTATIONS[self.approx](self, layout, context)


@lists_its_options
def spatial_gp(
    columns: str | Sequence[str],
    nu: float = 1,
    approx: str = "auto",
    lonlat: bool | None = None,
    *,
    neighbours: int | None = None,
    resolution: int | None = None,
    name: str | None = None,
    group_var: str | None = None,
    by: str | None = None,
) -> GaussianProcess:
    """A Gaussian process with a Matérn covariance, for data at points.

    Its hyperparameters are `sd`, and `range`, the distance at which the correlation is about 0.14.

    Parameters
    ----------
    columns : str or sequence of str
        One, two or three columns of coordinates, in the same units.
    nu : {0.5, 1, 1.5, 2.5}
        The smoothness. 0.5 is the exponential covariance.
    approx : {"auto", "exact", "nngp", "spde", "hsgp"}
        A dense matrix, nearest neighbours, a mesh or a Hilbert basis. The last two need ``nu >= 1``,
        and are refined until they resolve the fitted range. "auto" chooses by the size of the data.
    lonlat : bool, optional
        Whether the columns are degrees of longitude and latitude, so that distances are chords in
        kilometres. By default they are if they are named so and lie in range.
    neighbours : int, optional
        For "nngp", the number of neighbours. The default falls from 40 to 8 as the sites grow in number.
    resolution : int, optional
        For "spde" and "hsgp", the number of cells or half-waves along the data's longest side to start from.
    name : str, optional
        The term's name in results, ``gp(x, y)`` by default.
    group_var : str, optional
        A column whose groups each have an independent field, with one sd and one range.
    by : str, optional
        A numeric column whose coefficient varies as the field.
    """
    names = tuple(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else (columns,)
    if not (1 <= len(names) <= 3 and all(isinstance(each, str) for each in names) and len(set(names)) == len(names)):
        raise ModelError(
            "gp takes the names of one to three different coordinate columns, as in gp(x, y) or "
            f"spatial_gp(['x', 'y']), and was given {columns!r:.80}."
        )
    if isinstance(nu, bool) or not isinstance(nu, Real) or nu not in (0.5, 1, 1.5, 2.5):
        raise ModelError(
            f"nu must be 0.5, 1, 1.5 or 2.5, and was given {nu!r:.60}. "
            "The coordinates go in one list, as in spatial_gp(['x', 'y'], nu=1.5)."
        )
    if not isinstance(approx, str) or approx not in _REPRESENTATIONS:
        raise unknown("approx", approx, _REPRESENTATIONS)
    if nu < 1 and approx in ("spde", "hsgp"):
        raise ModelError(
            f"approx={approx!r} serves nu=1, 1.5 and 2.5: a field with nu=0.5 is too rough for a smooth basis. "
            "Use approx='nngp', 'exact' or 'auto'."
        )
    return GaussianProcess(
        tuple(map(str, names)),
        float(nu),
        approx,
        checked_lonlat(lonlat),
        _count("neighbours", neighbours, approx, ("nngp",)),
        _count("resolution", resolution, approx, ("spde", "hsgp")),
        name=name,
        group_var=group_var,
        by=by,
    )


def _count(option: str, value: int | None, approx: str, users: tuple[str, ...]) -> int | None:
    if value is None:
        return None
    if approx not in users:
        raise ModelError(f"{option}= belongs to approx={' or '.join(map(repr, users))}, and approx is {approx!r}.")
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ModelError(f"{option}= takes a positive whole number, and was given {value!r:.60}.")
    return int(value)
