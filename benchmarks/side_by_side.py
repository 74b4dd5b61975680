"""Time nestlap beside its peers, check that the answers agree, and write the table and the chart.

    python benchmarks/side_by_side.py --r-env R                     every case but heaton, which is long
    python benchmarks/side_by_side.py --r-env R --cases gp heaton   these cases
    python benchmarks/side_by_side.py --runners ml auto             nestlap alone, beside the peers' stored times
    python benchmarks/side_by_side.py --runners                     nothing: only rewrite the table and the chart

Each program runs in its own process, timed from the data frame to the estimates, and for nestlap to `summary()`.
Quick fits give the median of several runs, for nestlap after a first that loads its compiled code.
Results accumulate in build/benchmarks, where the table is written too.
The chart goes to docs/img/speed.svg, unless the scale, the seed or the threads are changed.
"""

import json
import os
import statistics
import sys
from pathlib import Path

import measuring
from measuring import BUILD, PYTHON_PEERS, REAL, WORKLOADS, duration, header, outcome, row

MODES = ("ml", "auto")
QUICK = 5  # seconds, under which a peer runs three times
R_PEERS = ("lme4", "glmmTMB", "TMB")
NAMES = {"gpboost": "GPBoost", "ml": '`mode="ml"`', "auto": "the posterior"}
FASTEST = {
    "slopes": ("glmm", "gpboost"),
    "crossed": ("gpboost", "glmm"),
    "crossed_lmm": ("gpboost", "glmm"),
    "panel_ar1": ("gpboost",),
    "panel_ou": ("gpboost",),
    "series": ("gpboost", "TMB"),
    "areal": ("TMB",),
    "gp": ("gpboost",),
    "multiscale": ("gpboost",),
    "heaton": ("gpboost",),
    "glasgow": (),
    "trend": (),
    "sleepstudy": ("lme4", "glmmTMB"),
    "cbpp": ("lme4", "glmmTMB"),
    "epil": ("lme4", "glmmTMB"),
}
SLOWER = {
    "slopes": ("glmmTMB", "lme4"),
    "crossed": ("glmmTMB",),
    "crossed_lmm": ("lme4",),
    "panel_ar1": ("glmmTMB",),
}
QUOTED = {"trend": {"tulpa (quoted)": {"seconds": 0.244}}}  # measured on two cores of an AMD EPYC
# The peer pins a node where nestlap centres, or approximates the field in another way.
OTHER_LIKELIHOOD = ("areal", "gp", "multiscale", "heaton")
# The coarse-to-fine method is another estimator, and Heaton's field absorbs the slope in longitude.
OTHER_SLOPE = ("multiscale", "heaton")
R_FORMULAS = {
    "sleepstudy": "Reaction ~ Days + (1 + Days | Subject)",
    "cbpp": "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)",
    "epil": "y ~ lbase * trt + lage + V4 + (1 | subject)",
}
SMALL_FIT = """
given <- commandArgs(TRUE); peer <- given[1]; formula <- as.formula(given[2]); family <- given[3]
rows <- read.csv(given[4]); suppressMessages(library(peer, character.only = TRUE))
estimate <- function() {
  if (peer == "glmmTMB") return(glmmTMB(formula, rows, family = family))
  if (family == "gaussian") lmer(formula, rows, REML = FALSE) else glmer(formula, rows, family = family)
}
model <- estimate()
times <- replicate(9, { start <- Sys.time(); estimate(); as.numeric(Sys.time() - start, units = "secs") })
slope <- if (peer == "glmmTMB") fixef(model)$cond[[2]] else fixef(model)[[2]]
cat(sprintf('{"seconds": %g, "slope": %.8g, "loglik": %.10g}', median(times), slope, logLik(model)), fill = TRUE)
"""


def run_r_peer(peer, name, args):
    file, programs = measuring.data_file(name, args), args.r_env.resolve() / "bin"
    if name in R_FORMULAS:
        arguments = ["-e", SMALL_FIT.strip(), peer, R_FORMULAS[name], REAL[name].family, file]
    else:
        arguments = [args.reference / "peers.R", peer, name, file]
    return measuring.run([programs / "Rscript", *arguments], args, PATH=f"{programs}{os.pathsep}{os.environ['PATH']}")


def run_peer(peer, name, args):
    """A peer's result: the run of median time among three, if they are quick and it does not repeat itself."""
    run = measuring.run_python_peer if peer in PYTHON_PEERS else run_r_peer
    results = [run(peer, name, args)]
    if name not in R_FORMULAS and "error" not in results[0] and results[0]["wall"] < QUICK:
        results += [run(peer, name, args) for _ in range(2)]
    return sorted(results, key=lambda result: result.get("seconds", float("inf")))[len(results) // 2]


def runners_of(name, asked):
    if asked is None:
        return [*measuring.modes_of(name, MODES), *FASTEST[name]]
    modes = measuring.modes_of(name, [mode for mode in MODES if mode in asked])
    return modes + [peer for peer in FASTEST[name] + SLOWER.get(name, ()) if peer in asked]


def peers_of(results):
    """The peers that finished, fastest first."""
    peers = {peer: result for peer, result in results.items() if peer not in MODES and "error" not in result}
    return dict(sorted(peers.items(), key=lambda item: item[1]["seconds"]))


def comparisons(name, ours, theirs):
    """Each comparison of two answers in words, and whether nestlap's is the same or better."""
    higher = False
    if "loglik" in ours and "loglik" in theirs and name not in OTHER_LIKELIHOOD:
        # Iterative solvers estimate the log-determinant, with an error that grows with the data.
        gain, tolerance = ours["loglik"] - theirs["loglik"], max(0.05, 2e-5 * ours["rows"])
        higher = gain > tolerance
        yield f"log-likelihood {gain:+z,.2f}", gain >= -tolerance
    if "slope" in theirs and name not in OTHER_SLOPE:
        gap = abs(ours["slope"] - theirs["slope"]) / ours["std_error"]
        yield f"slope {gap:.2f} se apart", gap <= 0.25 or higher
    if "rmse" in ours and "rmse" in theirs:
        yield f"RMSE {ours['rmse']:.3f} against {theirs['rmse']:.3f}", ours["rmse"] <= 1.02 * theirs["rmse"]


def agreement(results):
    """The table of answers, and whether all are sound."""
    lines, sound = [header("Case", "Peer", "nestlap against it", "Same or better")], True
    for name, runs in results.items():
        ours = [runs[mode] for mode in MODES if mode in runs]
        sound &= all("error" not in each and each["converged"] for each in ours)
        for peer, theirs in peers_of(runs).items():
            if ours and "error" not in ours[0] and (found := dict(comparisons(name, ours[0], theirs))):
                sound &= all(found.values())
                lines.append(row(name, NAMES.get(peer, peer), "; ".join(found), "yes" if all(found.values()) else "NO"))
    return lines, sound


def speedups(runs):
    """How many times sooner than the fastest peer each mode finishes."""
    fastest = next(iter(peers_of(runs).values()), None)
    finished = [mode for mode in MODES if mode in runs and "error" not in runs[mode]]
    return {mode: fastest["seconds"] / runs[mode]["seconds"] for mode in finished if fastest}


def multiple(ratio):
    return f"{ratio:.{2 if ratio < 1 else 1}f}×"


def times(results):
    lines = [header("Case", "Rows", "Peers' point estimates", '`mode="ml"`', "Speed-up", "Posterior", "Speed-up")]
    for name, runs in results.items():
        order = dict.fromkeys([*peers_of(runs), *runs])
        peers = ", ".join(f"{NAMES.get(peer, peer)} {outcome(runs[peer])}" for peer in order if peer not in MODES)
        rows, ratios = next((f"{each['rows']:,}" for each in runs.values() if "rows" in each), ""), speedups(runs)
        cells = []
        for mode in MODES:
            cells += [outcome(runs[mode]) if mode in runs else "", multiple(ratios[mode]) if mode in ratios else ""]
        lines.append(row(name, rows, peers, *cells))
    for mode in MODES:
        ratios = [speedups(results.get(name, {})).get(mode) for name in WORKLOADS if name != "multiscale"]
        if ratios := [ratio for ratio in ratios if ratio]:
            mean = statistics.geometric_mean(ratios)
            lines.append(f"\nOn {len(ratios)} workloads, {NAMES[mode]} has a geometric mean speed-up of {mean:.1f}×.")
    return lines


def predictions(results):
    lines = [header("Case", "Mode", "Fit", "Prediction", "Held-out RMSE", "95% intervals cover", "Peak memory")]
    for name, runs in results.items():
        for mode in MODES:
            if "predict" in (each := runs.get(mode, {})):
                scores = f"{each['rmse']:.3f}", f"{each['coverage']:.1%}", f"{each['peak']:.2f} GiB"
                lines.append(row(name, mode, outcome(each), duration(each["predict"]), *scores))
    return lines if lines[1:] else []


def chart(results, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    results = {name: runs for name, runs in results.items() if speedups(runs)}
    figure = Figure(figsize=(8, 1.3 + 0.38 * len(results)), layout="constrained")
    axes, labels = figure.subplots(), []
    for name, runs in results.items():
        peer, fastest = next(iter(peers_of(runs).items()))
        labels.append(f"{name}\n{NAMES.get(peer, peer)} {duration(fastest['seconds'])}")
    styles = {"ml": (-0.19, "#1f6fb2", "maximum likelihood"), "auto": (0.19, "#e08a1e", "full posterior")}
    for mode, (shift, colour, label) in styles.items():
        ratios = {place: speedups(runs).get(mode) for place, runs in enumerate(results.values())}
        ratios = {place + shift: ratio for place, ratio in ratios.items() if ratio}
        bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], 0.36, 1, color=colour, label=label)
        axes.bar_label(bars, [multiple(ratio) for ratio in ratios.values()], padding=3, fontsize=8)
    ratios = [1] + [ratio for runs in results.values() for ratio in speedups(runs).values()]
    ticks = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200)
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.set(xlim=(min(ratios) / 1.8, max(ratios) * 1.8), ylim=(len(labels) - 0.5, -0.5))
    axes.set_xlabel("nestlap's speed-up over the fastest peer's point estimate")
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with rc_context({"svg.hashsalt": "speed"}):  # the same results give the same file
        figure.savefig(path, dpi=150, metadata={"Date": None})


def main():
    parser = measuring.parser(__doc__, timeout=600)
    parser.add_argument("--cases", nargs="+", choices=FASTEST, default=[name for name in FASTEST if name != "heaton"])
    runners = MODES + PYTHON_PEERS + R_PEERS
    parser.add_argument("--runners", nargs="*", choices=runners, help="by default both modes and the fastest peers")
    parser.add_argument("--r-env", type=Path, help="a conda environment with R, lme4, glmmTMB and a C++ compiler")
    parser.add_argument("--figure", type=Path, help="another place for the chart, as .svg or .png")
    args = parser.parse_args()
    plan = [(name, runner) for name in args.cases for runner in runners_of(name, args.runners)]
    if args.r_env is None and any(runner in R_PEERS for _, runner in plan):
        parser.error("the peers in R need --r-env; to leave them out, name the others in --runners")

    BUILD.mkdir(parents=True, exist_ok=True)
    store = BUILD / f"speed-{args.scale:g}-{args.seed}-{args.threads}.json"
    results = json.loads(store.read_text()) if store.exists() else {}
    for name, runner in plan:
        result = measuring.run_ours(name, runner, args) if runner in MODES else run_peer(runner, name, args)
        results.setdefault(name, {})[runner] = result
        store.write_text(json.dumps(results, indent=1))
        first = f", first call {duration(result['first'])}" if "first" in result else ""
        print(f"{name:12} {runner:8} {outcome(result)}{first}, {result['peak']:.2f} GiB", flush=True)

    results = {name: results[name] | QUOTED.get(name, {}) for name in FASTEST if name in results}
    answers, sound = agreement(results)
    table = store.with_suffix(".md")
    table.write_text("\n".join([*times(results), *answers, *predictions(results)]) + "\n")
    standard = all(getattr(args, option) == parser.get_default(option) for option in ("scale", "seed", "threads"))
    figure = args.figure or (BUILD.parents[1] / "docs/img/speed.svg" if standard else store.with_suffix(".svg"))
    chart(results, figure)
    print(table.read_text(), f"Written: {table}, {figure}", sep="\n")
    sys.exit(0 if sound else 1)


if __name__ == "__main__":
    main()
