"""What every method returns for one vector of hyperparameters."""

from dataclasses import dataclass

from nestlap.arrays import Floats
from nestlap.inference.covariance import Covariance
from nestlap.inference.problem import Prior


class Unsettled(ArithmeticError):
    """An iteration did not converge at these hyperparameters."""


@dataclass(frozen=True)
class Sites:
    """A quadratic stand-in for each row's log density: ``linear * η - curvature * η² / 2``."""

    linear: Floats
    curvature: Floats

    @classmethod
    def through(cls, eta: Floats, slope: Floats, curvature: Floats) -> "Sites":
        """The sites that have a given slope at η."""
        return cls(slope + curvature * eta, curvature)

    def slope(self, eta: Floats) -> Floats:
        """Their slope at η."""
        return self.linear - self.curvature * eta


@dataclass(frozen=True)
class Approximation:
    """p(x | y, θ) as a Gaussian with a skew, and log p(y | θ).

    Attributes
    ----------
    prior : Prior
    log_evidence : float
    gradient : ndarray
        The derivative of `log_evidence` by each hyperparameter's value.
    centre, mean : ndarray
        The centre of the prior times the sites, and the best estimate of the posterior mean.
    sites : Sites
    covariance : Covariance
    skew : ndarray
        A weight γ for each row. Any combination z of the nodes has the third cumulant Σ γ cov(z, η)³.
    resume : Sites, optional
        EP's own fixed point, where `sites` have been corrected beyond it.
    """

    prior: Prior
    log_evidence: float
    gradient: Floats
    centre: Floats
    mean: Floats
    sites: Sites
    covariance: Covariance
    skew: Floats
    resume: Sites | None = None
