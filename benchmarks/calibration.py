"""Simulation-based calibration: do the default posterior's intervals cover as often as they say?

    python benchmarks/calibration.py [MODEL ...] [--sets 500] [--first 0] [--jobs 2] [--mode auto]

Each data set is simulated, by dense algebra, from parameters drawn from the priors that its fit is then given.
An exact posterior's intervals cover those parameters at their nominal rate. A coverage more than three
Monte Carlo errors from that rate is a miss, and the exit status says whether any fit failed or missed.
"""

import argparse
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import special, stats
from scipy.spatial.distance import cdist

import nestlap as nl

LEVELS = (0.5, 0.95)
ERRORS_ALLOWED = 3
SIDE = 6
CHAIN = np.eye(SIDE, k=1) + np.eye(SIDE, k=-1)
LATTICE = np.kron(CHAIN, np.eye(SIDE)) + np.kron(np.eye(SIDE), CHAIN)


def scaled_covariance(structure):
    """An intrinsic term's covariance under its constraints, with variances of geometric mean one."""
    covariance = np.linalg.pinv(structure, rcond=1e-10, hermitian=True)
    return covariance / stats.gmean(np.diag(covariance))


def normal(rng, covariance):
    return rng.multivariate_normal(np.zeros(len(covariance)), covariance, method="eigh")


def binary_panel(rng, truth):
    subjects, visits = 50, 4
    subject = np.repeat(range(subjects), visits)
    x, treated = rng.normal(size=len(subject)), subject % 2
    eta = truth["Intercept"] + truth["x"] * x + truth["treated"] * treated
    eta += rng.normal(0, truth["id.sd"], subjects)[subject]
    y = rng.binomial(1, special.expit(eta))
    return pd.DataFrame({"y": y, "eta": eta, "x": x, "treated": treated, "id": subject})


def poisson_bym2(rng, truth):
    regions, mixing = len(LATTICE), truth["bym2(region).mixing"]
    icar = scaled_covariance(np.diag(LATTICE.sum(1)) - LATTICE)
    x, expected = rng.normal(size=regions), rng.uniform(1, 10, regions)
    eta = np.log(expected) + truth["Intercept"] + truth["x"] * x
    eta += truth["bym2(region).sd"] * normal(rng, mixing * icar + (1 - mixing) * np.eye(regions))
    return pd.DataFrame({"y": rng.poisson(np.exp(eta)), "eta": eta, "x": x, "E": expected, "region": range(regions)})


def poisson_rw2(rng, truth):
    # With t among the fixed effects, the walk has no linear part of its own.
    t = np.linspace(-1, 1, 41)
    bends, x = np.diff(np.eye(len(t)), 2, axis=0), rng.normal(size=len(t))
    eta = truth["Intercept"] + truth["x"] * x + truth["t"] * t
    eta += truth["rw2(t).sd"] * normal(rng, scaled_covariance(bends.T @ bends))
    return pd.DataFrame({"y": rng.poisson(np.exp(eta)), "eta": eta, "x": x, "t": t})


def gaussian_gp(rng, truth):
    sites, x = rng.random((50, 2)), rng.normal(size=50)
    reach = np.sqrt(8 * 1.5) / truth["gp(sx, sy).range"] * cdist(sites, sites)
    eta = truth["Intercept"] + truth["x"] * x + truth["gp(sx, sy).sd"] * normal(rng, (1 + reach) * np.exp(-reach))
    y = rng.normal(eta, truth["gaussian.sd"])
    return pd.DataFrame({"y": y, "eta": eta, "x": x, "sx": sites[:, 0], "sy": sites[:, 1]})


@dataclass(frozen=True)
class Model:
    formula: str
    family: str
    simulate: Callable
    priors: dict


MODELS = {
    "panel": Model(
        "y ~ x + treated + (1 | id)",
        "binomial",
        binary_panel,
        {
            "Intercept": stats.norm(-0.5, 1),
            "x": stats.norm(0, 0.7),
            "treated": stats.norm(0, 1),
            "id.sd": stats.gamma(3, scale=0.6),
        },
    ),
    "bym2": Model(
        "y ~ x + offset(log(E)) + bym2(region, LATTICE)",
        "poisson",
        poisson_bym2,
        {
            "Intercept": stats.norm(0, 0.5),
            "x": stats.norm(0, 0.3),
            "bym2(region).sd": stats.expon(scale=0.5),
            "bym2(region).mixing": stats.uniform(),
        },
    ),
    "rw2": Model(
        "y ~ x + t + rw2(t)",
        "poisson",
        poisson_rw2,
        {
            "Intercept": stats.norm(0.5, 0.7),
            "x": stats.norm(0, 0.3),
            "t": stats.norm(0, 0.5),
            "rw2(t).sd": stats.expon(scale=0.6),
        },
    ),
    "gp": Model(
        "y ~ x + gp(sx, sy, nu=1.5)",
        "gaussian",
        gaussian_gp,
        {
            "Intercept": stats.norm(0, 1),
            "x": stats.norm(0, 0.5),
            "gp(sx, sy).sd": stats.expon(),
            "gp(sx, sy).range": stats.lognorm(0.6, scale=0.4),
            "gaussian.sd": stats.gamma(3, scale=0.15),
        },
    ),
}


def replicate(name, seed, mode):
    """One data set: its fit's seconds, its fault if any, and the shares of truths below and above each interval."""
    model, rng = MODELS[name], np.random.default_rng(seed)
    truth = pd.Series({parameter: prior.rvs(random_state=rng) for parameter, prior in model.priors.items()})
    data, outside, start = model.simulate(rng, truth), {}, time.perf_counter()
    try:
        with warnings.catch_warnings(action="ignore", category=nl.ModelWarning):
            control = nl.Control(threads=1, progress=False)
            fit = nl.fit(model.formula, data, model.family, priors=model.priors, mode=mode, control=control)
        seconds = time.perf_counter() - start
        for level in LEVELS:
            table = pd.concat([fit.summary(level=level), fit.hyper(level)])
            intervals = {each: (value, table.loc[each]) for each, value in truth.items()}
            intervals["predictor"] = data.eta, fit.predict(level=level)
            for quantity, (value, limits) in intervals.items():
                if not np.all(np.isfinite(limits[["lower", "upper"]])):
                    raise ArithmeticError(f"the interval of {quantity} is not finite")
                outside[quantity, level] = np.mean(value < limits["lower"]), np.mean(value > limits["upper"])
    except Exception as error:
        return np.nan, f"{type(error).__name__}: {error}", {}
    return seconds, None if fit.converged else "did not converge", outside


def coverage(outside, level, pooled):
    """A table's cells for one interval, and its distance from the nominal rate in Monte Carlo errors."""
    covered = 1 - np.sum(outside, axis=1)
    # The rows of one data set are dependent, so the predictor's error comes from the spread between data sets.
    error = (covered.std(ddof=1) if pooled else np.sqrt(level * (1 - level))) / np.sqrt(len(covered))
    below, above = 100 * np.mean(outside, axis=0)
    cells = f"{100 * covered.mean():.1f} ± {100 * error:.1f} | {below:.1f} / {above:.1f}"
    return cells, abs(covered.mean() - level) / error


def calibrate(name, seeds, mode, jobs):
    """Print one model's rows. Returns notes on its fits, and whether all is well."""
    results = Parallel(jobs)(delayed(replicate)(name, seed, mode) for seed in seeds)
    faults = [f"{name}, seed {seed}: {fault}" for seed, (_, fault, _) in zip(seeds, results, strict=True) if fault]
    outside = defaultdict(list)
    for _, _, shares in results:
        for key, share in shares.items():
            outside[key].append(share)
    passed = not faults
    for quantity in dict.fromkeys(quantity for quantity, _ in outside):
        rates = [coverage(outside[quantity, level], level, quantity == "predictor") for level in LEVELS]
        worst = max(distance for _, distance in rates)
        passed &= worst <= ERRORS_ALLOWED
        verdict = "calibrated" if worst <= ERRORS_ALLOWED else f"**misses** by {worst:.1f} errors"
        print(f"| {name} | `{quantity}` | {' | '.join(cells for cells, _ in rates)} | {verdict} |", flush=True)
    seconds = pd.Series([seconds for seconds, _, _ in results], index=seeds)
    timing = f"{name}: {len(seeds)} data sets, {len(faults)} faults, median fit {seconds.median():.2f} s"
    return [timing, *faults], passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--sets", type=int, default=500, help="data sets for each model")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--mode", default="auto")
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"unknown models {sorted(unknown)}; choose from {list(MODELS)}")
    print("| Model | Quantity | 50% covers | Below / above | 95% covers | Below / above | Verdict |")
    print("|---" * 7 + "|", flush=True)
    seeds = range(args.first, args.first + args.sets)
    outcomes = [calibrate(name, seeds, args.mode, args.jobs) for name in args.models or MODELS]
    print("", *(note for notes, _ in outcomes for note in notes), sep="\n")
    sys.exit(0 if all(passed for _, passed in outcomes) else 1)


if __name__ == "__main__":
    main()
