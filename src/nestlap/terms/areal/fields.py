"""The priors over regions: ICAR, BYM2 and the proper CAR."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import sparse

from nestlap.arrays import Floats
from nestlap.latent import Constraints, Precision
from nestlap.linalg import Structure
from nestlap.parameters import bounded, standard_deviation
from nestlap.terms.areal.regions import Regions
from nestlap.terms.pieces import ScaledStructure, one_hot, weighted_rows
from nestlap.terms.protocol import Context, Effects, Extension, Term, no_innovation


class Field(Term):
    """A term whose nodes give every region a value, through `at_regions`."""

    def __init__(self, name: str, regions: Regions, at_regions: sparse.csr_array, context: Context) -> None:
        self.name, self.regions, self.at_regions = name, regions, at_regions
        self.size, self.design = at_regions.shape[1], at_regions[regions.codes]
        self.parameters = (standard_deviation(f"{name}.sd", context.scale, context.typical),)
        self.notes = (f"{name}: {regions.description}.",)

    def effects(self) -> Effects:
        return Effects(self.regions.labels, self.at_regions)

    def extend(self, frame: pd.DataFrame) -> Callable[[Floats], Extension]:
        extension = no_innovation(self.at_regions[self.regions.locate(frame)])
        return lambda values: extension


class Intrinsic(Field):
    """ICAR. Each region has a node, centred within its component, and then come the components' levels.

    The largest component has no level, and an island's own node is its level.
    """

    def __init__(self, name: str, regions: Regions, context: Context) -> None:
        components, sizes, count = regions.components, regions.sizes, regions.size
        levelled = sizes > 1
        levelled[sizes.argmax()] = False
        levels = count + np.arange(levelled.sum())
        nodes = np.column_stack([np.arange(count), (count + np.cumsum(levelled) - 1)[components]])
        weights = np.column_stack([np.ones(count), levelled[components]])
        super().__init__(name, regions, weighted_rows(nodes, weights, count + len(levels)), context)

        rows, columns = regions.pattern
        self.pattern = (np.concatenate([rows, levels]), np.concatenate([columns, levels]))
        first, linked = np.unique(components, return_index=True)[1], np.flatnonzero(regions.degrees)
        sums = (np.ones(len(linked)), ((np.cumsum(sizes > 1) - 1)[components[linked]], linked))
        self.constraints = Constraints(sparse.csr_array(sums, shape=(len(levels) + 1, self.size)), first[sizes > 1])

        laplacian = np.concatenate([np.maximum(regions.degrees, 1.0), -np.ones(len(regions.later))])
        scales, log_det = _scaling(regions, laplacian, first[sizes > 1])
        entries = np.concatenate([laplacian * scales[components[rows]], np.ones(len(levels))])
        log_det += float((sizes - 1) @ np.log(scales))
        self.structure = ScaledStructure(entries, log_det, self.size - len(levels) - 1)

    def precision(self, values: Floats) -> Precision:
        return self.structure.precision(values[0])


def _scaling(regions: Regions, laplacian: Floats, anchors: np.ndarray) -> tuple[Floats, float]:
    """Each component's geometric mean variance under D − W, and the log-determinant where each sums to zero.

    With one region of each component tied down, the inverse K is a generalised inverse, which centring on both
    sides turns into the covariance. The tied determinant counts spanning trees, and lacks only a factor of n.
    """
    structure, components, sizes = Structure(regions.size, regions.pattern), regions.components, regions.sizes
    panels = structure.zeros()
    panels[structure.positions(*regions.pattern)] = laplacian
    panels[structure.diagonal[anchors]] += 1.0
    factor = structure.factor(panels)
    means = factor.solve(1 / sizes[components])
    variances = factor.inverse[structure.diagonal] - 2 * means + (np.bincount(components, means) / sizes)[components]
    logs = np.log(np.where(regions.degrees > 0, variances, 1.0))
    return np.exp(np.bincount(components, logs) / sizes), factor.log_det + float(np.log(sizes).sum())


class Convolution(Field):
    """BYM2: the nodes of an ICAR, then an independent one for each region.

    Kept apart, the two only rescale their own blocks of Q, so it stays well conditioned at either end of `mixing`.
    """

    def __init__(self, name: str, regions: Regions, context: Context) -> None:
        smooth = Intrinsic(name, regions, context)
        at_regions = sparse.hstack([smooth.at_regions, one_hot(np.arange(regions.size), regions.size)], format="csr")
        super().__init__(name, regions, at_regions, context)
        self.parameters += (bounded(f"{name}.mixing", 0.0, 1.0, 0.5),)
        (rows, columns), rough = smooth.pattern, np.arange(smooth.size, self.size)
        self.pattern, self.smooth = (np.concatenate([rows, rough]), np.concatenate([columns, rough])), smooth.structure
        if smooth.constraints:
            matrix, anchors = smooth.constraints
            matrix.resize(len(anchors), self.size)
            self.constraints = Constraints(matrix, anchors)
        self._unit_entries = np.concatenate([self.smooth.entries, np.ones(regions.size)])
        self._part = np.repeat([0, 1], [len(rows), regions.size])
        self._ranks = np.array([self.smooth.rank, regions.size])

    def precision(self, values: Floats) -> Precision:
        sd, mixing = values
        precisions = 1 / (sd**2 * np.array([mixing, 1 - mixing]))
        rates = np.array([[-2 / sd, -2 / sd], [-1 / mixing, 1 / (1 - mixing)]])  # of the logs of those precisions
        entries = self._unit_entries * precisions[self._part]
        log_det = self.smooth.log_det + self._ranks @ np.log(precisions)
        return Precision(entries, log_det, entries * rates.take(self._part, axis=1), rates @ self._ranks)


class Proper(Field):
    """CAR: Q = (D − rho W) / sd²."""

    def __init__(self, name: str, regions: Regions, context: Context) -> None:
        super().__init__(name, regions, one_hot(np.arange(regions.size), regions.size), context)
        self.parameters += (bounded(f"{name}.rho", 0.0, 1.0, 0.7),)
        self.pattern = regions.pattern
        self._degrees = np.concatenate([np.maximum(regions.degrees, 1.0), np.zeros(len(regions.later))])
        self._links = np.repeat([0.0, 1.0], [regions.size, len(regions.later)])
        self._structure = Structure(self.size, self.pattern)
        self._positions = self._structure.positions(*self.pattern)

    def precision(self, values: Floats) -> Precision:
        sd, rho = values
        unit, panels = self._degrees - rho * self._links, self._structure.zeros()
        panels[self._positions] = unit
        factor = self._structure.factor(panels)
        d_entries = np.array([-2 / sd**3 * unit, -self._links / sd**2])
        d_log_det = np.array([-2 * self.size / sd, -2 * factor.inverse[self._positions[self.size :]].sum()])
        return Precision(unit / sd**2, factor.log_det - 2 * self.size * np.log(sd), d_entries, d_log_det)
