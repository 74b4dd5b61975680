"""The outcome of inference, as plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nestlap.arrays import Floats
from nestlap.inference.approximation import Approximation, Sites
from nestlap.workers import spread


class Component(NamedTuple):
    """An approximation without its factor, which is too large to keep for every point."""

    values: Floats
    centre: Floats
    mean: Floats
    sites: Sites
    resume: Sites
    skew: Floats
    fixed_covariance: Floats

    @classmethod
    def of(cls, found: Approximation) -> "Component":
        """What is kept of an approximation. The sites of a quadratic likelihood follow from the values."""
        problem = found.prior.problem
        sites = Sites(np.zeros(0), np.zeros(0)) if problem.likelihood.quadratic else found.sites
        fixed_covariance = found.covariance.columns(problem.fixed)[problem.fixed]
        return cls(
            found.prior.values, found.centre, found.mean, sites, found.resume or sites, found.skew, fixed_covariance
        )


@dataclass(frozen=True)
class Posterior:
    """A mixture over M points of the hyperparameters, of skewed Gaussians over the N nodes.

    Attributes
    ----------
    weights : ndarray of shape (M,)
    values : ndarray of shape (M, D)
        Every hyperparameter, the fixed ones too.
    centres, means : ndarray of shape (M, N)
    site_linear, site_curvature : ndarray of shape (M, sites)
        The quadratic stand-ins for the likelihood. They have no columns where it is itself quadratic.
    fixed_covariances : ndarray of shape (M, p, p)
    skew : ndarray
        The sites' weights in third cumulants, at the point `typical`. Empty where there is no skew.
    typical : int
        The point nearest to the centre of the hyperparameters' posterior.
    sampling : ndarray of shape (N, q)
        Under maximum likelihood, the root of the covariance that the estimates' errors add.
    sample_values, sample_weights : ndarray
        A large weighted sample of the hyperparameters.
    log_evidence : float
        Under maximum likelihood, the maximised log-likelihood.
    backend, reason : str
    converged : bool
    """

    weights: Floats
    values: Floats
    centres: Floats
    means: Floats
    site_linear: Floats
    site_curvature: Floats
    fixed_covariances: Floats
    skew: Floats
    typical: int
    sampling: Floats
    sample_values: Floats
    sample_weights: Floats
    log_evidence: float
    backend: str
    reason: str
    converged: bool

    @classmethod
    def of(cls, components: Sequence[Component], **rest: Any) -> "Posterior":
        """Stack components."""
        fields = (
            (c.values, c.centre, c.mean, c.sites.linear, c.sites.curvature, c.fixed_covariance) for c in components
        )
        work = 10.0 * len(components) * len(components[0].sites.linear)
        names = "values", "centres", "means", "site_linear", "site_curvature", "fixed_covariances"
        stacks: list[Any] = spread(np.array, zip(*fields, strict=True), work)
        return cls(**dict(zip(names, stacks, strict=True)), **rest)
