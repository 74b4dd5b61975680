"""The hyperparameters and the latent effects of a fit, under the user's own names and labels."""

import numpy as np
import pandas as pd

from nestlap.arrays import Floats
from nestlap.errors import unknown
from nestlap.results.latent_solution import Combination, LatentSolution, at_nodes
from nestlap.results.tables import ONE_SD, mean_columns, median_columns, table, tails
from nestlap.terms.grouped import GroupEffects


def hyper_table(solution: LatentSolution, level: float) -> pd.DataFrame:
    """Medians and limits from the large sample. Where there is one point, the estimate is that point."""
    tails(level)
    posterior = solution.posterior
    sample = solution.reported(posterior.sample_values)
    draws = np.reshape(list(sample.values()), (len(sample), len(posterior.sample_weights))).T
    columns = median_columns(draws, level, posterior.sample_weights)
    if solution.maximum_likelihood:
        # A precision has no sampling variance, so a standard error is half the width of the central 68%.
        low, high = median_columns(draws, ONE_SD, posterior.sample_weights)[2:]
        columns[:2] = _optimum(solution), 0.5 * (high - low)
        columns[2], columns[3] = np.minimum(columns[2], columns[0]), np.maximum(columns[3], columns[0])
    return table(columns, list(sample))


def at_zero(solution: LatentSolution) -> list[str]:
    """The sds that are zero at the maximum of the likelihood."""
    if not solution.maximum_likelihood:
        return []
    pairs = zip(solution.model.parameters, solution.posterior.values[0], strict=True)
    return [each.name for each, value in pairs if each.fixed is None and each.vanishes(value)]


def _optimum(solution: LatentSolution) -> Floats:
    """The estimates as they are reported, where an sd at its fold is zero."""
    zero, values = at_zero(solution), solution.posterior.values[0]
    shrunk = values * [1e-100 if each.name in zero else 1.0 for each in solution.model.parameters]
    found, limit = (np.array(list(solution.reported(each).values())) for each in (values, shrunk))
    return np.where(np.abs(limit) < 1e-80, 0.0, found)


def theta(solution: LatentSolution) -> pd.DataFrame:
    """The free hyperparameters at each point."""
    reported = solution.reported(solution.posterior.values)
    free = {each.name: reported[each.name] for each in solution.model.parameters if each.fixed is None}
    return pd.DataFrame(free, index=pd.RangeIndex(len(solution.weights)))


def listed_terms(solution: LatentSolution) -> dict[str, list[int]]:
    """The terms under each name in results. Bars on one grouping factor share theirs."""
    listed: dict[str, list[int]] = {}
    for i, term in enumerate(solution.model.terms):
        listed.setdefault(term.name, []).append(i)
    return listed


def effect_predictor(solution: LatentSolution, term: int) -> tuple[pd.Index, Combination]:
    """One term's labels and its values at them."""
    labels, design = solution.model.terms[term].effects()
    return labels, Combination(solution, np.zeros(len(labels)), [], {term: at_nodes(design)})


def distinguished(solution: LatentSolution, term: int, labels: pd.Index) -> pd.Index:
    """One term's labels, with its coefficient added where bars share a name."""
    own = solution.model.terms[term]
    if isinstance(own, GroupEffects) and own.width == 1 and len(listed_terms(solution)[own.name]) > 1:
        return pd.MultiIndex.from_frame(labels.to_frame().assign(coefficient=own.columns[0]))
    return labels


def effect_table(solution: LatentSolution, name: str, level: float) -> pd.DataFrame:
    """The table of the term or the bars with this name."""
    listed = listed_terms(solution)
    if not isinstance(name, str) or name not in listed:
        raise unknown("effect", name, listed)
    tables = []
    for term in listed[name]:
        labels, predictor = effect_predictor(solution, term)
        tables.append(table(mean_columns(predictor.marginals(), level), distinguished(solution, term, labels)))
    return pd.concat(tables)


def modes(solution: LatentSolution) -> Floats:
    """The Gaussians' centres: the coefficients, then each term as `effect_table` lists it."""
    fixed, centres, nodes = solution.model.fixed, solution.posterior.centres, solution.assembly.problem.nodes
    parts = [fixed.centre + centres[:, nodes[0]] @ fixed.to_user.T]
    for terms in listed_terms(solution).values():
        parts += [(solution.model.terms[i].effects().design @ centres[:, nodes[i + 1]].T).T for i in terms]
    return np.hstack(parts)
