"""The areal terms as users state them."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from nestlap.errors import ModelError, lists_its_options
from nestlap.terms.areal.adjacency import Graph, as_graph
from nestlap.terms.areal.fields import Convolution, Field, Intrinsic, Proper
from nestlap.terms.areal.regions import Regions
from nestlap.terms.contrasts import with_fewer_constraints
from nestlap.terms.modifiers import Structured
from nestlap.terms.product import Copies
from nestlap.terms.protocol import Companion, Context, Term

_MOST_CONSTRAINTS = 12  # further components, the smallest ones, are centred by contrasts


@dataclass(frozen=True)
class Areal(Structured):
    """A term over the regions that a column names."""

    region: str
    graph: Graph

    def __post_init__(self) -> None:
        if not isinstance(self.region, str):
            raise ModelError(f"{self.keyword} takes the name of the column of regions first, not {self.region!r:.60}.")
        super().__post_init__()

    @property
    def kind(self) -> Literal["spatial"]:
        return "spatial"

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.region,)

    @property
    @abstractmethod
    def field(self) -> Callable[[str, Regions, Context], Field]:
        """The prior of one copy."""

    def companions(self) -> Sequence[Companion]:
        if not (self.centred and self.group_var):
            return super().companions()
        means = self.group_levels(self.group_var)
        return (*super().companions(), Companion(means, f"each group's mean, since {self.label} sums to zero in each"))

    def build_plain(self, context: Context) -> Term:
        others = None if context.left_out is None else context.left_out[self.region]
        field = self.field(self.label, Regions(self.graph, context.frame[self.region], others), context)
        single = with_fewer_constraints(field, _MOST_CONSTRAINTS)
        return Copies(self, self.group_var, single, context) if self.group_var else single


@dataclass(frozen=True)
class ICAR(Areal):
    """See `spatial_icar`."""

    keyword, field, centred = "icar", Intrinsic, True


@dataclass(frozen=True)
class BYM2(Areal):
    """See `spatial_bym2`."""

    keyword, field, centred = "bym2", Convolution, True


@dataclass(frozen=True)
class CAR(Areal):
    """See `spatial_car`."""

    keyword, field = "car", Proper


@lists_its_options
def spatial_icar(
    region: str, adjacency: Any, *, name: str | None = None, group_var: str | None = None, by: str | None = None
) -> ICAR:
    """The intrinsic autoregression, in which each region is near the mean of its neighbours.

    Each connected component is centred, and scaled so that the geometric mean of its variances is sd².
    Every component but the largest also has a level that is N(0, sd²), and an island is that level alone.

    Parameters
    ----------
    region : str
        The column of region labels. Regions of the graph that have no data are kept and predicted.
    adjacency : DataFrame, dict, libpysal W or Graph, networkx graph, or matrix
        Who neighbours whom. A DataFrame has two columns of neighbouring labels, or is square and labelled.
        A bare matrix needs region codes that count from 0 or from 1, or an ordered categorical.
    name : str, optional
        The term's name in results.
    group_var : str, optional
        A column whose groups each have an independent copy of the term.
    by : str, optional
        A numeric column whose coefficient the term is.
    """
    return ICAR(region, as_graph(adjacency), name=name, group_var=group_var, by=by)


@lists_its_options
def spatial_bym2(
    region: str, adjacency: Any, *, name: str | None = None, group_var: str | None = None, by: str | None = None
) -> BYM2:
    """A scaled ICAR plus independent noise, where `mixing` is the ICAR's share of the variance sd².

    Parameters
    ----------
    region, adjacency, name, group_var, by
        As in `spatial_icar`.
    """
    return BYM2(region, as_graph(adjacency), name=name, group_var=group_var, by=by)


@lists_its_options
def spatial_car(
    region: str, adjacency: Any, *, name: str | None = None, group_var: str | None = None, by: str | None = None
) -> CAR:
    """The proper autoregression with precision (D − rho W) / sd², where D counts each region's neighbours.

    Parameters
    ----------
    region, adjacency, name, group_var, by
        As in `spatial_icar`.
    """
    return CAR(region, as_graph(adjacency), name=name, group_var=group_var, by=by)
