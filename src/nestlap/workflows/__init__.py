"""Many fits of one model, on joblib: cross-validation, and one fit for each group."""

from nestlap.workflows.by_group import Fits, fit_by
from nestlap.workflows.folds import rolling_origin, spatial_blocks
from nestlap.workflows.validation import CrossValidation, cross_validate

__all__ = ["CrossValidation", "Fits", "cross_validate", "fit_by", "rolling_origin", "spatial_blocks"]
