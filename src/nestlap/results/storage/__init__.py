"""Solutions in files: the recipe and the fitted arrays, from which the model is built again."""

from nestlap.results.storage.solutions import restore, save

__all__ = ["restore", "save"]
