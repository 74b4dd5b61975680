"""Plots of a fit. Only this package imports matplotlib, and only a call of `plot` imports this package."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError("Plots need matplotlib, which is the plot extra: pip install 'nestlap[plot]'.") from error

from nestlap.results.plots.choice import plot

__all__ = ["plot"]
