"""The coarse-to-fine fitter: a spatial field as a sum of layers, each half as wide as the one before."""

from nestlap.multiscale.field import MultiscaleFit
from nestlap.multiscale.fitting import fit_multiscale

__all__ = ["MultiscaleFit", "fit_multiscale"]
