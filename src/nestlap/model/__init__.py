"""A formula, data and priors, checked and turned into the parts that the engine fits."""

from nestlap.model.model import Model
from nestlap.model.placed import Placed
from nestlap.model.recipe import Recipe

__all__ = ["Model", "Placed", "Recipe"]
