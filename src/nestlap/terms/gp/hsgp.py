"""The field as a sum of sine waves: the Hilbert-space approximation of Solin and Särkkä (2020)."""

from functools import reduce
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from nestlap.arrays import Floats, Ints, Mask, Matrix
from nestlap.limits import require_memory
from nestlap.terms.gp.basis import BasisField
from nestlap.terms.gp.field import UnitPrecision
from nestlap.terms.gp.layout import Layout
from nestlap.terms.protocol import Context

if TYPE_CHECKING:
    from nestlap.terms.gp.spec import GaussianProcess


class WaveField(BasisField):
    """Independent coefficients of the waves that vanish at the edge of the buffer, up to one frequency."""

    oversampling, ranges_in_buffer, most_nodes, most_beyond_sites = 1.15, 1.1, 4000, 600
    most_products = 3e10

    def __init__(self, spec: "GaussianProcess", layout: Layout, context: Context) -> None:
        super().__init__(spec, layout, context)
        require_memory(
            8.0 * self.size * (4 * len(layout.codes) + 4 * self.size),
            f"{self.name} with about {self.size:,} waves at each of {len(layout.codes):,} rows",
            "Use approx='auto' or approx='spde'.",
        )
        self._widths = self.box.sides + 2 * self.buffer * self.box.length
        highest = np.pi * self.resolution / self.box.length
        self._frequencies = [np.pi / width * np.arange(1, 2 + highest * width / np.pi) for width in self._widths]
        squared = reduce(np.add.outer, [frequencies**2 for frequencies in self._frequencies])
        self._waves = np.nonzero(squared <= (1 + 1e-9) * max(highest**2, squared.min()))
        self._squared_frequency = np.tile(squared[self._waves], self.copies)
        self.size = len(self._squared_frequency)
        self.pattern, self.design = (np.arange(self.size), np.arange(self.size)), self.at_sites(layout.codes)
        self.describe(f"by a Hilbert basis of {self.size:,} waves")

    def first_guess(self) -> tuple[int, float]:
        return {1: 60, 2: 14, 3: 6}[len(self.box.sides)], 0.3

    def count(self, resolution: int, buffer: float) -> int:
        # The waves fill one orthant of an ellipsoid.
        dimensions = len(self.box.sides)
        orthant = (np.pi / 4) ** (dimensions / 2) / special.gamma(dimensions / 2 + 1)
        return self.copies * int(orthant * np.prod(resolution * (self.box.sides / self.box.length + 2 * buffer)))

    def basis(self, local: Floats, groups: Ints, wanted: Mask) -> Matrix:
        values = np.sqrt(np.prod(2 / self._widths)) * wanted[:, None]
        shifted = local.T + self.buffer * self.box.length
        for places, frequencies, waves in zip(shifted, self._frequencies, self._waves, strict=True):
            values = values * np.sin(np.outer(places, frequencies))[:, waves]
        design = np.zeros((len(groups), self.copies, values.shape[1]))
        design[np.arange(len(groups)), groups] = values
        return design.reshape(len(groups), self.size)

    def unit_precision(self, range_: float) -> UnitPrecision:
        spectrum, slopes = self.matern.spectrum(self._squared_frequency, len(self._widths), range_)
        return UnitPrecision(1 / spectrum, -np.log(spectrum).sum(), -slopes / spectrum, -slopes.sum())
