"""The solution of a coarse-to-fine model, and its predictors."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from nestlap.arrays import Floats, Matrix
from nestlap.control import Control
from nestlap.data.sites import Coordinates
from nestlap.errors import ModelError, show
from nestlap.families import FAMILIES, Rows
from nestlap.inference.marginals import Marginals
from nestlap.inference.shapes import symmetric
from nestlap.linalg import Design
from nestlap.model import Model
from nestlap.multiscale import MultiscaleFit, fit_multiscale
from nestlap.multiscale.lattice import site_keys
from nestlap.results.solution import Predictor, Solution
from nestlap.terms.coarse_to_fine import CoarseToFine

_FAMILIES = ("poisson", "binomial", "negbin", "gamma", "gaussian")
_CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


def coarse_to_fine_term(model: Model) -> CoarseToFine:
    """The cf term of a model that has one."""
    return next(spec for spec in model.specs if isinstance(spec, CoarseToFine))


def needs_gp(model: Model, fault: str) -> str:
    """The message for what a coarse-to-fine model cannot do."""
    spec = coarse_to_fine_term(model)
    return f"{spec.label} {fault}. For that, use gp({', '.join(spec.columns)}) in its place."


def _require_supported(model: Model, mode: str) -> None:
    spec, recipe = coarse_to_fine_term(model), model.recipe
    own = [name for each in model.likelihood.parameters for name in (each.name, *each.aliases)]
    fixed = [name for name in own if isinstance(recipe.priors.get(name), float)]
    if others := [other.label for other in model.specs if other is not spec]:
        fault = f"takes no other latent term, but the model also has {show(others)}"
    elif mode != "auto":
        fault = f"has a fitter of its own, so it does not take mode={mode!r}"
    elif recipe.zero_inflation is not None:
        fault = "does not take zero_inflation="
    elif type(model.family) not in [type(FAMILIES[name]) for name in _FAMILIES]:
        fault = f"takes the families {show(_FAMILIES)}, and not {model.family.name!r}"
    elif refused := [name for name in recipe.priors if name not in (*model.fixed.names, *fixed)]:
        number = f", and a number that fixes {show(own)}" if own else ""
        fault = f"takes priors for the coefficients ({show(model.fixed.names)}){number}, and not for {show(refused)}"
    else:
        return
    raise ModelError(needs_gp(model, fault))


def _coordinates(model: Model) -> Coordinates:
    spec = coarse_to_fine_term(model)
    return Coordinates(model.frame, spec.columns, spec.lonlat)


def solve_multiscale(model: Model, mode: str, control: Control) -> "MultiscaleSolution":
    """Fit a model that has a cf term, or say why that cannot be done."""
    _require_supported(model, mode)
    coordinates, fixed = _coordinates(model), model.fixed
    precision = np.zeros((fixed.size, fixed.size))
    precision[fixed.pattern] = precision.T[fixed.pattern] = fixed.precision(np.zeros(0)).entries
    field = fit_multiscale(
        coordinates.planar(coordinates.points),
        Design(fixed.blocks),
        model.offset,
        Rows(model.family, model.likelihood.observations, model.parameters),
        precision=precision,
        scale=model.scale,
        seed=control.seed,
    )
    return MultiscaleSolution(model, control, field)


class MultiscaleSolution(Solution):
    """A model with its fitted field, whose coefficients are the nodes of `model.fixed`. It has one point."""

    backend = "coarse_to_fine"

    def __init__(self, model: Model, control: Control, field: MultiscaleFit) -> None:
        self.model, self.control, self.field = model, control, field
        self.weights, self.family_values, self.converged = np.ones(1), field.family_values[None], bool(field.converged)
        self.reason = f"{model.specs[0].label} has a fitter of its own, which chose its layers on held-out sites."

    @property
    def outcome(self) -> MultiscaleFit:
        return self.field

    @cached_property
    def coordinates(self) -> Coordinates:
        """The reading of the coordinate columns."""
        return _coordinates(self.model)

    def points_of(self, frame: pd.DataFrame) -> Floats:
        """Where complete rows lie in the field's plane."""
        return self.coordinates.planar(self.coordinates.locate(frame)) if len(frame) else np.zeros((0, 2))

    def coefficients(self) -> Marginals:
        fixed = self.model.fixed
        return _gaussian(
            fixed.centre + fixed.to_user @ self.field.coefficients, self.coefficient_covariance().diagonal()
        )

    def coefficient_covariance(self) -> Floats:
        return self.model.fixed.to_user @ self.field.covariance @ self.model.fixed.to_user.T

    def predictor(
        self, frame: pd.DataFrame, fixed: Sequence[Matrix], offset: Floats, terms: Sequence[int]
    ) -> "Surface":
        size = self.model.fixed.size
        design = Design(fixed) @ np.eye(size) if fixed else np.zeros((len(offset), size))
        return Surface(self.field, offset, design, self.points_of(frame) if terms else None)


def _gaussian(mean: Floats, variance: Floats) -> Marginals:
    return Marginals(np.ones(1), mean[None], np.maximum(variance, 0.0)[None], symmetric(len(mean)))


class Surface(Predictor):
    """offset + design @ β, and the field if there are points.

    Jointly, the rows share the error in β as the fit has it. The fit keeps only the variance of the
    field's remaining error, so its correlation is approximated: see `_error_by_layer`.
    """

    def __init__(self, field: MultiscaleFit, offset: Floats, design: Floats, points: Floats | None) -> None:
        self.field, self.offset, self.design, self.points = field, offset, design, points

    @cached_property
    def _marginals(self) -> Marginals:
        if self.points is None:
            mean, variance = self.design @ self.field.coefficients, self._from_coefficients(self.design)
        else:
            mean, variance = self.field.predict(self.points, self.design)
        return _gaussian(self.offset + mean, variance)

    def _from_coefficients(self, slopes: Floats) -> Floats:
        return np.einsum("ij,ij->i", slopes @ self.field.covariance, slopes)

    def _roots(self) -> Iterator[Matrix]:
        """Matrices that each make an independent part of the rows' errors from standard normals."""
        field, points, slopes = self.field, self.points, self.design
        if points is not None:
            slopes = slopes + sum(field.layers(points, np.ascontiguousarray(field.values[:, 2:])))
            left = np.maximum(self._marginals.variances[0] - self._from_coefficients(slopes), 0.0)
            *layers, local = np.sqrt(_error_by_layer(field.variances, left))
            for bandwidth, sd in zip(field.bandwidths, layers, strict=True):
                yield _tents((points - field.corner) / bandwidth, sd)
            yield _shared(site_keys((points - field.corner) / field.bandwidths[0])[:, None], local[:, None])
        yield slopes @ np.linalg.cholesky(field.covariance)

    def marginals(self) -> Marginals:
        return self._marginals

    def shapes(self) -> Floats:
        return symmetric(len(self.offset))

    def gaussian_draws(self, point: int, rng: np.random.Generator, count: int) -> tuple[Floats, Floats, Floats]:
        deviations = np.zeros((count, len(self.offset)))
        for root in self._roots():
            for first in range(0, count, size := max(2**22 // max(root.shape), 1)):
                part = deviations[first : first + size]
                part += (root @ rng.standard_normal((root.shape[1], len(part)))).T
        return self._marginals.mean, self._marginals.sd, deviations

    def prior_variances(self) -> Floats:
        return np.full((1, len(self.offset)), 0.0 if self.points is None else self.field.variances.sum())

    def weighted_sum(self, shares: Floats, rng: np.random.Generator) -> Marginals:
        variance = sum(np.square(shares @ root).sum() for root in self._roots())
        return _gaussian(np.array([shares @ self._marginals.mean]), np.array([variance]))


def _error_by_layer(priors: Floats, totals: Floats) -> Floats:
    """Each point's variance, parted among the layers and the sites' effects: an array (layers + 1, points).

    Under evenly spread information, a layer keeps the share ρ of its prior variance, and ρ² of what
    the broader ones leave. Each point takes the density of information that gives its own total. So
    errors are local among the data, and as broad as the prior's far from them.
    """
    information = np.geomspace(1e8, 1e-3, 200) ** 2 / priors.sum() * 4.0 ** -np.arange(len(priors))[:, None]
    kept = 1 / (1 + information * priors[:, None])
    table = priors[:, None] * np.cumprod(kept[::-1] ** 2, axis=0)[::-1] / kept
    sums = table.sum(axis=0)
    return np.array([totals * np.interp(totals, sums, layer / sums) for layer in table])


def _tents(places: Floats, sd: Floats) -> sparse.csr_array:
    """The root of a bilinear random surface on the unit lattice, scaled to have these sds."""
    corners = np.floor(places)[:, None] + _CORNERS
    weights = (1 - np.abs(places[:, None] - corners)).prod(axis=2)
    keys = corners[..., 0] + 1j * corners[..., 1]
    return _shared(keys, weights * (sd / np.linalg.norm(weights, axis=1))[:, None])


def _shared(keys: np.ndarray, weights: Floats) -> sparse.csr_array:
    """The matrix with each row's weights, and one column for each distinct key."""
    columns, distinct = pd.factorize(keys.ravel())
    starts = np.arange(len(keys) + 1) * keys.shape[1]
    return sparse.csr_array((weights.ravel(), columns, starts), shape=(len(keys), len(distinct)))
