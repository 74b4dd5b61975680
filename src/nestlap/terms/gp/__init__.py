"""The Matérn Gaussian process, exact and approximated."""

from nestlap.terms.gp.spec import GaussianProcess, spatial_gp

__all__ = ["GaussianProcess", "spatial_gp"]
