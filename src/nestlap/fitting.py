"""`fit`, which wires a model to its fitter and its result."""

import sys
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nestlap.assembly import Assembly, assemble
from nestlap.control import Control
from nestlap.errors import ModelError, lists_its_options, unknown, warn
from nestlap.inference.approximation import Unsettled
from nestlap.inference.bayes import Bayes
from nestlap.inference.maximum_likelihood import MaximumLikelihood
from nestlap.inference.posterior import Posterior
from nestlap.linalg import NotPositiveDefinite
from nestlap.model import Model
from nestlap.results.coarse_to_fine_fit import CoarseToFineFit
from nestlap.results.fit import Fit
from nestlap.results.latent_solution import LatentSolution
from nestlap.results.multiscale_solution import solve_multiscale
from nestlap.terms.coarse_to_fine import CoarseToFine
from nestlap.workers import Workers

_MODES = ("auto", "nested_laplace", "ep", "laplace", "ml")
_MOST_REFINEMENTS = 4
_SEPARATED = 1e4  # a variance of the predictor that only a likelihood with no maximum leaves


@lists_its_options
def fit(
    formula: str,
    data: Any,
    family: Any = "gaussian",
    *,
    temporal: Any = None,
    spatial: Any = None,
    latent: Any = None,
    trials: Any = None,
    weights: Any = None,
    zero_inflation: str | None = None,
    priors: Mapping[str, Any] | None = None,
    mode: str = "auto",
    control: Control | None = None,
) -> Fit | CoarseToFineFit:
    """Fit a generalized linear mixed model.

    Parameters
    ----------
    formula : str
        Such as ``"y ~ x + (1 | site) + rw1(year) + offset(log(effort))"``.
    data : DataFrame
        A pandas or polars frame, or a dict of arrays.
    family : str or Family
        "gaussian", "binomial", "poisson", "negbin", "gamma", "beta", "lognormal", "student_t",
        "betabinomial" or "tweedie", or the result of `family` for another link.
    temporal, spatial, latent : term or list of terms, optional
        Latent terms beside those in the formula.
    trials, weights : str or array, optional
        The number of trials in each row, and how many times each row occurred.
    zero_inflation : str, optional
        A one-sided formula for the probability of an extra zero, such as ``"~ 1"``.
    priors : dict, optional
        From the name of a coefficient or hyperparameter to a frozen `scipy.stats` distribution, or
        to a number that fixes it.
    mode : {"auto", "nested_laplace", "ep", "laplace", "ml"}
        "auto" is nested Laplace, refined by expectation propagation where that is measurably off.
        "laplace" is one Gaussian at the hyperparameters' mode, and "ml" is maximum likelihood.
    control : Control, optional

    Returns
    -------
    Fit
        Or a `CoarseToFineFit`, for a model with a ``cf`` term.

    Raises
    ------
    ModelError
        If the input cannot be fitted. The message names the cause and the remedy.
    """
    terms = {"temporal": temporal, "spatial": spatial, "latent": latent}
    rows = {"trials": trials, "weights": weights, "zero_inflation": zero_inflation}
    return fit_in_scope(
        callers_scope(3), formula, data, family, **terms, **rows, priors=priors, mode=mode, control=control
    )


def callers_scope(depth: int = 2) -> Mapping[str, Any]:
    """The names that can be seen so many calls up: by default, by the caller of the calling function."""
    frame = sys._getframe(depth)
    return ChainMap(dict(frame.f_locals), frame.f_globals)


def checked_control(mode: str, control: Control | None) -> Control:
    """The control to use, once it and the mode are known to be valid."""
    if mode not in _MODES:
        raise unknown("mode", mode, _MODES)
    control = Control() if control is None else control
    if not isinstance(control, Control):
        raise ModelError(f"control must be a nestlap.Control, such as Control(threads=1), not {control!r}.")
    return control


def fit_in_scope(
    scope: Mapping[str, Any],
    formula: str,
    data: Any,
    family: Any = "gaussian",
    *,
    mode: str = "auto",
    control: Control | None = None,
    **options: Any,
) -> Fit | CoarseToFineFit:
    """`fit`, with the formula's functions and term options looked up in `scope`."""
    control = checked_control(mode, control)
    with Workers(control.threads, control.progress) as workers:
        model = Model(formula, data, family, maximum_likelihood=mode == "ml", scope=scope, **options)
        if any(isinstance(spec, CoarseToFine) for spec in model.specs):
            return _flagged(CoarseToFineFit(solve_multiscale(model, mode, control)))
        try:
            model, assembly, posterior = _solve(model, mode, control, workers)
        except (Unsettled, NotPositiveDefinite, np.linalg.LinAlgError):
            raise ModelError(
                "The latent effects could not be solved for. Check for extreme values in the response or the offset, "
                "and for hyperparameters that priors= fixes far from the scale of the data."
            ) from None
    if mode == "ml" and np.trace(posterior.fixed_covariances[0]) > _SEPARATED * model.scale**2:
        warn(
            "The likelihood has no maximum in some coefficient, as when a level has only zeros or a covariate "
            "separates the outcomes. Its estimate and standard error mean nothing. The default mode gives it a "
            "one-sided posterior."
        )
    return _flagged(Fit(LatentSolution(model, control, posterior, assembly)))


def _flagged(result: Fit | CoarseToFineFit) -> Fit | CoarseToFineFit:
    if not result.converged:
        warn("The search for the hyperparameters did not converge, so this fit may be wrong. Try a simpler model.")
    return result


def _solve(model: Model, mode: str, control: Control, workers: Workers) -> tuple[Model, Assembly, Posterior]:
    """Find the hyperparameters, refine any term that is too coarse for them, and go on to the posterior."""
    parameters, search = model.parameters, MaximumLikelihood if mode == "ml" else partial(Bayes, mode=mode)
    for refinement in range(_MOST_REFINEMENTS + 1):
        assembly = assemble(model, control.solver, mode == "ml")
        workers.expect(assembly.problem.structure.undivided_flops, assembly.problem.structure.entries)
        found = search(assembly.problem, parameters, workers)
        values, site_of_row = found.best.prior.values, assembly.site_of_row
        information = (found.best.sites.curvature / np.bincount(site_of_row))[site_of_row]
        own_values = zip(model.terms, assembly.problem.values[1:], strict=True)
        finer = [term.refined(values[own], information) for term, own in own_values]
        if not any(finer) or refinement == _MOST_REFINEMENTS:
            break
        model = model.with_specs(tuple(new or old for new, old in zip(finer, model.specs, strict=True)))
        parameters = tuple(replace(each, start=start) for each, start in zip(model.parameters, values, strict=True))
    if isinstance(found, MaximumLikelihood):
        return model, assembly, found.posterior()
    return model, assembly, found.posterior(assembly.groupings, control.tolerance)
