"""Each part's share of the predictor's variance over the rows."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from nestlap.arrays import Floats, Ints, Matrix
from nestlap.linalg import Design
from nestlap.results.estimates import listed_terms
from nestlap.results.latent_solution import LatentSolution
from nestlap.results.tables import median_columns, table, tails

_BATCH = 2**22  # nodes × draws at a time


class _Spread:
    """The variance over the rows of ``design @ nodes``, through a Gram matrix so that a draw costs nothing per row."""

    def __init__(self, blocks: Sequence[Matrix], nodes: Ints, shares: Floats) -> None:
        design, self.nodes = Design(blocks), nodes
        # Dense columns are centred, so that a large level cannot swamp the variance.
        self.border, dense = design.border, design.dense - shares @ design.dense
        weighted = design.sparse.T @ sparse.diags_array(shares)
        self.means, self.sparse = weighted.sum(axis=1), weighted @ design.sparse
        self.cross, self.dense = weighted @ dense, (dense.T * shares) @ dense

    def __call__(self, draws: Floats) -> Floats:
        own = draws[self.nodes]
        border = own[self.border]
        square = (own * (self.sparse @ own + 2 * self.cross @ border)).sum(axis=0)
        return np.maximum(square + (border * (self.dense @ border)).sum(axis=0) - (self.means @ own) ** 2, 0.0)


def variance_shares(solution: LatentSolution, level: float, rng: np.random.Generator) -> pd.DataFrame:
    """Each part's variance over the observed rows, as a share of their sum. The offset is no part."""
    tails(level)
    model, mixture, listed = solution.model, solution.mixture, listed_terms(solution)
    size, frequencies = mixture.problem.size, model.likelihood.observations.weights
    shares, nodes = frequencies / frequencies.sum(), [np.arange(size)[own] for own in mixture.problem.nodes]
    # X @ centre joins the fixed part as a column whose node, after all the others, is always 1.
    parts = [_Spread([*model.fixed.blocks, (model.offset - model.user_offset)[:, None]], np.r_[nodes[0], size], shares)]
    for terms in listed.values():
        own = np.concatenate([nodes[i + 1] for i in terms])
        parts.append(_Spread([model.terms[i].design for i in terms], own, shares))
    count = int(np.clip(2 * _BATCH // (size + 1), 200, 4000))
    counts, variances = np.bincount(solution.points(rng, count)), []
    with solution.workers("Drawing") as workers:
        for point in np.flatnonzero(counts).tolist():
            joint, mean = mixture.joint(point), solution.posterior.means[point, :, None]
            for first in range(0, counts[point], batch := max(_BATCH // (size + 1), 1)):
                workers.tick()
                some = min(batch, counts[point] - first)
                draws = np.vstack([mean + mixture.deviations(joint, rng, some), np.ones(some)])
                variances.append(np.column_stack([part(draws) for part in parts]))
    drawn = np.vstack(variances) + 1e-300
    drawn /= drawn.sum(axis=1, keepdims=True)
    columns = median_columns(drawn, level)
    columns[0] = drawn.mean(axis=0)
    return table(columns, ["fixed", *listed])
