"""Mixed models with grouped, temporal and spatial effects, by nested Laplace approximation."""

from nestlap.control import Control
from nestlap.errors import ModelError, ModelWarning
from nestlap.families import family
from nestlap.fitting import fit
from nestlap.loading import load
from nestlap.results.coarse_to_fine_fit import CoarseToFineFit
from nestlap.results.comparison import compare_models
from nestlap.results.criticism.scores import Score
from nestlap.results.fit import Fit
from nestlap.terms.areal import adjacency_from_polygons, spatial_bym2, spatial_car, spatial_icar
from nestlap.terms.coarse_to_fine import spatial_cf
from nestlap.terms.gp import spatial_gp
from nestlap.terms.interaction import iid, spatiotemporal
from nestlap.terms.temporal import smooth, temporal_ar1, temporal_ou, temporal_rw1, temporal_rw2
from nestlap.workflows import cross_validate, fit_by, rolling_origin, spatial_blocks

__version__ = "0.1.0"

__all__ = [
    "CoarseToFineFit",
    "Control",
    "Fit",
    "ModelError",
    "ModelWarning",
    "Score",
    "adjacency_from_polygons",
    "compare_models",
    "cross_validate",
    "family",
    "fit",
    "fit_by",
    "iid",
    "load",
    "rolling_origin",
    "smooth",
    "spatial_blocks",
    "spatial_bym2",
    "spatial_car",
    "spatial_cf",
    "spatial_gp",
    "spatial_icar",
    "spatiotemporal",
    "temporal_ar1",
    "temporal_ou",
    "temporal_rw1",
    "temporal_rw2",
]
