"""How time and memory grow with the data, what a second thread gains, and how soon a new process answers.

    python benchmarks/scaling.py [--parts startup threads series sizes] [--workloads slopes gp] [--modes ml auto]

Each figure comes from its own process, and peak memory is that whole process's.
"""

import sys
import tempfile
import time
from argparse import Namespace
from functools import cache

import measuring
from measuring import WORKLOADS, duration, emit, header, outcome, row

FACTOR = 10
GROWTH_ALLOWED = {"areal": 32, "gp": 32, "crossed": None, "crossed_lmm": None}  # None: the factor fills in
USUAL_GROWTH = 14


def verdict(met):
    return "met" if met else "MISSED"


def finished(*results):
    return all("error" not in result and result.get("converged", True) for result in results)


def memory(result):
    return f"{result['peak']:.2f} GiB"


def growth(small, large):
    """The ratio of two runs' times, and the cells that describe them."""
    ratio = large["seconds"] / small["seconds"] if finished(small, large) else None
    return ratio, (outcome(small), outcome(large), f"{ratio:.1f}×" if ratio else "", memory(small), memory(large))


def sizes(args, ours):
    yield header("Workload", "Fit", "1×", f"{FACTOR}×", "Ratio", "Memory at 1×", f"At {FACTOR}×", "Goal", "Verdict")
    for name in args.workloads:
        allowed = GROWTH_ALLOWED.get(name, USUAL_GROWTH)
        for mode in measuring.modes_of(name, args.modes):
            small, large = ours(name, mode, 1, args.threads), ours(name, mode, FACTOR, args.threads)
            ratio, cells = growth(small, large)
            met = ratio and large["peak"] < 4 and (allowed is None or ratio <= allowed)
            yield row(name, mode, *cells, f"{allowed}×, 4 GiB" if allowed else "4 GiB", verdict(met))
        if allowed is None and not args.no_peer:
            runs = (measuring.run_python_peer("gpboost", name, args, factor) for factor in (1, FACTOR))
            yield row(name, "GPBoost", *growth(*runs)[1], "", "")


def threads(args, ours):
    yield header("Posterior of", "One thread", f"{args.threads} threads", "Speed-up", "Goal of 1.5×")
    for name in args.workloads:
        one, several = ours(name, "auto", 1, 1), ours(name, "auto", 1, args.threads)
        ratio, _ = growth(several, one)
        yield row(name, outcome(one), outcome(several), f"{ratio:.2f}×" if ratio else "", verdict((ratio or 0) >= 1.5))


def series(args, ours):
    yield header("Points in a series", "Mode", "Time", "Memory", "Goal of 2 GiB")
    for mode in ("ml", "auto"):
        result = ours("series", mode, FACTOR, args.threads)
        met = finished(result) and result["peak"] < 2
        yield row(f"{100_000 * FACTOR * args.scale:,.0f}", mode, outcome(result), memory(result), verdict(met))


def import_only():
    start = time.perf_counter()
    import nestlap  # noqa: F401

    emit(seconds=time.perf_counter() - start)


def first_fit(file):
    _, _, fit = measuring.prepare("trend", file, None)
    print(fit("auto"))


def startup(args, _):
    def new_process(function, *arguments, **environment):
        result = measuring.run_function(function, args, *arguments, **environment)
        return {"seconds": result["wall"]} | result

    def median(runs):
        return sorted(runs, key=lambda result: result["seconds"])[len(runs) // 2]

    yield header("A new process", "Time", "Goal", "Verdict")
    yield row("`import nestlap`", outcome(median([new_process(import_only) for _ in range(3)])), "", "")
    file = measuring.data_file("trend", args)
    with tempfile.TemporaryDirectory() as folder:
        for state, runs, goal in (("an empty", 1, 20), ("a warm", 3, 3)):
            result = median([new_process(first_fit, file, NUMBA_CACHE_DIR=folder) for _ in range(runs)])
            met = finished(result) and result["seconds"] <= goal
            yield row(f"To the trend fit's report, with {state} cache", outcome(result), duration(goal), verdict(met))


PARTS = {part.__name__: part for part in (startup, threads, series, sizes)}


def main():
    parser = measuring.parser(__doc__, timeout=240)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--modes", nargs="+", choices=("ml", "auto"), default=["ml"], help="for the sizes (ml)")
    parser.add_argument("--no-peer", action="store_true", help="leave GPBoost out of the sizes")
    args = parser.parse_args()

    @cache
    def ours(name, mode, factor, threads):
        return measuring.run_ours(name, mode, Namespace(**vars(args) | {"threads": threads}), factor)

    sys.stdout.reconfigure(line_buffering=True)
    for part in args.parts:
        for line in PARTS[part](args, ours):
            print(line)


if __name__ == "__main__":
    main()
