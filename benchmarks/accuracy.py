"""Nested Laplace and the default mode beside MCMC, on real data.

    python benchmarks/accuracy.py reference                        the ten posteriors by NUTS
    python benchmarks/accuracy.py sampled [--cases ...] [--jobs 2]   further models, by mcmc.py

A miss is the worst error of any checked quantity, in units of its tolerance. The chains are kept in build/benchmarks.
"""

import argparse
import json
import runpy
import time
from pathlib import Path

import mcmc
from joblib import Parallel, delayed
from measuring import BUILD, duration, header, row

OWLS = "SiblingNegotiation ~ FoodTreatment + SexParent + ArrivalTime + offset(log(BroodSize)) + (1 | Nest)"
OVARY = "follicles ~ np.sin(2*np.pi*Time) + np.cos(2*np.pi*Time) + (1 | Mare) + ou(Time, group_var=Mare)"
SCOTLAND = "observed ~ aff + offset(log(expected)) + car(district, W)"
SAMPLED = {  # the data, the formula, the family and any other option
    "bacteria": ("bacteria", "y ~ trt + late + (1 | ID)", "binomial"),
    "bacteria, slopes": ("bacteria", "y ~ trt + week + (1 + week | ID)", "binomial"),
    "bacteria, OU": ("bacteria", "y ~ trt + late + ou(week, group_var=ID)", "binomial"),
    "cbpp, beta-binomial": ("cbpp", "incidence ~ C(period) + (1 | herd)", "betabinomial", ("trials", "size")),
    "contraception": ("contraception", "use ~ age + I(age ** 2) + urban + livch + (1 + urban | district)", "binomial"),
    "discoveries, AR1": ("discoveries", "count ~ ar1(year)", "poisson"),
    "discoveries, RW2": ("discoveries", "count ~ rw2(year)", "negbin"),
    "dyestuff2": ("dyestuff2", "Yield ~ (1 | Batch)", "gaussian"),
    "gambia": ("gambia", "pos ~ I(age / 365) + netuse + treated + green + phc + gp(x, y, nu=0.5)", "binomial"),
    "grouseticks": ("grouseticks", "TICKS ~ C(YEAR) + cHEIGHT + (1 | BROOD) + (1 | LOCATION)", "negbin"),
    "nile, RW1": ("nile", "flow ~ rw1(year)", "gaussian"),
    "nile, AR1": ("nile", "flow ~ ar1(year)", "gaussian"),
    "orthodont": ("orthodont", "distance ~ age * Sex + (1 + age | Subject)", "gaussian"),
    "orthodont, Student": ("orthodont", "distance ~ age * Sex + (1 | Subject)", "student_t"),
    "ovary": ("ovary", OVARY, "gaussian"),
    "owls, zero-inflated": ("owls", OWLS, "negbin", ("zero_inflation", "~ 1")),
    "pastes": ("pastes", "strength ~ (1 | batch/cask)", "gaussian"),
    "pbcseq, gamma": ("pbcseq", "bili ~ years + age + sex + (1 | id)", "gamma"),
    "penicillin": ("penicillin", "diameter ~ (1 | plate) + (1 | sample)", "gaussian"),
    "salamanders, a cell of zeros": ("salamanders", "count ~ spp * mined + (1 | site)", "poisson"),
    "scotland, CAR": ("scotland", SCOTLAND, "poisson", ("edges", "scotland_edges.csv")),
    "toenail, slopes": ("toenail", "y ~ terbinafine * time + (1 + time | patient)", "binomial"),
    "verbagg": ("verbagg", "r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)", "binomial"),
}


def checker(directory):
    return runpy.run_path(str(directory / "check.py"))


def sampled(name, args):
    """A further case, with its chain's summaries."""
    data, formula, family, *options = SAMPLED[name]
    case, file = {"data": f"{data}.csv", "formula": formula, "family": family, **dict(options)}, BUILD / f"{name}.json"
    if not file.exists():
        found = mcmc.reference(checker(args.reference)["fit_case"](case, "auto"), args.draws)
        file.write_text(json.dumps(found))
    return case | json.loads(file.read_text())


def compared(check, case):
    """The cells of one case: the quantity that Laplace misses most, by each method, and each method's worst miss."""
    misses, slack = {}, 1 + 20 / case["sampler"]["least_ess"] ** 0.5  # the chain's own noise
    for mode in ("nested_laplace", "auto", "auto"):  # the first run of a method loads its compiled code
        start = time.perf_counter()
        fit = check["fit_case"](case, mode)
        seconds = time.perf_counter() - start
        misses[mode] = {what: rest for what, *rest in check["posterior_misses"](fit, case)}
    worst = {mode: max(found, key=lambda what: found[what][2]) for mode, found in misses.items()}
    (laplace, exact, _), ours = (misses[mode][worst["nested_laplace"]] for mode in misses)
    values = (f"{value:.4g}" for value in (laplace, ours[0], exact))
    sizes = (f"{misses[mode][what][2] / slack:.2f}" for mode, what in worst.items())
    return [worst["nested_laplace"], *values, *sizes, duration(seconds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("reference", "sampled"))
    parser.add_argument("--reference", type=Path, default=Path(__file__).parents[2] / "shared" / "reference")
    parser.add_argument("--cases", nargs="+", default=list(SAMPLED), choices=SAMPLED, metavar="CASE")
    parser.add_argument("--draws", type=int, default=20_000)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    BUILD.mkdir(parents=True, exist_ok=True)
    cases, check = json.loads((args.reference / "posteriors.json").read_text()), checker(args.reference)
    if args.part == "sampled":
        found = Parallel(args.jobs)(delayed(sampled)(name, args) for name in args.cases)
        cases = dict(zip(args.cases, found, strict=True))
    print(header("Case", "Quantity", "Laplace", "Default", "MCMC", "Laplace's miss", "Default's miss", "Time"))
    for name, case in cases.items():
        print(row(name, *compared(check, case)), flush=True)


if __name__ == "__main__":
    main()
