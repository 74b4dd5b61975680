"""Intercepts and slopes that vary between groups: the bars of a formula."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import lapack

from nestlap import limits
from nestlap.arrays import Floats, Ints
from nestlap.data import Encoder, Levels
from nestlap.errors import ModelError, show
from nestlap.latent import Precision
from nestlap.parameters import bounded, standard_deviation
from nestlap.terms.pieces import weighted_rows
from nestlap.terms.protocol import Context, Effects, Extension, Term, TermSpec

INTERCEPT = "Intercept"


@dataclass(frozen=True)
class Grouped(TermSpec):
    """The bar ``(effects | factors)``.

    Attributes
    ----------
    factors : tuple of str
        The columns whose observed combinations are the groups.
    effects : str
        What varies between the groups, in the formula's grammar.
    correlated : bool
        False for ``||``, which gives each column an sd and no correlations.
    """

    factors: tuple[str, ...]
    effects: str = "1"
    correlated: bool = True

    def __str__(self) -> str:
        return f"({self.effects} {'|' if self.correlated else '||'} {self.label})"

    @property
    def label(self) -> str:
        return ":".join(self.factors)

    @property
    def kind(self) -> Literal["grouped"]:
        return "grouped"

    @property
    def index_columns(self) -> tuple[str, ...]:
        return self.factors

    @property
    def covariates(self) -> tuple[str, ...]:
        return () if self.effects == "1" else (self.effects,)

    def build(self, context: Context) -> Term:
        encoder = Encoder(self.effects, context.frame, context.functions) if self.covariates else None
        if encoder is not None and not len(encoder.names):
            raise ModelError(f"Nothing varies in {self}. For a random intercept, write (1 | {self.label}).")
        if encoder is not None and self.correlated and len(encoder.names) > 1:
            return CorrelatedEffects(self, context, encoder)
        return IndependentEffects(self, context, encoder)


class GroupEffects(Term):
    """One vector of coefficients for each group, group by group, on standardised columns.

    Attributes
    ----------
    columns : list of str
        The names of the user's columns.
    to_user : ndarray
        The map from one group's nodes to its coefficients of the user's columns.
    units : ndarray
        What turns each sd parameter into the sd of its standardised coefficient. It is 1 in a centred
        bar, and the column's root mean square in any other, whose parameters are on the user's scale.
    """

    def __init__(self, spec: Grouped, context: Context, encoder: Encoder | None, *, centre: bool) -> None:
        self.name, self.factors, self.encoder = spec.label, list(spec.factors), encoder
        self.levels = Levels(context.frame[self.factors])
        self.columns = [INTERCEPT] if encoder is None else list(encoder.names)
        self.width, self.subjects = len(self.columns), self.levels.codes
        self.size = self.levels.size * self.width
        limits.require_at_most(self.size, limits.NODES, f"nodes in {spec}", "Use fewer groups or slopes.")
        if encoder is not None:
            self.means, self.spreads = _standardisation(spec, encoder, context.weights, centre=centre)
        else:
            self.means, self.spreads = np.zeros(1), np.ones(1)
        self.to_user = np.diag(1 / self.spreads)
        self.to_user[0] -= self.means / self.spreads
        self.units = np.ones(self.width) if centre else self.spreads
        self.parameters = tuple(
            standard_deviation(_sd_name(self.name, column), context.scale / unit, context.typical / unit)
            for column, unit in zip(self.columns, self.units.tolist(), strict=True)
        )
        matrix = np.ones((len(context.frame), 1)) if encoder is None else encoder.matrix
        self.design = self._rows(self.levels.codes, (matrix - self.means) / self.spreads, self.levels.size)

    @abstractmethod
    def root(self, values: Floats) -> Floats:
        """A square root of the covariance of one group's nodes."""

    def _repeat_pattern(self, rows: Ints, columns: Ints) -> None:
        """Give every group the same places, and note in `place` which of them each entry is."""
        group, self.place = np.divmod(np.arange(self.levels.size * len(rows)), len(rows))
        self.pattern = (group * self.width + rows[self.place], group * self.width + columns[self.place])

    def _rows(self, groups: Ints, weights: Floats, count: int) -> sparse.csr_array:
        nodes = groups.astype(np.intp)[:, None] * self.width + np.arange(self.width)
        return weighted_rows(nodes, weights, count * self.width)

    def effects(self) -> Effects:
        labels, groups = self.levels.index, np.repeat(np.arange(self.levels.size), self.width)
        if self.width > 1:
            keys = [labels.get_level_values(level)[groups] for level in range(labels.nlevels)]
            labels = pd.MultiIndex.from_arrays(
                [*keys, self.columns * len(labels)], names=[*labels.names, "coefficient"]
            )
        return Effects(labels, self._rows(groups, np.tile(self.to_user, (self.levels.size, 1)), self.levels.size))

    def extend(self, frame: pd.DataFrame) -> Callable[[Floats], Extension]:
        groups, seen = self.levels.locate(frame[self.factors]), self.levels.size
        matrix = np.ones((len(frame), 1)) if self.encoder is None else self.encoder.encode(frame)
        standardised, new = (matrix - self.means) / self.spreads, (groups >= seen)[:, None]
        design, unseen = self._rows(groups, standardised * ~new, seen), standardised * new
        count = int(groups.max(initial=seen - 1)) + 1 - seen

        def extension(values: Floats) -> Extension:
            loadings = unseen @ self.root(values)
            return Extension(
                design, np.square(loadings).sum(axis=1), lambda: self._rows(groups - seen, loadings, count)
            )

        return extension


class IndependentEffects(GroupEffects):
    """Coefficients with an sd each and no correlation."""

    def __init__(self, spec: Grouped, context: Context, encoder: Encoder | None) -> None:
        super().__init__(spec, context, encoder, centre=False)
        self._repeat_pattern(np.arange(self.width), np.arange(self.width))
        self._unit_precisions, self._slopes = self.units**-2, -2 * np.eye(self.width)

    def root(self, values: Floats) -> Floats:
        return np.diag(values * self.units)

    def precision(self, values: Floats) -> Precision:
        diagonal, groups = self._unit_precisions / (values * values), self.levels.size
        log_det = groups * sum(map(math.log, diagonal.tolist()))
        d_entries = (self._slopes * (diagonal / values)).take(self.place, axis=1)
        return Precision(diagonal.take(self.place), log_det, d_entries, -2.0 * groups / values)


class CorrelatedEffects(GroupEffects):
    """Coefficients with a full covariance: their sds, then their canonical partial correlations.

    The partial correlation of columns j < i is taken given the columns before j. Independent
    Beta((k − j) / 2, (k − j) / 2) priors on them, counting j from 0, are uniform over correlation matrices.
    Only those with the first column are plain correlations, which can take the user's priors. So the column
    that the given correlations share is counted first. If numbers fix them all, they give the partial ones.
    """

    def __init__(self, spec: Grouped, context: Context, encoder: Encoder) -> None:
        columns, width = list(encoder.names), len(encoder.names)
        remedy = f"Write {spec} with || or with fewer columns."
        limits.require_at_most(width * (width + 1) // 2, limits.HYPERPARAMETERS, "hyperparameters in one bar", remedy)
        self.earlier, self.later = np.triu_indices(width, 1)
        names = {(j, i): f"{spec.label}.corr[{columns[j]}, {columns[i]}]" for j, i in combinations(range(width), 2)}
        first = _shared_column([pair for pair, name in names.items() if name in context.given_priors], width)
        self._known_partials = None if first is not None else _fixed_partials(spec, names, width, context)
        self._order = np.argsort(np.arange(width) != (first or 0), kind="stable")
        self._rank = np.argsort(self._order)
        self._pairs = np.sort([self._order[self.earlier], self._order[self.later]], axis=0)
        pairs = [names[j, i] for j, i in self._pairs.T]
        given = context.given_priors.intersection([*pairs, *(_sd_name(spec.label, column) for column in columns)])
        super().__init__(spec, context, encoder, centre=columns[0] == INTERCEPT and not given)
        shapes = ((width - self.earlier) / 2).tolist()
        self.parameters += tuple(bounded(name, -1, 1, 0.0, shape) for name, shape in zip(pairs, shapes, strict=True))
        self._lower = np.tril_indices(width)
        left, right = np.sort(self._order[np.array(self._lower)], axis=0)
        self._repeat_pattern(right, left)
        # Each parameter moves one row of the root: an sd all of it, a partial correlation from its own column on.
        self._moved = np.concatenate([self._rank, self.later])
        self._own = np.eye(width)[self.earlier]
        self._after = np.vstack([np.ones((width, width)), np.arange(width) > self.earlier[:, None]])

    def _partials_and_lengths(self, values: Floats) -> tuple[Floats, Floats]:
        """Two matrices whose product is a triangular root: column j takes a share of the length its row has left."""
        partials = np.zeros((*values.shape[:-1], self.width, self.width))
        partials[..., self.later, self.earlier] = (
            values[..., self.width :] if self._known_partials is None else self._known_partials
        )
        lengths = np.empty_like(partials)
        lengths[..., 0] = (values[..., : self.width] * self.units)[..., self._order]
        lengths[..., 1:] = np.sqrt((1 - partials) * (1 + partials))[..., :-1]
        return partials + np.eye(self.width), lengths.cumprod(axis=-1)

    def root(self, values: Floats) -> Floats:
        return np.multiply(*self._partials_and_lengths(values))[..., self._rank, :]

    def precision(self, values: Floats) -> Precision:
        partials, lengths = self._partials_and_lengths(values)
        root, partial, groups = partials * lengths, partials[self.later, self.earlier], self.levels.size
        inverse_root = lapack.dtrtri(root, lower=1)[0]
        block = inverse_root.T @ inverse_root
        rates = np.concatenate([1 / values[: self.width], partial / ((partial - 1) * (1 + partial))])
        d_rows = rates[:, None] * self._after * root[self._moved]
        d_rows[self.width :] += self._own * lengths[self.later]
        # With M the inverse of the root C, and C′ = e_i rᵀ: Q′ = −(Q e_i rᵀM + its transpose).
        half = block[self._moved, :, None] * (d_rows @ inverse_root)[:, None, :]
        rows, columns = self._lower
        d_block = -half[:, rows, columns] - half[:, columns, rows]
        log_det = -2 * groups * sum(map(math.log, root.diagonal().tolist()))
        return Precision(block[self._lower].take(self.place), log_det, d_block.take(self.place, 1), -2 * groups * rates)

    def report(self, values: Floats) -> dict[str, Floats]:
        root = self.to_user @ self.root(values)
        sds = np.linalg.norm(root, axis=-1)
        directions = root / sds[..., None]
        correlations = (directions[..., self._pairs[0], :] * directions[..., self._pairs[1], :]).sum(axis=-1)
        return super().report(np.concatenate([sds, correlations.clip(-1, 1)], axis=-1))


def _sd_name(label: str, column: str) -> str:
    return f"{label}.sd" if column == INTERCEPT else f"{label}.sd[{column}]"


def _standardisation(spec: Grouped, encoder: Encoder, weights: Floats, *, centre: bool) -> tuple[Floats, Floats]:
    """What to subtract from each column, and what to divide it by."""
    shares = weights / weights.sum()
    means = shares @ encoder.matrix if centre else np.zeros(len(encoder.names))
    means[0] = 0.0
    spreads = np.sqrt(shares @ np.square(encoder.matrix - means))
    flat = [name for name, empty in zip(encoder.names, spreads <= 1e-12 * np.abs(means), strict=True) if empty]
    if flat:
        raise ModelError(f"In {spec}, {show(flat)} has the same value in every row, so it has no slope. Remove it.")
    return means, spreads


def _shared_column(pairs: list[tuple[int, int]], width: int) -> int | None:
    """The first column that is in every pair."""
    return next((column for column in range(width) if all(column in pair for pair in pairs)), None)


def _fixed_partials(spec: Grouped, names: Mapping[tuple[int, int], str], width: int, context: Context) -> Floats:
    """The canonical partial correlations, where `priors=` fixes every correlation by a number."""
    given = [name for name in names.values() if name in context.given_priors]
    if not all(name in context.fixed_values for name in names.values()):
        raise ModelError(
            f"priors= cannot set {show(given)} together, since in {spec} they limit each other. Set only "
            "correlations that share one column, or fix all of them by numbers."
        )
    correlations = np.eye(width)
    for (j, i), name in names.items():
        correlations[i, j] = context.fixed_values[name]
    try:
        root = np.linalg.cholesky(correlations)
    except np.linalg.LinAlgError:
        raise ModelError(f"The values of {show(given)} are no positive definite matrix. Move them towards 0.") from None
    lengths_left = np.sqrt(np.cumsum(root[:, ::-1] ** 2, axis=1)[:, ::-1])
    earlier, later = np.triu_indices(width, 1)
    return root[later, earlier] / lengths_left[later, earlier]
