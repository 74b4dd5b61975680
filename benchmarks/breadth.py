"""Time what the workloads leave out: each family, term, mode and kind of input, and what follows a fit.

    python benchmarks/breadth.py [--parts models accessors] [--models negbin rw2] [--workloads slopes gp]

A model's gap is its time over that of a Poisson model with one random intercept, at the same size and mode.
An accessor's gap is its time over the fit's, or over one second where that is more. The accessors run once each, in
order, on one default fit. The million new rows are predicted from the saved fit, in a process of their own.
"""

import sys
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import measuring
from measuring import WORKLOADS, duration, emit, header, row, timed

ROWS = {"small": 500, "large": 50_000}
GROUPED = "x + (1 | g)"
ACCESSORS = ("predict", "loo", "loo(group=)", "check", "plot", "save", "load")
FAMILIES = ("gaussian", "binomial", "negbin", "gamma", "beta", "lognormal", "student_t", "betabinomial", "tweedie")


@dataclass(frozen=True)
class Model:
    """A model, and which of the simulated effects its data hold."""

    terms: str = GROUPED
    effects: str = "g"
    family: str = "poisson"
    link: str | None = None
    options: dict = field(default_factory=dict)
    modes: tuple = ("ml", "auto")


MODELS = {
    "baseline": Model(),
    **{family: Model(family=family) for family in FAMILIES},
    "betabinomial": Model(family="betabinomial", options={"trials": "trials"}),
    "probit": Model(family="binomial", link="probit"),
    "cloglog": Model(family="binomial", link="cloglog"),
    "zero_inflated": Model(options={"zero_inflation": "~ 1"}),
    "hurdle": Model(family="gamma", options={"zero_inflation": "~ 1"}),
    **{mode: Model(modes=(mode,)) for mode in ("laplace", "nested_laplace", "ep")},
    "fixed_only": Model("x", ""),
    "fixed_50": Model(" + ".join(f"x{i}" for i in range(49)) + " + " + GROUPED),
    "factor_500": Model("level + " + GROUPED),
    "string_labels": Model("x + (1 | label)"),
    "dates": Model("x + ar1(date)", "t"),
    "date_strings": Model("x + ar1(date_text)", "t"),
    "slopes": Model("x + (1 + z | g)", "g slope"),
    "uncorrelated": Model("x + (1 + z || g)", "g slope"),
    "nested": Model("x + (1 | g/h)", "g nested"),
    "crossed": Model("x + (1 | g) + (1 | region)", "g region"),
    **{term: Model(f"x + {term}(t)", "t") for term in ("rw1", "rw2", "ar1")},
    **{f"cyclic_{term}": Model(f"x + {term}(t, cyclic=True)", "t") for term in ("rw1", "rw2")},
    "ou": Model("x + ou(when)", "t"),
    "smooth": Model("x + s(z)", "z"),
    "drifting": Model("x + z:rw1(t)", "drift"),
    **{
        f"panel_{term}": Model(f"{GROUPED} + {term}(visit, group_var=g)", "g panel")
        for term in ("rw1", "rw2", "ar1", "ou")
    },
    **{term: Model(f"x + {term}(region, W)", "region") for term in ("icar", "bym2", "car")},
    "type_iv": Model("x + icar(region, W):rw1(year)", "region evolving"),
    "gp": Model("x + gp(sx, sy)", "site"),
    **{kind: Model(f"x + gp(sx, sy, nu=1.5, approx='{kind}')", "site") for kind in ("nngp", "spde", "hsgp")},
    "exact": Model("x + gp(cell_x, cell_y, approx='exact')", "region"),
    "evolving_gp": Model("x + gp(cell_x, cell_y):ar1(year)", "region evolving"),
    "cf": Model("x + cf(sx, sy)", "site", modes=("auto",)),
}


def simulate(model, rows, seed):
    """A model's data and its regions' graph. There are 10 rows a group or a site, 25 a time and 100 a region."""
    import networkx as nx
    import numpy as np
    import pandas as pd
    from scipy.signal import lfilter
    from scipy.special import expit

    rng = np.random.default_rng(seed)
    groups, times, side = rows // 10 + 1, max(rows // 25, 20), max(round((rows / 100) ** 0.5), 4)
    (g, visit), (x, z) = np.divmod(np.arange(rows), 10), rng.normal(size=(2, rows))
    t, region, h, year = (rng.permutation(rows) % levels for levels in (times, side**2, 3, 5))
    sx, sy = rng.random((2, groups))[:, rng.permutation(g)]
    cell_x, cell_y = np.divide(np.divmod(region, side), side)
    data = pd.DataFrame({"x": x, "z": z, "g": g, "visit": visit, "t": t, "region": region, "h": h, "year": year})
    data = data.assign(sx=sx, sy=sy, cell_x=cell_x, cell_y=cell_y, when=(np.arange(times) + rng.random(times))[t])
    data = data.assign(label=[f"subject {i}" for i in g], date=pd.Timestamp("2020-01-01") + pd.to_timedelta(t, "D"))
    # A small input has fewer levels, since 500 of them would leave it a row each.
    level = [f"level {i}" for i in rng.permutation(rows) % min(500, groups)]
    data = data.assign(level=level, date_text=data.date.dt.strftime("%Y-%m-%d"), trials=8)
    data = data.join(pd.DataFrame(rng.normal(size=(rows, 49))).add_prefix("x"))

    def autoregression(*shape):
        return lfilter([0.3], [1, -0.8], rng.normal(size=shape))

    effects = {
        "g": rng.normal(0, 0.6, groups)[g],
        "slope": rng.normal(0, 0.3, groups)[g] * z,
        "nested": rng.normal(0, 0.4, (groups, 3))[g, h],
        "t": 0.5 * np.sin(2 * np.pi * t / times) + autoregression(times)[t],
        "z": np.sin(2 * z),
        "drift": 0.4 * np.sin(2 * np.pi * t / times) * z,
        "panel": autoregression(groups, 10)[g, visit],
        "region": 0.7 * np.sin(6 * cell_x) * np.cos(5 * cell_y) + rng.normal(0, 0.2, side**2)[region],
        "evolving": autoregression(side**2, 5)[region, year],
        "site": np.sin(6 * sx) * np.cos(5 * sy) + 0.3 * np.sin(20 * sx + 15 * sy),
    }
    eta = 0.3 + 0.5 * x + sum(effects[name] for name in model.effects.split())
    mean, share = np.exp(eta), expit(eta)
    responses = {
        "poisson": lambda: rng.poisson(mean),
        "gaussian": lambda: rng.normal(eta),
        "binomial": lambda: rng.binomial(1, share),
        "negbin": lambda: rng.negative_binomial(3, 3 / (3 + mean)),
        "gamma": lambda: rng.gamma(3, mean / 3),
        "beta": lambda: rng.beta(20 * share, 20 * (1 - share)).clip(1e-9, 1 - 1e-9),
        "lognormal": lambda: rng.lognormal(eta, 0.5),
        "student_t": lambda: eta + rng.standard_t(4, rows),
        "betabinomial": lambda: rng.binomial(data.trials, rng.beta(8 * share, 8 * (1 - share))),
        "tweedie": lambda: rng.gamma(rng.poisson(2 * mean**0.5), mean**0.5 / 2),
    }
    data["y"] = responses[model.family]()
    if "zero_inflation" in model.options:
        data["y"] *= rng.random(rows) > 0.25
    return data, nx.convert_node_labels_to_integers(nx.grid_2d_graph(side, side))


def time_model(name, seed, scale, *sizes):
    import nestlap as nl

    model, control = MODELS[name], nl.Control(progress=False)
    family = nl.family(model.family, link=model.link) if model.link else model.family

    def fit(mode, data, W):  # the formula names W
        result = nl.fit(f"y ~ {model.terms}", data, family, mode=mode, control=control, **model.options)
        result.summary()
        return result

    for size in sizes:
        inputs = simulate(model, max(round(ROWS[size] * float(scale)), ROWS["small"]), int(seed))
        for mode in model.modes:
            result, seconds, _ = timed(partial(fit, mode, *inputs), budget=0.1)
            emit(**{f"{size} {'ml' if mode == 'ml' else 'posterior'}": seconds})
            if not result.converged:
                emit(error=f"{size} {mode} did not converge")


def models(args):
    """Print the models' table, and yield each gap with its description."""
    columns = [f"{size} {kind}" for size in args.sizes for kind in ("ml", "posterior")]
    print(header("Model", *columns, "Memory", "Fault"))
    results = {}
    for name in dict.fromkeys(["baseline", *args.models]):
        result = results[name] = measuring.run_function(time_model, args, name, args.seed, args.scale, *args.sizes)
        cells = (duration(result[column]) if column in result else "" for column in columns)
        print(row(name, *cells, f"{result['peak']:.2f} GiB", result.get("error", "")))
        if "error" in result:
            yield float("inf"), f"{name}: {result['error']}"
        for column in columns:
            if column in result and column in results["baseline"]:
                yield result[column] / results["baseline"][column], f"{name}, {column}: {duration(result[column])}"


def groups_of(rows):
    """What `loo(group=)` leaves out: a workload's own groups, else stretches of time or squares of the map."""
    for column in ("g", "a", "id", "region"):
        if column in rows:
            return column
    return (rows.t // 100 if "t" in rows else rows.sx // 0.05 * 20 + rows.sy // 0.05).to_numpy()


def time_accessors(name, file, reference, path):
    import matplotlib

    matplotlib.use("agg")
    import matplotlib.pyplot as plt
    import numpy as np

    import nestlap as nl

    plt.subplots()[0].canvas.draw()  # matplotlib's own start is not counted
    train, _, fit = measuring.prepare(name, file, reference)
    result, seconds, _ = timed(lambda: fit("auto"), budget=0)
    emit(fit=seconds)
    work = {
        "save": lambda: result.save(path),
        "load": lambda: nl.load(path),
        "predict": result.predict,
        "plot": lambda: np.ravel(result.plot())[0].figure.canvas.draw(),
    }
    if isinstance(result, nl.Fit):
        work |= {"loo": result.loo, "check": result.check, "loo(group=)": partial(result.loo, groups_of(train))}
    for accessor, call in work.items():
        emit(**{accessor: timed(call)[1]})


def time_new_rows(file, path, rows):
    import numpy as np
    import pandas as pd

    import nestlap as nl

    rng, fit = np.random.default_rng(0), nl.load(path)
    new = pd.read_csv(file).drop(columns="y").sample(int(rows), replace=True, random_state=rng, ignore_index=True)
    for column in new.select_dtypes(float):  # new covariates, new sites and new irregular times
        new[column] = rng.uniform(new[column].min(), new[column].max(), len(new))
    emit(seconds=timed(lambda: fit.predict(new))[1])


def accessors(args):
    """Print the accessors' table, and yield each gap with its description."""
    rows = args.new_rows
    print(header("Workload", "Fit", *ACCESSORS, f"{rows:,} new rows", "Their memory", "Fault"))
    for name in args.workloads:
        file = measuring.data_file(name, args)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "fit.nestlap"
            result = measuring.run_function(time_accessors, args, name, file, args.reference, path)
            new = measuring.run_function(time_new_rows, args, file, path, rows)
        cells = (duration(result[each]) if each in result else "" for each in ("fit", *ACCESSORS))
        print(row(name, *cells, measuring.outcome(new), f"{new['peak']:.2f} GiB", result.get("error", "")))
        if "error" in result:
            yield float("inf"), f"{name}, after {list(result)[-2]}: {result['error']}"
        if "error" in new:
            yield float("inf"), f"{name}, new rows: {new['error']}"
        for each in ACCESSORS:
            if each in result:
                yield result[each] / max(result["fit"], 1), f"{name}, {each}: {duration(result[each])}"


PARTS = {part.__name__: part for part in (models, accessors)}


def main():
    parser = measuring.parser(__doc__, timeout=90)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="M", help="%(choices)s")
    parser.add_argument("--sizes", nargs="+", choices=ROWS, default=list(ROWS), help=f"in rows, {ROWS}")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--new-rows", type=int, default=1_000_000, help="how many new rows to predict")
    parser.add_argument("--worst", type=int, default=20, help="how many gaps to list for each part")
    parser.set_defaults(seed=1)
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    gaps = {part: sorted(PARTS[part](args), reverse=True) for part in args.parts}
    for part, found in gaps.items():
        print(f"\nThe worst gaps among the {part}:")
        for gap, description in [each for each in found if each[0] > 1][: args.worst]:
            print(f"{gap:8.1f}×  {description}")


if __name__ == "__main__":
    main()
