"""Look for the usual faults of a model in its leave-one-out residuals.

A finding must be both unlikely under the model and large enough to matter, so that neither chance
in a small data set nor a trifle in a large one raises it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special

from nestlap.arrays import Floats
from nestlap.errors import show
from nestlap.model import Model
from nestlap.results.criticism.findings import Finding
from nestlap.results.criticism.hyperparameters import hyperparameter_findings
from nestlap.results.criticism.neighbours import Axis, Links, Neighbours
from nestlap.results.criticism.residuals import TAIL, Ranks, ranks
from nestlap.results.latent_solution import LatentSolution

_UNLIKELY = 3.1  # a normal score that one test in a thousand passes by chance
_DISPERSION, _ZEROS, _CORRELATION = 1.1, 1.05, 0.02  # the least ratios, and correlation, that matter


def check(solution: LatentSolution) -> pd.DataFrame:
    """The findings against a fit, one a row."""
    model, found = solution.model, ranks(solution)
    scores, squares = _expected_scores(found)
    scores -= np.average(scores, weights=model.likelihood.observations.weights)
    neighbours = Neighbours(model)
    findings = [
        *_convergence(solution),
        *_dispersion(model, squares),
        *_zeros(model, found.zero),
        *(each for axis in neighbours.times() for each in _in_time(solution, axis, scores)),
        *(each for axis in neighbours.spaces() for each in _in_space(model, axis, scores)),
        *hyperparameter_findings(solution),
    ]
    return pd.DataFrame(findings, columns=list(Finding._fields)).astype({"statistic": float})


def _expected_scores(found: Ranks) -> tuple[Floats, Floats]:
    """The mean of each residual and of its square over the randomisation, so that a check needs no seed."""
    high, low = (np.clip(each, TAIL, 1 - TAIL) for each in (found.at_most, found.at_most - found.exactly))
    ends = special.ndtri([low, high])
    density, wide = np.exp(-0.5 * ends**2) / np.sqrt(2 * np.pi), high - low > 1e-10
    mass, middle = np.where(wide, high - low, 1.0), special.ndtri(0.5 * (low + high))
    scores = np.where(wide, (density[0] - density[1]) / mass, middle)
    return scores, np.where(wide, 1 + (ends[0] * density[0] - ends[1] * density[1]) / mass, middle**2)


def _normal_score(standardised: float, skewness: float) -> float:
    """The normal score of a statistic that is distributed like a shifted χ², by Wilson and Hilferty's cube root."""
    skewness = max(skewness, 1e-6)
    return float(6 / skewness * (np.cbrt(1 + 0.5 * skewness * standardised) - 1) + skewness / 6)


def _convergence(solution: LatentSolution) -> Iterator[Finding]:
    if not solution.converged:
        yield Finding(
            "convergence",
            "The search for the hyperparameters did not converge, so the estimates may be off.",
            np.nan,
            "Simplify the latent terms, or constrain the hyperparameters with priors=.",
        )


def _dispersion(model: Model, squares: Floats) -> Iterator[Finding]:
    family, data = model.family, model.likelihood.observations
    if family.takes_trials and data.binary:  # the mean of a binary response fixes its variance
        return
    ratio = float(np.average(squares, weights=data.weights))
    # A squared normal has the variance 2. Averaging over the randomisation leaves counts with less.
    variance = np.clip(np.average((squares - ratio) ** 2, weights=data.weights), 1.0, 2.0) if family.discrete else 2.0
    error = np.sqrt(variance / data.weights.sum())
    if abs(_normal_score((ratio - 1) / error, 2 * error)) < _UNLIKELY or 1 / _DISPERSION < ratio < _DISPERSION:
        return
    if ratio < 1 and family.discrete:
        advice = "Intervals are too wide. Look for duplicated rows or a ceiling on the counts, which binomial has."
    elif not family.discrete:
        advice = "Try student_t for outliers, or another family for skew. Free the noise if priors= constrains it."
    elif model.likelihood.parameters:
        advice = "Look for missing covariates, groups or outliers, or add an effect for each row, (1 | row)."
    else:
        advice = (
            f"Try family={'betabinomial' if family.takes_trials else 'negbin'!r}, or an effect for each row, (1 | row)."
        )
    yield Finding(
        "dispersion",
        f"The response is {'over' if ratio > 1 else 'under'}dispersed: the residuals' variance is {ratio:.2f}, not 1.",
        ratio,
        advice,
    )


def _zeros(model: Model, chance: Floats) -> Iterator[Finding]:
    data = model.likelihood.observations
    if not chance.any() or (model.family.takes_trials and data.binary):
        return
    seen, expected = data.weights @ (data.y == 0), data.weights @ chance
    sd = np.sqrt(data.weights @ (chance * (1 - chance)) + 1e-12)
    skewness = data.weights @ (chance * (1 - chance) * (1 - 2 * chance)) / sd**3
    if seen > max(_ZEROS * expected, 1) and _normal_score((seen - expected - 0.5) / sd, skewness) > _UNLIKELY:
        yield Finding(
            "excess zeros",
            f"There are {seen:,.0f} zeros, where the model expects {expected:,.1f}.",
            seen / max(expected, 1e-12),
            "Add covariates to zero_inflation=."
            if model.zero
            else "Try zero_inflation='~ 1'. Overdispersion makes zeros too, so compare with a family that has it.",
        )


class _Correlation(NamedTuple):
    score: float
    value: float
    within: tuple[str, ...]


def _correlation(links: Links, scores: Floats, weights: Floats) -> _Correlation:
    """The correlation over the pairs of rows in the same or in neighbouring cells.

    The sum of their products is set against its distribution when the residuals' signs are random.
    """
    known = links.cells >= 0
    cells, scores, weights = links.cells[known], scores[known], weights[known]
    close = links.adjacency + sparse.eye_array(size := links.adjacency.shape[0], format="csr")
    squares = scores * scores
    count, first, second, fourth, sixth = (
        np.bincount(cells, weights * power, size) for power in (1.0, scores, squares, squares**2, squares**3)
    )
    pairs, total = count @ (close @ count) - count.sum(), first @ (close @ first) - second.sum()
    around = close @ second
    variance = 2 * (second @ around - fourth.sum())
    if pairs < 1 or variance <= 0:
        return _Correlation(0.0, 0.0, links.within)
    scaled = close * second
    triangles = (scaled @ scaled).multiply(scaled.T).sum() - 3 * fourth @ around + 2 * sixth.sum()
    score = _normal_score(total / np.sqrt(variance), 8 * triangles / variance**1.5)
    return _Correlation(score, total / pairs / (second.sum() / count.sum()), links.within)


def _strongest(axis: Axis, scores: Floats, model: Model) -> _Correlation | None:
    """One-sided, since leaving a row out of a right latent model sets its residual against its neighbours'."""
    found = [_correlation(links, scores, model.likelihood.observations.weights) for links in axis.links]
    return max((each for each in found if each.score > _UNLIKELY and each.value > _CORRELATION), default=None)


def _described(found: _Correlation, axis: Axis) -> str:
    within = f" within the same {show(found.within)}" if found.within else ""
    return f"Residuals that are close in {show(axis.columns)}{within} have a correlation of {found.value:.2f}."


def _in_time(solution: LatentSolution, axis: Axis, scores: Floats) -> Iterator[Finding]:
    if _alternates(solution, axis) or not (found := _strongest(axis, scores, solution.model)):
        return
    time = axis.columns[0]
    if len(found.within) > 1:
        advice = f"Add a term over time for each of these groups, such as ou({time}, group_var=...)."
    elif found.within:
        advice = f"Add ar1({time}, group_var={found.within[0]}), or ou for uneven times, or a random slope on {time}."
    elif axis.terms:
        advice = f"{axis.terms[0].label} leaves this. Add a common or a rougher term, such as ar1({time}), or a cycle."
    else:
        advice = f"Add a term over time, such as rw1({time}), ar1({time}) or ou({time})."
    yield Finding("temporal correlation", _described(found, axis), found.value, advice)


def _alternates(solution: LatentSolution, axis: Axis) -> bool:
    """Whether a term over this time has a negative autocorrelation, which gives right residuals a positive one."""
    model, values = solution.model, solution.weights @ solution.posterior.values
    places = zip(model.specs, solution.assembly.problem.values[1:], strict=True)
    return any((values[own] < -0.1).any() for spec, own in places if spec in axis.terms)


def _in_space(model: Model, axis: Axis, scores: Floats) -> Iterator[Finding]:
    if not (found := _strongest(axis, scores, model)):
        return
    if found.within:
        advice = f"Let the field change with {found.within[0]}, by group_var= or by a space-time interaction."
    elif axis.terms:
        advice = f"{axis.terms[0].label} leaves this. Try a rougher or a finer field, or an effect for each site."
    else:
        advice = f"Add a spatial term, such as gp({', '.join(axis.columns)})."
    yield Finding("spatial correlation", _described(found, axis), found.value, advice)
