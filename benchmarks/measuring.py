"""What the timing benchmarks share: the cases, a clock, and runs in processes of their own.

The libraries are imported where they are used, because a child's peak memory counts its parent's.
"""

import argparse
import json
import os
import runpy
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parent / "build" / "benchmarks"
WORKLOADS = ("slopes", "crossed", "crossed_lmm", "panel_ar1", "panel_ou", "series", "areal", "gp", "multiscale")
PYTHON_PEERS = ("gpboost", "glmm")
LONG = 20  # seconds, beside which loading the compiled code is a few percent
THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")


@dataclass(frozen=True)
class RealCase:
    file: str
    formula: str
    family: str
    options: dict = field(default_factory=dict)
    edges: str | None = None


REAL = {
    "trend": RealCase("trend.csv", "y ~ x + rw1(time)", "binomial"),
    "sleepstudy": RealCase("sleepstudy.csv", "Reaction ~ Days + (1 + Days | Subject)", "gaussian"),
    "cbpp": RealCase("cbpp.csv", "incidence ~ C(period) + (1 | herd)", "binomial", {"trials": "size"}),
    "epil": RealCase("epil.csv", "y ~ lbase * trt + lage + V4 + (1 | subject)", "poisson"),
    "glasgow": RealCase(
        "glasgow.csv",
        "observed ~ pm10 + offset(log(expected)) + icar(IZ, W):rw1(year)",
        "poisson",
        edges="glasgow_edges.csv",
    ),
    "heaton": RealCase("heaton.csv.gz", "temp ~ lon + lat + gp(lon, lat, nu=0.5)", "gaussian"),
}


def parser(description, timeout):
    """A parser of the options that every timing benchmark takes."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--reference",
        type=lambda text: Path(text).resolve(),
        default=HERE.parents[1] / "shared" / "reference",
        help="the directory of workloads.py, peers.py, peers.R and data/",
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the size of simulated data")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=2, help="overrides any limit in the environment")
    parser.add_argument("--timeout", type=float, default=timeout, help="seconds for one process (%(default)s)")
    return parser


def modes_of(name, modes):
    """Those of `modes` that a case has: a coarse-to-fine model is fitted in one way only."""
    return ["auto"] if name == "multiscale" and modes else list(modes)


def data_file(name, args, factor=1):
    """A case's data. Simulated ones are written once, so that every program reads the same numbers."""
    if name in REAL:
        return args.reference / "data" / REAL[name].file
    scale = f"{args.scale * factor:g}"
    file = BUILD / f"{name}-{scale}-{args.seed}.csv"
    if not file.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(".partial")
        script = args.reference / "workloads.py"
        subprocess.run([sys.executable, script, name, partial, "--scale", scale, f"--seed={args.seed}"], check=True)
        partial.replace(file)
    return file


def run(command, args, **environment):
    """Run a command, and merge the JSON lines that it prints with its `wall` time, `peak` GiB and any `error`."""
    environment = os.environ | dict.fromkeys(THREAD_LIMITS, str(args.threads)) | environment
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=out, stderr=errors, env=environment, cwd=HERE, process_group=0)
        alarm = threading.Timer(args.timeout, os.killpg, (process.pid, signal.SIGKILL))
        alarm.start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
        finally:
            alarm.cancel()
        process.returncode = os.waitstatus_to_exitcode(status)
        result = {"wall": time.perf_counter() - start, "peak": usage.ru_maxrss / 2**20}  # Linux counts in KiB
        out.seek(0)
        errors.seek(0)
        for line in out:
            if line.startswith("{"):
                result |= json.loads(line)
        if process.returncode and result["wall"] >= args.timeout:
            result["error"] = f"over {args.timeout:g} s"
        elif process.returncode:
            last_words = errors.read().replace("Execution halted", "").strip().rpartition("\n")[2]
            result["error"] = f"failed ({process.returncode}): {last_words[:200]}"
    return result


def run_function(function, args, *arguments, **environment):
    """`run` a benchmark's function, which is given `arguments` as text and reports through `emit`."""
    module = Path(function.__code__.co_filename).stem
    code = f"import sys, {module}; {module}.{function.__name__}(*sys.argv[1:])"
    return run([sys.executable, "-c", code, *map(str, arguments)], args, **environment)


def emit(**values):
    print(json.dumps(values), flush=True)


def timed(work, budget=None):
    """The result of `work`, its time, and the time of its first call.

    The time is the median of up to nine further calls, made until they have taken `budget` seconds. The first call,
    which loads the compiled code, stands instead if it compiled nothing, and is long or there is no budget.
    """
    from numba.core.event import install_recorder

    with install_recorder("numba:compile") as compiled:
        start = time.perf_counter()
        result = work()
        first = time.perf_counter() - start
    if not compiled.buffer and (budget is None or first > LONG):
        return result, first, first
    times = []
    while len(times) < 9 and sum(times) <= (budget or 0):
        result = None  # so that two results never share the memory
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return result, statistics.median(times), first


def prepare(name, file, reference):
    """A case's training rows, its held-out rows, and a function from a mode to its summarised fit."""
    import pandas as pd

    import nestlap as nl

    data, edges = pd.read_csv(file), None
    if name in REAL:
        case, options = REAL[name], REAL[name].options
        edges = case.edges and pd.read_csv(Path(file).parent / case.edges)
    else:
        workloads = runpy.run_path(f"{reference}/workloads.py")
        case, options = workloads["WORKLOADS"][name], {}
        if name == "areal":
            edges = workloads["lattice_edges"](round(data.region.nunique() ** 0.5))
    held_out = data.get("test", pd.Series(0, data.index)) == 1
    train, test = data[~held_out], data[held_out]

    def fit(mode, threads=None, W=edges):  # the formula names W
        control = nl.Control(threads=threads, progress=False)
        result = nl.fit(case.formula, train, case.family, mode=mode, control=control, **options)
        result.summary()
        return result

    return train, test, fit


def time_fit(name, file, reference, mode):
    """Emit the time and the answers of one case."""
    train, test, fit = prepare(name, file, reference)
    result, seconds, first = timed(lambda: fit(mode), budget=2)
    slope = result.summary().iloc[1]
    emit(rows=len(train), seconds=seconds, first=first, converged=bool(result.converged), backend=result.backend)
    emit(slope=slope.estimate, std_error=slope.std_error)
    if mode == "ml":
        emit(loglik=result.logLik())
    if len(test):
        truth = test.get("eta")  # simulated data are scored on the true predictor, real data on the response
        options = {"type": "response", "interval": "prediction"} if truth is None else {}
        truth = test.temp if truth is None else truth
        table, seconds, _ = timed(lambda: result.predict(test, **options))
        rmse = ((table.estimate - truth) ** 2).mean() ** 0.5
        emit(predict=seconds, rmse=rmse, coverage=truth.between(table.lower, table.upper).mean())


def run_ours(name, mode, args, factor=1):
    return run_function(time_fit, args, name, data_file(name, args, factor), args.reference, mode)


def run_python_peer(peer, name, args, factor=1):
    return run([sys.executable, args.reference / "peers.py", peer, name, data_file(name, args, factor)], args)


def duration(seconds):
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def outcome(result):
    """A run's time, or why it has none."""
    if "error" in result:
        return result["error"]
    return duration(result["seconds"]) + ("" if result.get("converged", True) else " (did not converge)")


def row(*cells):
    return f"| {' | '.join(str(cell).replace('|', '&#124;') for cell in cells)} |"


def header(*cells):
    return f"\n{row(*cells)}\n{'|---' * len(cells)}|"
