"""Small simulated models that cover every term and family. A new term or family joins the tests here."""

import numpy as np
import pandas as pd
from scipy.special import expit

import nestlap as nl

# A ring of six regions, a pair and an island.
W = {0: [1, 5], 1: [2], 2: [3], 3: [4], 4: [5], 5: [], 6: [7], 7: [], 8: []}

TERMS = {
    "none": "",
    "intercepts": "(1 | g)",
    "slopes": "(1 + x | g)",
    "uncorrelated": "(1 + x || g)",
    "nested": "(1 | g/h)",
    "crossed": "(1 | g) + (1 | h)",
    "rw1": "rw1(t)",
    "rw2": "rw2(t)",
    "cyclic_rw1": "rw1(t, cyclic=True)",
    "cyclic_rw2": "rw2(t, cyclic=True)",
    "ar1": "ar1(t)",
    "ou": "ou(when)",
    "panel_rw1": "rw1(t, group_var=g)",
    "panel_rw2": "rw2(t, group_var=g)",
    "panel_ar1": "(1 | g) + ar1(t, group_var=g)",
    "panel_ou": "ou(when, group_var=g)",
    "drift": "z:rw1(t)",
    "smooth": "s(z, k=8)",
    "icar": "icar(region, W) + rw1(t)",
    "bym2": "bym2(region, W)",
    "car": "car(region, W)",
    "exact": "gp(east, north, approx='exact')",
    "nngp": "gp(east, north, nu=0.5, approx='nngp')",
    "hsgp": "gp(east, north, nu=2.5, approx='hsgp')",
    "type_iv": "icar(region, W):rw1(t)",
    "evolving_gp": "gp(east, north, approx='exact'):ar1(t)",
}

FAMILIES = {
    "gaussian": ("real", {}),
    "binomial": ("successes", {"trials": "n"}),
    "probit": ("binary", {"family": nl.family("binomial", link="probit")}),
    "cloglog": ("binary", {"family": nl.family("binomial", link="cloglog")}),
    "poisson": ("count", {}),
    "negbin": ("count", {}),
    "gamma": ("positive", {}),
    "beta": ("share", {}),
    "lognormal": ("positive", {}),
    "student_t": ("real", {}),
    "betabinomial": ("successes", {"trials": "n"}),
    "tweedie": ("amount", {}),
    "inflated": ("sparse", {"family": "poisson", "zero_inflation": "~ 1"}),
    "hurdle": ("amount", {"family": "gamma", "zero_inflation": "~ 1 + z"}),
}


def frame(rows=120, seed=0):
    rng = np.random.default_rng(seed)
    g, h, t, region, site = (rng.permutation(rows) % levels for levels in (10, 4, 6, 9, 20))
    x, z, sites = rng.normal(size=rows), rng.normal(size=rows), rng.random((20, 2))
    eta = 0.3 + 0.5 * x + rng.normal(0, 0.5, 10)[g] + 0.4 * np.sin(t) + 0.3 * np.cos(region) + sites[site, 0] - 0.5
    n, count, positive = rng.integers(1, 8, rows), rng.poisson(np.exp(eta)), rng.gamma(4, np.exp(eta) / 4)
    present = rng.random(rows) < 0.7
    return pd.DataFrame(
        {
            "real": eta + 0.5 * rng.standard_t(8, rows),
            "binary": rng.binomial(1, expit(eta)),
            "successes": rng.binomial(n, expit(eta)),
            "count": count,
            "sparse": count * present,
            "positive": positive,
            "amount": positive * present,
            "share": rng.beta(8 * expit(eta), 8 * expit(-eta)),
            "n": n,
            "x": x,
            "z": z,
            "g": g,
            "h": h,
            "t": t,
            "when": t + rng.random(rows).round(1),
            "region": region,
            "east": sites[site, 0],
            "north": sites[site, 1],
        }
    )


def arguments(term, family):
    """The formula and the keywords of `fit`."""
    response, options = FAMILIES[family]
    return " + ".join(filter(None, [f"{response} ~ x", TERMS[term]])), {"family": family, **options}


def fit(term, family, data=None, **options):
    formula, keywords = arguments(term, family)
    return nl.fit(formula, frame() if data is None else data, **keywords, **options)


# Every term under a quadratic and another likelihood, and every family under two terms.
CASES = sorted(
    {(term, family) for term in TERMS for family in ("gaussian", "poisson")}
    | {(term, family) for term in ("slopes", "rw1") for family in FAMILIES}
)
