# %% [markdown]
# # Point counts, by `gp` and by `cf`
#
# Birds are counted at 2,000 points in a square of 100 km. Their log density rises by 0.4 with each unit of forest
# cover. It also has broad and local patterns that no covariate explains.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import nestlap as nl

rng = np.random.default_rng(0)


def landscape(wavelength, sd):
    """A random surface, as a sum of plane waves."""
    waves, phases = rng.normal(0, 2 * np.pi / wavelength, (2, 200)), rng.uniform(0, 2 * np.pi, 200)
    return lambda sites: 0.1 * sd * np.cos(sites[["x", "y"]].to_numpy() @ waves + phases).sum(axis=1)


broad, local = landscape(120, 0.7), landscape(30, 0.5)
points = pd.DataFrame(rng.uniform(0, 100, (2000, 2)), columns=["x", "y"])
points["forest"] = rng.normal(size=2000)
points["birds"] = rng.poisson(np.exp(1 + 0.4 * points.forest + broad(points) + local(points)))

# %% [markdown]
# ## A Matérn field
#
# `gp` is a latent term like any other. It has a posterior for its sd and range, and it combines with trends and groups.
# The report says how the field was represented.

# %%
gp = nl.fit("birds ~ forest + gp(x, y, nu=1.5)", points, family="poisson")
print(gp)

# %% [markdown]
# ## A coarse-to-fine field
#
# `cf` adds up ever narrower layers, at a cost that is linear in the number of sites. It stands alone beside the fixed
# effects, and has no evidence. Its broadest layer can stand in for the intercept, which is therefore vague.

# %%
cf = nl.fit("birds ~ forest + cf(x, y)", points, family="poisson")
print(cf)

# %% [markdown]
# ## Map both
#
# `predict` takes any new sites. These data are simulated, so each map can be held against the truth.

# %%
side = np.linspace(0, 100, 60)
grid = pd.DataFrame({"x": np.tile(side, 60), "y": side.repeat(60), "forest": 0.0})
truth = 1 + broad(grid) + local(grid)
maps = {"truth": truth}
for name, fit in {"gp": gp, "cf": cf}.items():
    found = fit.predict(grid)
    maps[name] = found.estimate
    error, covered = np.sqrt(np.mean((found.estimate - truth) ** 2)), (found.lower < truth) & (truth < found.upper)
    print(f"{name}: RMSE {error:.2f}, and 95% intervals cover {covered.mean():.0%}")

figure, axes = plt.subplots(1, 3, figsize=(10, 3.3), layout="constrained", sharey=True)
for ax, (name, values) in zip(axes, maps.items(), strict=True):
    image = ax.pcolormesh(side, side, np.reshape(values, (60, 60)), vmin=truth.min(), vmax=truth.max())
    ax.set(title=name, aspect=1)
figure.colorbar(image, ax=axes, label="log density")
figure.savefig("counts-maps.png")

# %% [markdown]
# ## Split the map by scale
#
# The layers of `cf` can be summed in bands, here above and below a bandwidth of 20 km. `cf.scales()` gives the numbers.

# %%
cf.plot("scales", cuts=[20])
plt.savefig("counts-scales.png")

# %% [markdown]
# Choose [`gp`](../gp.md) for other latent terms, for the evidence or for the range. Choose [`cf`](../coarse-to-fine.md)
# for very many sites, or for patterns at several scales. On real data, [`cross_validate`](../many-fits.md) compares
# the two.
