"""The text of a formula, split into a response, fixed effects, offsets and latent terms."""

from nestlap.formula.latent import TERMS, latent_specs
from nestlap.formula.syntax import Formula, expand_dot, parse, parse_one_sided

__all__ = ["TERMS", "Formula", "expand_dot", "latent_specs", "parse", "parse_one_sided"]
