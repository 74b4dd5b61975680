"""Terms that vary over time, and smooths of a covariate."""

from nestlap.terms.temporal.specs import smooth, temporal_ar1, temporal_ou, temporal_rw1, temporal_rw2

__all__ = ["smooth", "temporal_ar1", "temporal_ou", "temporal_rw1", "temporal_rw2"]
