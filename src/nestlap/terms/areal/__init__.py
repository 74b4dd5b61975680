"""Terms that vary over the regions of a neighbourhood graph."""

from nestlap.terms.areal.adjacency import adjacency_from_polygons
from nestlap.terms.areal.specs import spatial_bym2, spatial_car, spatial_icar

__all__ = ["adjacency_from_polygons", "spatial_bym2", "spatial_car", "spatial_icar"]
