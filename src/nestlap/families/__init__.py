"""Distributions for the response: row-wise log densities, their derivatives, and simulation."""

from nestlap.errors import lists_its_options, unknown
from nestlap.families.beta import Beta
from nestlap.families.betabinomial import BetaBinomial
from nestlap.families.binomial import Binomial
from nestlap.families.gamma import Gamma
from nestlap.families.gaussian import Gaussian
from nestlap.families.links import Cloglog, Identity, Link, Log, Logit, Probit
from nestlap.families.lognormal import LogNormal
from nestlap.families.negbin import NegativeBinomial
from nestlap.families.observations import Observations
from nestlap.families.poisson import Poisson
from nestlap.families.protocol import Family, Rows
from nestlap.families.student_t import StudentT
from nestlap.families.tweedie import Tweedie
from nestlap.families.zero_inflation import ZeroInflated

__all__ = [
    "FAMILIES",
    "Cloglog",
    "Family",
    "Identity",
    "Link",
    "Log",
    "Logit",
    "Observations",
    "Probit",
    "Rows",
    "ZeroInflated",
    "family",
]

FAMILIES: dict[str, Family] = {
    kind.name: kind()
    for kind in (Gaussian, Binomial, Poisson, NegativeBinomial, Gamma, Beta, LogNormal, StudentT, BetaBinomial, Tweedie)
}


@lists_its_options
def family(name: str | Family, link: str | Link | None = None) -> Family:
    """Choose the response's distribution and its link.

    Parameters
    ----------
    name : str or Family
        One of "gaussian", "binomial", "poisson", "negbin", "gamma", "beta", "lognormal", "student_t",
        "betabinomial" and "tweedie", or an instance of a family of your own.
    link : str, optional
        "logit" (the default), "probit" or "cloglog" for the binomial, beta-binomial and beta families.
        The others have one link each.

    Returns
    -------
    Family
        What `fit` takes as `family=`.

    Examples
    --------
    >>> family("binomial", link="probit")
    Binomial(link=Probit())
    """
    chosen = FAMILIES.get(name) if isinstance(name, str) else name
    if not isinstance(chosen, Family):
        raise unknown("family", name, FAMILIES)
    return chosen if link is None else chosen.with_link(link)
