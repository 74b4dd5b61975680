"""Save small fits in the current format, with the numbers that they must still give in later versions.

Run ``python tests/saved/write.py`` when the format's version rises, and leave the older folders as they are.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import nestlap as nl
from nestlap.results.storage.archive import FORMAT

RING = {region: [(region + 1) % 6] for region in range(6)}


def simulated(rows, groups, times, rng):
    data = pd.DataFrame({"x": rng.normal(size=rows), "east": rng.random(rows), "north": rng.random(rows)})
    data = data.assign(g=rng.integers(groups, size=rows), t=rng.integers(times, size=rows), region=np.arange(rows) % 6)
    eta = 0.5 * data.x + np.cos(2.0 * data.g) + 0.5 * np.sin(data.t) + np.sin(4 * data.east) + 0.5 * np.cos(data.region)
    return data.assign(g="g" + data.g.astype(str), count=rng.poisson(np.exp(eta)), present=rng.logistic(eta) > 0)


def main():
    rng = np.random.default_rng(1)
    data, newdata = simulated(150, 10, 6, rng), simulated(8, 12, 9, rng)
    priors = {"x": stats.norm(0, 2), "rw1(t).sd": 0.5}
    fits = {
        "panel": nl.fit("present ~ x + (1 | g) + rw1(t)", data, "binomial", priors=priors, mode="ep"),
        "spatial": nl.fit("count ~ scale(x) + bym2(region, RING) + gp(east, north)", data, "negbin", mode="ml"),
        "coarse_to_fine": nl.fit("count ~ x + cf(east, north)", data, "poisson"),
    }
    folder, expected = Path(__file__).parent / f"format-{FORMAT}", {}
    folder.mkdir(exist_ok=True)
    for name, fit in fits.items():
        fit.save(folder / f"{name}.nestlap")
        expected[name] = {
            "backend": fit.backend,
            "summary": fit.summary().to_numpy().tolist(),
            "newdata": newdata.to_dict("list"),
            "predictions": fit.predict(newdata).to_numpy().tolist(),
        }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
