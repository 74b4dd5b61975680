"""The simulation of Murakami et al. (arXiv 2605.01157): `cf` beside `gp` and mgcv.

    python benchmarks/coarse_to_fine.py simulation [--designs ...] [--sizes ...] [--replicates N] [--methods ...]
    python benchmarks/coarse_to_fine.py bands      # the three parts of a multiscale field, recovered
    python benchmarks/coarse_to_fine.py layouts    # the cost of clustered, repeated, thin and lonlat sites

Errors and coverage of η are for 2,000 new sites. Every figure is a mean over replicates.
"""

import argparse
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.ndimage import map_coordinates
from scipy.spatial.distance import cdist
from scipy.special import expit

import nestlap as nl

NEW_SITES = 2000
SLOPES = pd.Series({"x1": 1.0, "x2": -0.5})
Z95 = 1.959964


class Design(NamedTuple):
    family: str
    intercept: float
    bandwidths: tuple[float, ...] = (0.1,)
    log_exposure_sd: float = 0.0


DESIGNS = {
    "rare": Design("poisson", -1.5),
    "common": Design("poisson", 0.5),
    "three_scales": Design("poisson", 0.5, bandwidths=(0.3, 0.08, 0.02)),
    "binary": Design("binomial", 0.0),
    "small_areas": Design("poisson", -1.5, log_exposure_sd=2.0),
}


def moving_averages(rng, sites, bandwidth, count):
    """Standard normal noise at the sites, smoothed by exp(−d/h) with weights whose squares add up to one."""
    noise = rng.standard_normal((len(sites), count))
    parts = []
    for block in np.array_split(sites, len(sites) // 200 + 1):
        weights = np.exp(cdist(block, sites) / -bandwidth)
        parts.append(weights @ noise / np.linalg.norm(weights, axis=1, keepdims=True))
    return np.concatenate(parts)


def standardised(values):
    return (values - values.mean()) / values.std()


def respond(rng, frame, family):
    """Add the response. `eta` leaves out the offset."""
    eta = frame["eta"] + frame["log_exposure"]
    return frame.assign(y=rng.binomial(1, expit(eta)) if family == "binomial" else rng.poisson(np.exp(eta)))


def simulate(design, size, seed):
    """The paper's design: covariates that are half spatial, and a field with sd 1."""
    rng = np.random.default_rng([size, seed])
    sites = rng.random((size + NEW_SITES, 2))
    x = 0.5 * moving_averages(rng, sites, 0.1, 2) + 0.5 * rng.standard_normal((len(sites), 2))
    field = standardised(sum(standardised(moving_averages(rng, sites, h, 1)[:, 0]) for h in design.bandwidths))
    frame = pd.DataFrame(np.column_stack([sites, x]), columns=["sx", "sy", *SLOPES.index])
    frame["eta"] = design.intercept + x @ SLOPES.to_numpy() + field
    frame["log_exposure"] = design.log_exposure_sd * rng.standard_normal(len(sites))
    return respond(rng, frame, design.family)


def matern(rng, sites, range_, side=2048):
    """A Matérn field (ν = 3/2, variance 1) in the unit square, drawn by FFT on a torus twice as wide."""
    squared = (np.pi * np.fft.fftfreq(side, 1 / side)) ** 2
    root = (12 / range_**2 + squared[:, None] + squared) ** -1.25
    grid = np.fft.ifft2(root * np.fft.fft2(rng.standard_normal(root.shape))).real / np.sqrt(np.mean(root**2))
    return map_coordinates(grid, sites.T * side / 2, order=1)


def three_parts(rng, sites):
    """Counts over a field of three parts with equal variances, and ranges of 0.6, 0.15 and 0.04."""
    ranges = {"broad": 0.6, "medium": 0.15, "local": 0.04}
    frame = pd.DataFrame({name: matern(rng, sites, range_) / np.sqrt(3) for name, range_ in ranges.items()})
    x = rng.standard_normal(len(sites))
    eta = 0.5 + 0.5 * x + frame.sum(axis=1)
    return respond(rng, frame.assign(sx=sites[:, 0], sy=sites[:, 1], x=x, eta=eta, log_exposure=0.0), "poisson")


def timed_fit(formula, data, family="poisson"):
    start = time.perf_counter()
    fit = nl.fit(formula, data, family=family)
    return fit, time.perf_counter() - start


def by_nestlap(term, known, new, family):
    """The seconds that a fit takes, then the mean and sd of the slopes, and of η at the new sites."""
    fit, seconds = timed_fit(f"y ~ x1 + x2 + offset(log_exposure) + {term}(sx, sy)", known, family)
    slopes = fit.summary().loc[SLOPES.index]
    eta = fit.predict(new, type="link")
    return seconds, slopes[["estimate", "std_error"]].to_numpy(), eta[["estimate", "std_error"]].to_numpy()


MGCV = """
arguments <- commandArgs(trailingOnly = TRUE)
known <- read.csv("known.csv")
suppressMessages(library(mgcv))
seconds <- system.time(fit <- bam(
  y ~ x1 + x2 + offset(log_exposure) + s(sx, sy, k = min(200, nrow(known) %/% 4)),
  family = arguments[1], data = known, discrete = TRUE
))[["elapsed"]]
eta <- predict(fit, read.csv("new.csv"), se.fit = TRUE, discrete = FALSE)
result <- rbind(seconds, summary(fit)$p.table[c("x1", "x2"), 1:2], cbind(eta$fit, eta$se.fit))
write.table(result, "result.txt", row.names = FALSE, col.names = FALSE)
"""


def by_mgcv(rscript, known, new, family):
    """The same from a thin plate spline."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        known.to_csv(folder / "known.csv", index=False)
        new.to_csv(folder / "new.csv", index=False)
        (folder / "fit.R").write_text(MGCV)
        subprocess.run([rscript, "fit.R", family], cwd=folder, check=True)
        result = np.loadtxt(folder / "result.txt")
    return result[0, 0], result[1:3], result[3:]


def scores(seconds, slopes, eta, truth):
    slope_errors, errors = slopes[:, 0] - SLOPES.to_numpy(), eta[:, 0] - truth.to_numpy()
    return {
        "rmse": np.sqrt(np.mean(errors**2)),
        "coverage": np.mean(np.abs(errors) < Z95 * eta[:, 1]),
        "slope_error": np.mean(np.abs(slope_errors)),
        "slope_coverage": np.mean(np.abs(slope_errors) < Z95 * slopes[:, 1]),
        "seconds": seconds,
    }


def simulation(options):
    for name in options.designs:
        design = DESIGNS[name]
        for size in options.sizes or (500, 1000, 2000, 3000, 6000, 12_000, 20_000):
            for seed in range(options.replicates):
                frame = simulate(design, size, seed)
                known, new = frame[:size], frame[size:].assign(log_exposure=0.0)
                for method in options.methods:
                    if method == "mgcv":
                        result = by_mgcv(options.rscript, known, new, design.family)
                    else:
                        result = by_nestlap(method, known, new, design.family)
                    yield (name, size, method), scores(*result, new["eta"])


def three_part_scores(frame, size, columns="sx, sy"):
    fit, seconds = timed_fit(f"y ~ x + cf({columns})", frame[:size])
    new = frame[size:]
    errors = fit.predict(new, type="link")["estimate"] - new["eta"]
    return fit, {"rmse": np.sqrt(np.mean(errors**2)), "layers": len(fit.bandwidths), "seconds": seconds}


def bands(options):
    for size in options.sizes or (20_000,):
        for seed in range(options.replicates):
            rng = np.random.default_rng([size, seed])
            frame = three_parts(rng, rng.random((size + NEW_SITES, 2)))
            fit, result = three_part_scores(frame, size)
            new = frame[size:]
            found = fit.scales(new).set_axis(["broad", "medium", "local"], axis=1)
            yield (size,), result | found.corrwith(new[found.columns]).to_dict()


LAYOUTS = {
    "uniform": lambda rng, n: rng.random((n, 2)),
    "clustered": lambda rng, n: rng.choice(rng.uniform(0.1, 0.9, (30, 2)), n) + rng.normal(0, 0.01, (n, 2)),
    "repeated": lambda rng, n: rng.choice(rng.random((n // 20, 2)), n),
    "thin": lambda rng, n: rng.uniform(0, 0.99, (n, 1)) + rng.uniform(0, 0.01, (n, 2)),
    "lonlat": lambda rng, n: rng.random((n, 2)),
}


def layouts(options):
    for size in options.sizes or (20_000,):
        for name, layout in LAYOUTS.items():
            for seed in range(options.replicates):
                rng = np.random.default_rng([size, seed])
                frame = three_parts(rng, layout(rng, size + NEW_SITES))
                frame = frame.assign(lon=30 * frame["sx"], lat=35 + 20 * frame["sy"])
                yield (size, name), three_part_scores(frame, size, "lon, lat" if name == "lonlat" else "sx, sy")[1]


def main():
    studies = {study.__name__: study for study in (simulation, bands, layouts)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--replicates", type=int, default=20, help="the paper has 200")
    parser.add_argument("--sizes", type=int, nargs="+", help="numbers of sites")
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--methods", nargs="+", choices=("cf", "gp", "mgcv"), default=["cf", "gp", "mgcv"])
    parser.add_argument("--rscript", default="Rscript", help="the program that runs mgcv")
    options = parser.parse_args()
    if options.study == "simulation" and "mgcv" in options.methods and not shutil.which(options.rscript):
        parser.error(f"{options.rscript} was not found. Name it with --rscript, or leave mgcv out of --methods.")
    keys, rows = zip(*studies[options.study](options), strict=True)
    table = pd.DataFrame(list(rows), index=pd.MultiIndex.from_tuples(keys))
    print(table.groupby(level=list(range(table.index.nlevels)), sort=False).mean().round(3).to_string())


if __name__ == "__main__":
    main()
