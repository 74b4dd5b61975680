"""Fit many small random models on awkward data, and list every one that goes wrong.

    python benchmarks/stress.py [--models 2000] [--first 0] [--jobs 2] [--rscript Rscript]

A model goes wrong if it crashes, hangs, or presents a number that is not finite. Gaussian fits are
compared with dense algebra, the default mode's evidence with Laplace's and, given --rscript, maximum-likelihood fits
with grouped terms with glmmTMB.
"""

import argparse
import shlex
import subprocess
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import special, stats

import nestlap as nl

GROUPED = ["(1 | g)", "(1 + x | g)", "(1 + x || g)", "(1 | g/h)", "(1 | g) + (1 | h)"]
TEMPORAL = ["rw1(t)", "rw2(t)", "ar1(t)", "ou(when)", "rw2(t, cyclic=True)", "z:rw1(t)", "s(z)"]
TEMPORAL += ["ar1(t, group_var=g)", "ou(when, group_var=g)", "rw1(t, group_var=g)"]
SPATIAL = ["icar(region, W)", "bym2(region, W)", "car(region, W)", "gp(east, north)", "icar(region, W):ar1(t)"]
SPATIAL += ["gp(east, north, nu=0.5, approx='nngp')"]
RESPONSES = {
    "gaussian": lambda rng, eta, n: rng.normal(eta) * 10.0 ** rng.integers(-4, 7),
    "binomial": lambda rng, eta, n: rng.binomial(n, special.expit(eta)),
    "poisson": lambda rng, eta, n: rng.poisson(np.exp(eta.clip(max=18))),
    "negbin": lambda rng, eta, n: rng.poisson(
        np.exp(eta.clip(max=18)) * rng.gamma(*rng.choice([(2, 0.5), (1e6, 1e-6)]), len(n))
    ),
    "gamma": lambda rng, eta, n: rng.gamma(3, np.exp(eta)),
    "beta": lambda rng, eta, n: rng.beta(10 * special.expit(eta) + 0.1, 10 * special.expit(-eta) + 0.1).clip(
        1e-6, 1 - 1e-6
    ),
    "lognormal": lambda rng, eta, n: rng.lognormal(eta, 0.5),
    "student_t": lambda rng, eta, n: eta + rng.standard_t(4, len(n)),
    "betabinomial": lambda rng, eta, n: rng.binomial(n, special.expit(eta + rng.normal(0, 0.7, len(n)))),
    "tweedie": lambda rng, eta, n: rng.gamma(2 * rng.poisson(np.exp(0.5 * eta)), np.exp(0.5 * eta) / 2),
}
R_FAMILIES = {"gaussian": "gaussian", "binomial": "binomial", "poisson": "poisson", "negbin": "nbinom2"}
GLMMTMB = """
suppressMessages(library(glmmTMB)); folder <- commandArgs(TRUE)[1]; cases <- read.csv(file.path(folder, "cases.csv"))
for (i in seq_len(nrow(cases))) {
  d <- read.csv(file.path(folder, paste0(cases$seed[i], ".csv"))); d$g <- factor(d$g); d$h <- factor(d$h)
  fit <- try(suppressWarnings(glmmTMB(as.formula(cases$formula[i]), d, family = get(cases$family[i]))), TRUE)
  cat(if (inherits(fit, "try-error")) NaN else sprintf("%.6f", -fit$fit$objective), "\\n")
}
"""


def draw(seed):
    """A formula, its data and the options of its fit."""
    rng = np.random.default_rng(seed)
    rows = int(rng.choice([12, 30, 80, 200]))
    groups = int(rng.choice([1, 2, 5, 15, rows], p=[0.05, 0.1, 0.35, 0.4, 0.1]))
    g, h, t, region, site = (rng.permutation(rows) % levels for levels in (groups, 3, 8, 9, 12))
    x, z, sites = rng.standard_t(rng.choice([2, 30]), rows).clip(-8, 8), rng.normal(size=rows), rng.random((12, 2))
    sds = rng.choice([0, 0.3, 1, 3], 3, p=[0.3, 0.3, 0.3, 0.1])
    eta = rng.choice([-4, -1, 0, 2, 14], p=[0.1, 0.3, 0.3, 0.25, 0.05]) + rng.choice([0, 0.5, 2]) * np.tanh(x)
    eta = eta + rng.normal(0, sds[0], groups)[g] + sds[1] * np.sin(t / 2) + sds[2] * np.cos(region + sites[site, 0])
    family = str(rng.choice(list(RESPONSES), p=[0.2, 0.2, 0.18] + [0.06] * 7))
    n = rng.integers(1, 2 if family == "binomial" and rng.random() < 0.6 else 12, rows)
    y = RESPONSES[family](rng, eta, n).astype(float)
    if family in ("poisson", "binomial", "negbin") and rng.random() < 0.15:
        y[h == 0] = 0  # a level with only zeros
    y[rng.random(rows) < rng.choice([0, 0.1])] = np.nan
    x = x * 10.0 ** rng.integers(-3, 4) + rng.choice([0, 2000], p=[0.85, 0.15])
    when = t + rng.random(rows) * rng.choice([0, 1e-7, 1])
    columns = {"y": y, "n": n, "x": x, "z": z, "g": g, "h": h, "f": np.array(list("abc"))[h], "t": t, "when": when}
    data = pd.DataFrame({**columns, "region": region, "east": sites[site, 0], "north": sites[site, 1]})
    terms = [
        rng.choice(pool) for pool, chance in ((GROUPED, 0.6), (TEMPORAL, 0.45), (SPATIAL, 0.3)) if rng.random() < chance
    ]
    options = {"family": family, "mode": str(rng.choice(["auto", "ml", "laplace", "ep"], p=[0.55, 0.35, 0.05, 0.05]))}
    if "binomial" in family:
        options["trials"] = "n"
    if family in ("poisson", "negbin") and rng.random() < 0.15:
        options["zero_inflation"] = "~ 1"
    return " + ".join([f"y ~ {rng.choice(['1', 'x', 'x + f'])}", *terms]), data, options


def dense_miss(fit, formula, data):
    """How far a Gaussian fit's maximised likelihood is from the dense one at its own estimates."""
    seen = data.dropna()
    covariance = fit.latent_covariance(seen).to_numpy() + fit.theta["gaussian.sd"].item() ** 2 * np.eye(len(seen))
    residual = (seen["y"] - fit.predict(seen, effects="none")["estimate"]).to_numpy()
    if "rw2(t)" in formula or "s(z)" in formula or np.linalg.cond(covariance) > 1e9:
        return None  # a linear part that belongs to its term's effect, or a matrix too singular to trust
    return abs(stats.multivariate_normal.logpdf(residual, cov=covariance) - fit.logLik())


def attempt(seed):
    formula, data, options = draw(seed)
    W = {0: [1, 5], 1: [2], 2: [3], 3: [4], 4: [5], 5: [], 6: [7], 7: [], 8: []}  # noqa: F841 (the formulas name it)
    record, start = {"seed": seed, "formula": formula, "rows": len(data), **options}, time.perf_counter()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            warnings.simplefilter("ignore", nl.ModelWarning)
            control = nl.Control(threads=1, progress=False)
            fit = nl.fit(formula, data, control=control, **options)
            tables = [fit.summary(), fit.predict(), fit.hyper().filter(regex="(?<!precision)$", axis=0)]
            finite = np.isfinite(fit.logLik()) and all(np.isfinite(table).all(axis=None) for table in tables)
            record |= {"outcome": "not finite" if not finite else "converged" if fit.converged else "not converged"}
            record |= {"loglik": fit.logLik(), "fell back": "fell back" in fit.selection_reason, "report": repr(fit)}
            if options["mode"] == "auto":
                with suppress(nl.ModelError):
                    plain = nl.fit(formula, data, control=control, **options | {"mode": "nested_laplace"})
                    record["leap"] = fit.logLik() - plain.logLik() if plain.converged else np.nan
            if options["family"] == "gaussian" and options["mode"] == "ml":
                record["dense miss"] = dense_miss(fit, formula, data)
    except nl.ModelError as error:
        record |= {"outcome": "refused", "detail": str(error)[:110]}
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        record |= {"outcome": "crashed", "detail": f"{error!r:.70} at {Path(place.filename).name}:{place.lineno}"}
    return record | {"seconds": time.perf_counter() - start}


def against_glmmtmb(results, rscript):
    """Our maximised likelihood less glmmTMB's, for the models that it can fit."""
    grouped = results["formula"].str.fullmatch(r"y ~ [1xf +]+( \+ \(1[^()]*\))+")
    same = results[
        grouped & (results["mode"] == "ml") & results["family"].isin(R_FAMILIES) & results["zero_inflation"].isna()
    ]
    same = same[same["outcome"] == "converged"]
    with tempfile.TemporaryDirectory() as folder:
        for seed in same["seed"]:
            draw(seed)[1].dropna().to_csv(Path(folder) / f"{seed}.csv", index=False)
        formulas = same["formula"].where(
            same["family"] != "binomial", same["formula"].str.replace("y ~", "cbind(y, n - y) ~")
        )
        same.assign(formula=formulas, family=same["family"].map(R_FAMILIES))[["seed", "formula", "family"]].to_csv(
            Path(folder) / "cases.csv"
        )
        (Path(folder) / "fit.R").write_text(GLMMTMB)
        output = subprocess.run(
            [*shlex.split(rscript), str(Path(folder) / "fit.R"), folder], capture_output=True, text=True, check=True
        )
    return (same.set_index("seed")["loglik"] - np.array(output.stdout.split(), dtype=float)).dropna()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--rscript")
    args = parser.parse_args()
    seeds = range(args.first, args.first + args.models)
    results = pd.DataFrame(
        Parallel(args.jobs, timeout=300 if args.jobs > 1 else None)(delayed(attempt)(seed) for seed in seeds)
    )
    results = results.reindex(
        columns=results.columns.union(["detail", "dense miss", "leap", "zero_inflation"], sort=False)
    )
    print(dict(Counter(results["outcome"])), f"fell back on Laplace: {results['fell back'].sum()}")
    print(f"seconds: median {results['seconds'].median():.2f}, most {results['seconds'].max():.1f}")
    print(f"against dense algebra: {results['dense miss'].count()} fits, worst miss {results['dense miss'].max():.1e}")
    leaps = results["leap"].dropna()
    print(f"log evidence less Laplace's: {len(leaps)} fits, over 5 in", leaps[leaps.abs() > 5].round(1).to_dict())
    wrong = (results["outcome"] != "converged") | (results["dense miss"] > 1e-3) | (results["seconds"] > 10)
    for row in results[wrong].astype(object).fillna("").to_dict("records"):
        print(
            *(row[key] for key in ("seed", "outcome", "family", "mode", "rows", "formula", "detail")),
            f"{row['seconds']:.1f} s",
            sep=" | ",
        )
    if args.rscript:
        gains = against_glmmtmb(results, args.rscript)
        print(
            f"against glmmTMB: {len(gains)} fits, {(gains.abs() <= 0.02).sum()} within 0.02, "
            f"{(gains > 0.02).sum()} higher"
        )
        print("lower:", gains[gains < -0.02].round(2).to_dict())
