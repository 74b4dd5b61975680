"""What every representation of a Matérn field shares: its parameters, its listing, and kriging."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from nestlap.arrays import Floats, Ints, Mask, Matrix
from nestlap.data.sites import SAME_SITE
from nestlap.latent import Precision
from nestlap.parameters import length, standard_deviation
from nestlap.terms.gp.kriging import error_root
from nestlap.terms.gp.layout import Layout, Places
from nestlap.terms.gp.matern import Matern
from nestlap.terms.gp.neighbours import Neighbourhoods
from nestlap.terms.pieces import one_hot, weighted_rows
from nestlap.terms.protocol import Context, Effects, Extension, Term, no_innovation

if TYPE_CHECKING:
    from nestlap.terms.gp.spec import GaussianProcess


class UnitPrecision(NamedTuple):
    """Q for a field of unit variance, with its derivatives by log κ."""

    entries: Floats
    log_det: float
    d_entries: Floats
    d_log_det: float


class Field(Term):
    """A Matérn field. Unless a subclass says otherwise, its nodes are its values at the distinct sites."""

    kriging_neighbours = (24, 6)  # the nearest, and those from each coarser scale

    def __init__(self, spec: "GaussianProcess", layout: Layout, context: Context) -> None:
        self.spec, self.layout, self.matern = spec, layout, Matern(spec.nu)
        self.name, self.size = spec.label, len(layout.sites.groups)
        self.parameters = (
            standard_deviation(f"{self.name}.sd", context.scale, context.typical),
            length(f"{self.name}.range", layout.nearest, layout.diameter),
        )
        self.subjects = layout.levels.codes if layout.levels else None

    @abstractmethod
    def unit_precision(self, range_: float) -> UnitPrecision:
        """Q at an sd of one."""

    def precision(self, values: Floats) -> Precision:
        sd, range_ = values
        unit = self.unit_precision(range_)
        entries = unit.entries / sd**2
        return Precision(
            entries,
            unit.log_det - 2 * self.size * np.log(sd),
            np.stack([-2 / sd * entries, -1 / (range_ * sd**2) * unit.d_entries]),
            np.array([-2 * self.size / sd, -unit.d_log_det / range_]),
        )

    def describe(self, method: str) -> None:
        """Note the representation for the report."""
        units = "; its range is in kilometres" if self.layout.coordinates.lonlat else ""
        self.notes = (f"{self.name} is a Matérn field with nu={self.spec.nu:g}, {method}{units}.",)

    @cached_property
    def support(self) -> Neighbourhoods:
        """The places from which others are kriged."""
        return Neighbourhoods(self.layout.sites, self.layout.coordinates.extent)

    def read(self, places: Places) -> tuple[Mask, Matrix]:
        """Which places the nodes determine, and a design for all that is zero at the others."""
        nodes = self.support.match(places, 4 * SAME_SITE)[:, None]
        return nodes[:, 0] >= 0, weighted_rows(nodes, (nodes >= 0).astype(float), self.size)

    def kriging(self, targets: Places) -> Callable[[float], tuple[Matrix, Floats]]:
        """The function from the range to the targets' weights on the support, and the variance that they leave."""
        neighbours, points = self.support.around(targets, *self.kriging_neighbours), self.support.places.points

        def krige(range_: float) -> tuple[Matrix, Floats]:
            found = self.matern.conditionals(targets.points, points, neighbours, range_, derivatives=False)
            return weighted_rows(neighbours, found.weights, len(points)), found.variance

        return krige

    def onto_nodes(self, weights: Matrix) -> Matrix:
        """Weights on the support, as a design on the nodes."""
        return weights

    def effects(self) -> Effects:
        labels, order = self.layout.listing
        return Effects(labels, self.at_sites(order))

    def at_sites(self, sites: Ints) -> Matrix:
        """The design for these entries of the layout's sites."""
        return one_hot(sites, self.size)

    def extend(self, frame: pd.DataFrame) -> Callable[[Floats], Extension]:
        places = self.layout.place(frame)
        known, direct = self.read(places)
        if known.all():
            return lambda values: no_innovation(direct)
        targets = places.take(np.flatnonzero(~known))
        krige = self.kriging(targets)
        scatter = one_hot(np.flatnonzero(~known), len(known)).T.tocsr()

        def extension(values: Floats) -> Extension:
            sd, range_ = values
            weights, variance = krige(range_)

            def root() -> LinearOperator:
                support, extent = self.support.places, self.layout.coordinates.extent
                return aslinearoperator(sd * scatter) @ error_root(
                    self.matern, range_, targets, support, weights, extent
                )

            design = self.onto_nodes(weights)
            return Extension(direct + scatter @ design if known.any() else design, scatter @ (sd**2 * variance), root)

        return extension
