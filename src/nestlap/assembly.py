"""Hand a model to the engine."""

from typing import NamedTuple

import numpy as np

from nestlap.arrays import Ints
from nestlap.inference.pooling import Pooled, shared_predictors
from nestlap.inference.problem import Problem
from nestlap.likelihood import Likelihood
from nestlap.linalg import Design
from nestlap.model import Model


class Assembly(NamedTuple):
    """A model as the engine's problem, whose rows are sites.

    Attributes
    ----------
    problem : Problem
    site_of_row : ndarray of int
        Observed rows that share a predictor share a site.
    groupings : list
        For each block of the problem, the groups of sites between which it is independent, or None.
    """

    problem: Problem
    site_of_row: Ints
    groupings: list[Ints | None]


def assemble(model: Model, solver: str, maximum_likelihood: bool) -> Assembly:
    """Join the blocks of a model and analyse them once."""
    design, offset = Design([*model.fixed.blocks, *(term.design for term in model.terms)]), model.offset
    likelihood: Likelihood = model.likelihood
    first: Ints = np.arange(len(offset))
    site_of_row = first
    if not (likelihood.quadratic or maximum_likelihood):
        first, site_of_row = shared_predictors(design, offset)
    if len(first) < len(offset):
        design, offset = design.take(first), offset[first]
        likelihood = Pooled(likelihood.take(np.argsort(site_of_row, kind="stable")), np.bincount(site_of_row))
    groupings = [None, *(None if term.subjects is None else term.subjects[first] for term in model.terms)]
    return Assembly(Problem([model.fixed, *model.terms], design, offset, likelihood, solver), site_of_row, groupings)
