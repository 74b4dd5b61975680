"""Sparse symmetric algebra: one analysis, then factors, solves and selected inverses. It knows no statistics."""

from nestlap.linalg.design import Design
from nestlap.linalg.factor import Factor, NotPositiveDefinite
from nestlap.linalg.structure import Structure

__all__ = ["Design", "Factor", "NotPositiveDefinite", "Structure"]
