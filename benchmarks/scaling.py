"""How time and memory grow with the data, what a second thread gains, and how soon a new process answers.

    python benchmarks/scaling.py [--parts startup threads series sizes] [--workloads slopes gp] [--modes ml]

Each size has its own process, and peak memory is that whole process's.
"""

import sys
import tempfile
import time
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
    first = duration(large["first"]) if "first" in large else ""
    return ratio, (outcome(small), outcome(large), f"{ratio:.1f}×" if ratio else "", first, memory(large))


def sizes(args, ours):
    yield header("Workload", "Fit", "1×", f"{FACTOR}×", "Ratio", "Its first call", "Its memory", "Goal", "Verdict")
    for name in args.workloads:
        allowed = GROWTH_ALLOWED.get(name, USUAL_GROWTH)
        for mode in measuring.modes_of(name, args.modes):
            small, large = ours(name, mode, 1), ours(name, mode, FACTOR)
            ratio, cells = growth(small, large)
            met = ratio and large["peak"] < 4 and (allowed is None or ratio <= allowed)
            yield row(name, mode, *cells, f"{allowed}×, 4 GiB" if allowed else "4 GiB", verdict(met))
        if allowed is None and not args.no_peer:
            runs = (measuring.run_python_peer("gpboost", name, args, factor) for factor in (1, FACTOR))
            yield row(name, "GPBoost", *growth(*runs)[1], "", "")


def alternate(name, file, reference, several):
    """Emit the least time of a posterior on one thread and on several, and the serial share of the first."""
    from nestlap import workers

    plain, depth, shared = workers.Workers.map, [0], [0.0]

    def clocked(self, task, items, work):
        items = list(items)
        if self.threads > 1 or depth[0] or len(items) < 2 or not workers.worth_a_thread(work):
            return plain(self, task, items, work)
        depth[0], start = 1, time.perf_counter()
        try:
            return plain(self, task, items, work)
        finally:
            depth[0], shared[0] = 0, shared[0] + time.perf_counter() - start

    workers.Workers.map = clocked
    _, _, fit = measuring.prepare(name, file, reference)
    runs = {1: [], int(several): []}
    while len(runs[1]) < 3 or (len(runs[1]) < 8 and sum(seconds for seconds, _ in runs[1]) < 8):
        for count, found in runs.items():  # in turn, so that the machine's drift falls on both
            shared[0], start = 0.0, time.perf_counter()
            fit("auto", count)
            found.append((time.perf_counter() - start, shared[0]))
    (one, within), (many, _) = map(min, runs.values())
    emit(one=one, many=many, serial=1 - within / one)


def threads(args, _):
    yield header("Posterior of", "One thread", f"{args.threads} threads", "Speed-up", "Serial", "Bound", "Goal of 1.5×")
    for name in args.workloads:
        file = measuring.data_file(name, args)
        result = measuring.run_function(alternate, args, name, file, args.reference, args.threads)
        if "error" in result:
            yield row(name, result["error"], *[""] * 5)
            continue
        one, many, serial = result["one"], result["many"], result["serial"]
        bound = 1 / (serial + (1 - serial) / args.threads)  # Amdahl's
        cells = f"{one / many:.2f}×", f"{serial:.0%}", f"{bound:.2f}×", verdict(one >= 1.5 * many)
        yield row(name, duration(one), duration(many), *cells)


def series(args, ours):
    yield header("Points in a series", "Mode", "Time", "Memory", "Goal of 2 GiB")
    for mode in ("ml", "auto"):
        result = ours("series", mode, FACTOR)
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
    parser.add_argument("--modes", nargs="+", choices=("ml", "auto"), default=["ml", "auto"], help="for the sizes")
    parser.add_argument("--no-peer", action="store_true", help="leave GPBoost out of the sizes")
    args = parser.parse_args()

    @cache
    def ours(name, mode, factor):
        return measuring.run_ours(name, mode, args, factor)

    sys.stdout.reconfigure(line_buffering=True)
    for part in args.parts:
        for line in PARTS[part](args, ours):
            print(line)


if __name__ == "__main__":
    main()
