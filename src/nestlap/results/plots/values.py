"""The numbers behind a plot, computed only for what is drawn."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from nestlap.arrays import Floats, Ints, Matrix
from nestlap.data import canonical
from nestlap.errors import ModelError, show
from nestlap.inference.marginals import Marginals
from nestlap.inference.shapes import symmetric
from nestlap.results.latent_solution import Combination, LatentSolution, at_nodes
from nestlap.results.plots.canvas import evenly
from nestlap.results.tables import tails

_EXACT_ENTRIES = 2**21  # of the factors and the rows, over all the points
_MOST_CHOSEN = 60


def marginals_of(predictor: Combination) -> Marginals:
    """The marginals of some rows. In a large model, one factorisation gives the variances for every point."""
    posterior, problem = predictor.solution.posterior, predictor.mixture.problem
    size = problem.structure.entries + len(problem.offset) + len(predictor.offset)
    if len(posterior.weights) * size < _EXACT_ENTRIES:
        return predictor.marginals()
    with predictor.solution.workers("Plotting"):
        variances, means = predictor.moments(posterior.typical)[1], predictor.means_at(posterior.means)
    return Marginals(posterior.weights, means, np.tile(variances, (len(means), 1)), symmetric(len(variances)))


def band(marginals: Marginals, level: float) -> Floats:
    """The mean, the lower limit and the upper limit, as rows."""
    return np.array([marginals.mean, *map(marginals.quantile, tails(level))])


@dataclass(frozen=True)
class Effect:
    """A latent term's values, with a column of `labels` for each level of their index."""

    solution: LatentSolution
    term: int
    labels: pd.DataFrame
    design: Matrix
    most_panels: int

    @property
    def name(self) -> str:
        return self.solution.model.terms[self.term].name

    def means(self) -> Floats:
        """Every value's posterior mean, which needs no factorisation."""
        posterior, terms = self.solution.posterior, self.solution.model.terms
        first = self.solution.model.fixed.size + sum(term.size for term in terms[: self.term])
        return self.design @ (posterior.weights @ posterior.means[:, first : first + terms[self.term].size])

    def marginals(self, rows: Ints) -> Marginals:
        """The posterior of some of the values."""
        return marginals_of(
            Combination(self.solution, np.zeros(len(rows)), [], {self.term: at_nodes(self.design[rows])})
        )


def distinct_rows(keys: pd.DataFrame, sort: bool) -> tuple[Ints, pd.Index]:
    """Each row's code, and the labels that the codes stand for: sorted, or in order of appearance."""
    codes = keys.groupby(list(keys), sort=sort, observed=True).ngroup().to_numpy()
    example = np.empty(codes.max() + 1, dtype=np.intp)
    example[codes] = np.arange(len(codes))
    return codes, keys.iloc[example].set_index(list(keys)).index


def facets(keys: pd.DataFrame, wanted: Any, most: int, option: str, sort: bool = True) -> Iterator[tuple[str, Ints]]:
    """The title and the rows of each panel: the wanted labels of `keys`, or else a spread of them."""
    if not keys.shape[1]:
        if wanted is not None:
            raise ModelError(f"This term has no {option} to choose from. Leave out {option}=.")
        yield "", np.arange(len(keys))
        return
    codes, labels = distinct_rows(keys, sort)
    for code in evenly(len(labels), most) if wanted is None else chosen(labels, wanted, option):
        parts = labels[code] if keys.shape[1] > 1 else [labels[code]]
        yield (
            ", ".join(f"{name} = {part}" for name, part in zip(keys, parts, strict=True)),
            np.flatnonzero(codes == code),
        )


def chosen(labels: pd.Index, wanted: Any, option: str) -> Ints:
    """The positions of the labels that an option lists."""
    single = not pd.api.types.is_list_like(wanted) or (isinstance(wanted, tuple) and labels.nlevels > 1)
    names = [wanted] if single else list(wanted)
    if not 0 < len(names) <= _MOST_CHOSEN:
        raise ModelError(f"{option}= takes from 1 to {_MOST_CHOSEN} labels, and was given {len(names)}.")
    found = canonical(labels.to_flat_index()).get_indexer(canonical(names))
    if missing := [name for name, place in zip(names, found, strict=True) if place < 0]:
        raise ModelError(f"{option}= has {show(missing)}, which the fit lacks. Choose from: {show(labels, 20)}.")
    return found
