"""The field as a spline on a graded rectangular mesh, with the sparse precision of its SPDE.

A Matérn field solves (κ² − Δ)^(α/2) u = white noise, with α = ν + dimensions / 2 (Lindgren, Rue and
Lindström 2011). Here Q is a polynomial in the finite-element Laplacians of the mesh's axes. Its
coefficients are fitted to the Matérn spectrum, which serves fractional α and cancels most of the
mesh's own error. The axes' eigenvalues give the log-determinant with no factorisation.
"""

from functools import reduce
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from scipy import linalg, sparse

from nestlap.arrays import Floats, Ints, Mask, Matrix
from nestlap.errors import ModelError
from nestlap.limits import require_memory
from nestlap.terms.gp.basis import BasisField, Box, steps
from nestlap.terms.gp.field import UnitPrecision
from nestlap.terms.gp.layout import Layout
from nestlap.terms.gp.matern import Matern
from nestlap.terms.pieces import weighted_rows
from nestlap.terms.protocol import Context

if TYPE_CHECKING:
    from nestlap.terms.gp.spec import GaussianProcess

_GROWTH = 1.6  # from one cell of the buffer to the next
_LONGEST = 2e4  # range, in cells
_NEWTON_STEPS = 100
_BYTES_PER_NODE = 4000


class Stencil:
    """The polynomial in the axes' Laplacians that gives a spline on a unit lattice the Matérn spectrum.

    Attributes
    ----------
    powers : ndarray of shape (terms, dimensions)
        The power of each axis's Laplacian in each term, up to the spline's order.
    """

    def __init__(self, matern: Matern, dimensions: int, order: int) -> None:
        self._matern, self._dimensions = matern, dimensions
        self.powers = np.array(list(product(range(order + 1), repeat=dimensions)))
        kinds = np.unique(np.sort(self.powers, axis=1), axis=0, return_inverse=True)[1].ravel()
        self._symmetric = np.eye(kinds.max() + 1)[kinds]

        radii = np.pi * np.concatenate([[0], np.geomspace(1e-5, 0.3, 50), np.linspace(0.35, 1, 14)])
        directions = np.array([[1.0]] if dimensions == 1 else [[1, slope] for slope in np.linspace(0, 1, 5)])
        waves = (radii[:, None, None] * directions).reshape(-1, dimensions)
        aliases = waves[:, None] + 2 * np.pi * np.array(list(product(range(-2, 3), repeat=dimensions)))
        self._squared_frequency = (aliases**2).sum(axis=2)
        gain = (np.sinc(aliases / (2 * np.pi)) ** (2 * order)).prod(axis=2).sum(axis=1)
        monomials = ((2 * np.sin(waves / 2))[:, None] ** (2 * self.powers)).prod(axis=2)
        self._columns = monomials @ self._symmetric / gain[:, None]
        # A band counts by its number of waves, up to those that the data cannot see.
        frequency = np.linalg.norm(waves, axis=1)
        count = np.repeat(np.gradient(radii), len(directions)) * frequency ** (dimensions - 1)
        self._importance = count / (1 + frequency**3) ** 2 + 1e-4

    def coefficients(self, range_: float) -> Floats:
        """The terms' coefficients and their derivatives by log κ, in two rows, for a range in cells.

        With q the Matérn spectrum over the spline's, they minimise the mean of q + 1/q. That is
        the symmetric divergence between the two fields: it is convex, and keeps Q positive definite.
        """
        if range_ > _LONGEST:  # only the spectrum's tail is left, which is proportional to κ^2ν
            nu = self._matern.nu
            return np.outer([1, -2 * nu], self.coefficients(_LONGEST)[0] * (range_ / _LONGEST) ** (2 * nu))
        spectrum, slopes = self._matern.spectrum(self._squared_frequency, self._dimensions, range_)
        folded = spectrum.sum(axis=1)
        design = folded[:, None] * self._columns
        units = design.max(axis=0)
        design /= units
        solution = np.ones(len(units))
        for _ in range(_NEWTON_STEPS):
            q = design @ solution
            hessian = (2 * self._importance / q**3 * design.T) @ design
            step = np.linalg.solve(hessian, self._importance * (q**-2 - 1) @ design)
            change = design @ step / q
            solution += step / max(1, -2 * change.min())
            if np.abs(change).max() < 1e-9:
                break
        growth = (spectrum * slopes).sum(axis=1) / folded
        derivative = -np.linalg.solve(hessian, self._importance * growth * (1 + q**-2) @ design)
        return (np.array([solution, derivative]) / units) @ self._symmetric.T


class Axis:
    """One axis of the mesh, in cells: even across the box, and ever coarser through the buffer."""

    def __init__(self, side: float, buffer: float, order: int) -> None:
        padding = _GROWTH ** np.arange(1, 1 + steps(np.log1p(buffer * (1 - 1 / _GROWTH)) / np.log(_GROWTH)))
        even = steps(side) + order - 1
        self.gaps = np.concatenate([padding[::-1], np.ones(even), padding])
        self.size, self._order = len(self.gaps) + 1, order
        self._knots = np.arange(self.size + order) - order / 2 - len(padding) - (even - side) / 2

    def splines(self, places: Floats) -> tuple[Ints, Floats]:
        """The nodes whose B-splines reach each place in the box, and their values."""
        if not len(places):
            return np.zeros((0, self._order), dtype=np.intp), np.zeros((0, self._order))
        from scipy.interpolate import BSpline  # slow to import

        matrix = BSpline.design_matrix(places, self._knots, self._order - 1, extrapolate=True)
        return matrix.indices.reshape(-1, self._order), matrix.data.reshape(-1, self._order)

    def operators(self) -> tuple[Floats, Floats, list[sparse.csr_array]]:
        """The lumped masses C, the eigenvalues of the Laplacian L = C⁻¹G, and C·Lᵏ up to the spline's order."""
        mass = np.convolve(self.gaps, [0.5, 0.5])
        diagonal, beside = np.convolve(1 / self.gaps, [1, 1]), -1 / self.gaps
        eigenvalues = linalg.eigvalsh_tridiagonal(diagonal / mass, beside / np.sqrt(mass[1:] * mass[:-1]))
        eigenvalues[0] = 0  # the constant's, free of rounding noise
        laplacian = sparse.diags_array([beside / mass[1:], diagonal / mass, beside / mass[:-1]], offsets=[-1, 0, 1])
        powers = [sparse.diags_array(mass, format="csr")]
        for _ in range(self._order):
            powers.append(powers[-1] @ laplacian)
        return mass, eigenvalues, powers


class MeshField(BasisField):
    """The spline's coefficients, with one mesh for each group."""

    oversampling, ranges_in_buffer, most_nodes, most_beyond_sites = 1.0, 3.0, 120_000, 10_000

    def __init__(self, spec: "GaussianProcess", layout: Layout, context: Context) -> None:
        if Box.dimensions(layout) > 2:
            raise ModelError(
                f"approx='spde' needs one or two coordinates, or longitude and latitude within a continent, and "
                f"{spec.label} spans three dimensions. Use approx='auto', 'nngp' or 'exact'."
            )
        self._order = max(3, steps(spec.nu + Box.dimensions(layout) / 2))  # at least as smooth as the field
        super().__init__(spec, layout, context)
        require_memory(
            _BYTES_PER_NODE * self.size,
            f"The mesh of {self.name}, with {self.size:,} nodes,",
            "Use approx='nngp' or a lower resolution=.",
        )
        self._cell = self.box.length / self.resolution
        self._axes = self._mesh(self.resolution, self.buffer)
        self._stencil = Stencil(self.matern, len(self._axes), self._order)
        powers = self._stencil.powers
        masses, eigenvalues, operators = zip(*(axis.operators() for axis in self._axes), strict=True)
        self._log_mass = np.log(reduce(np.multiply.outer, masses)).sum()
        self._eigenvalues = np.array(
            [reduce(np.multiply.outer, map(np.power, eigenvalues, power)).ravel() for power in powers]
        )
        terms = [
            sparse.tril(reduce(sparse.kron, map(list.__getitem__, operators, power)), format="csr") for power in powers
        ]
        rows, columns = sum(map(abs, terms[1:]), start=abs(terms[0])).nonzero()
        self._terms = np.array([term[rows, columns] for term in terms])
        starts = np.arange(0, self.size, self.size // self.copies)[:, None]
        self.pattern = ((starts + rows).ravel(), (starts + columns).ravel())
        self.design = self.at_sites(layout.codes)
        self.describe(f"by its SPDE on a mesh of {self.size:,} nodes, {self._cell:.3g} apart")

    def first_guess(self) -> tuple[int, float]:
        # The frequency that data can resolve grows about as their number to the power 1 / (2α).
        area = np.prod(self.box.sides / self.box.length)
        density = self.layout.group_sizes.max() / area
        return steps((10.5 if len(self.box.sides) == 2 else 40) * density**0.2), 1.5

    def _mesh(self, resolution: int, buffer: float) -> list[Axis]:
        return [Axis(resolution * side / self.box.length, resolution * buffer, self._order) for side in self.box.sides]

    def count(self, resolution: int, buffer: float) -> int:
        return self.copies * int(np.prod([axis.size for axis in self._mesh(resolution, buffer)]))

    def basis(self, local: Floats, groups: Ints, wanted: Mask) -> Matrix:
        nodes, values = groups[:, None], wanted[:, None].astype(float)
        for axis, places in zip(self._axes, local.T / self._cell, strict=True):
            along, splines = axis.splines(places)
            shape = (len(nodes), self._order * nodes.shape[1])
            nodes = (axis.size * nodes[:, :, None] + along[:, None]).reshape(shape)
            values = (values[:, :, None] * splines[:, None]).reshape(shape)
        return weighted_rows(nodes, values, self.size)

    def unit_precision(self, range_: float) -> UnitPrecision:
        coefficients = self._stencil.coefficients(range_ / self._cell)
        entries, d_entries = np.tile(coefficients @ self._terms, self.copies)
        spectrum, slopes = coefficients @ self._eigenvalues
        log_det = self.copies * (self._log_mass + np.log(spectrum).sum())
        return UnitPrecision(entries, log_det, d_entries, self.copies * (slopes / spectrum).sum())
