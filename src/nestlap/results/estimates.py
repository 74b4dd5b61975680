"""The hyperparameters and the latent effects of a fit, under the user's own names and labels."""

import numpy as np
import pandas as pd

from nestlap.arrays import Floats
from nestlap.errors import unknown
from nestlap.results.latent_solution import Combination, LatentSolution, at_nodes
from nestlap.results.tables import mean_columns, median_columns, table, tails


def hyper_table(solution: LatentSolution, level: float) -> pd.DataFrame:
    """Medians and limits from the large sample. Where there is one point, the estimate is that point."""
    tails(level)
    posterior = solution.posterior
    sample = solution.reported(posterior.sample_values)
    draws = np.reshape(list(sample.values()), (len(sample), len(posterior.sample_weights))).T
    columns = median_columns(draws, level, posterior.sample_weights)
    if solution.maximum_likelihood:
        columns[0] = _optimum(solution)
        columns[2], columns[3] = np.minimum(columns[2], columns[0]), np.maximum(columns[3], columns[0])
    return table(columns, list(sample))


def at_zero(solution: LatentSolution) -> list[str]:
    """The sds that are zero at the maximum of the likelihood."""
    if not solution.maximum_likelihood:
        return []
    pairs = zip(solution.model.parameters, solution.posterior.values[0], strict=True)
    return [each.name for each, value in pairs if each.fixed is None and each.vanishes(value)]


def _optimum(solution: LatentSolution) -> Floats:
    """The estimates as they are reported, where an sd at its fold is zero and its precision infinite."""
    zero = at_zero(solution)
    shrunk = solution.posterior.values[0] * [1e-100 if each.name in zero else 1.0 for each in solution.model.parameters]
    reported = np.array(list(solution.reported(shrunk).values()))  # not zero itself, which a correlation divides by
    return np.select([np.abs(reported) < 1e-80, reported > 1e160], [0.0, np.inf], reported)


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


def effect_table(solution: LatentSolution, name: str, level: float) -> pd.DataFrame:
    """The table of the term or the bars with this name."""
    listed = listed_terms(solution)
    if name not in listed:
        raise unknown("effect", name, listed)
    tables = []
    for term in listed[name]:
        labels, predictor = effect_predictor(solution, term)
        own = table(mean_columns(predictor.marginals(), level), labels)
        if len(listed[name]) > 1 and labels.names[-1] != "coefficient":
            own = own.set_index(
                pd.Index(solution.model.terms[term].columns * len(own), name="coefficient"), append=True
            )
        tables.append(own)
    return pd.concat(tables) if len(tables) > 1 else tables[0]


def modes(solution: LatentSolution) -> Floats:
    """The Gaussians' centres: the coefficients, then each term as `effect_table` lists it."""
    fixed, centres, nodes = solution.model.fixed, solution.posterior.centres, solution.assembly.problem.nodes
    parts = [fixed.centre + centres[:, nodes[0]] @ fixed.to_user.T]
    for terms in listed_terms(solution).values():
        parts += [(solution.model.terms[i].effects().design @ centres[:, nodes[i + 1]].T).T for i in terms]
    return np.hstack(parts)
