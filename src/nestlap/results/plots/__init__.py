"""Plots of a fit. Only this package imports matplotlib, and only a call of `plot` imports this package."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError("Plots need matplotlib. Install it with: pip install matplotlib") from error

from nestlap.results.plots.choice import plot

__all__ = ["plot"]
