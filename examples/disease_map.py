# %% [markdown]
# # A disease map over time
#
# Cases are counted in 144 districts over 8 years. The districts differ widely in population, so the rates of the
# small ones are mostly noise. Risk is higher in the east and rises everywhere, and an outbreak grows in the
# north-west. This needs the `geo` extra.

# %%
import geopandas
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import shapely

import nestlap as nl

rng = np.random.default_rng(0)
centres = (np.mgrid[:12, :12].reshape(2, -1).T + rng.uniform(0.1, 0.9, (144, 2))) / 12
cells = shapely.get_parts(shapely.voronoi_polygons(shapely.multipoints(centres)))
districts = geopandas.GeoDataFrame({"district": range(144)}, geometry=shapely.clip_by_rect(cells, 0, 0, 1, 1))
east, north = districts.centroid.x, districts.centroid.y

places = pd.DataFrame({"district": districts.district, "people": rng.lognormal(9, 1, 144).round()})
places["lasting"] = 0.8 * (east - 0.5) + rng.normal(0, 0.1, 144)
places["outbreak"] = np.exp(-((east - 0.2) ** 2 + (north - 0.8) ** 2) / 0.05)

counts = places.merge(pd.DataFrame({"year": range(2017, 2025)}), how="cross")
elapsed = (counts.year - 2017) / 7
counts["true_rate"] = np.exp(counts.lasting + elapsed * (0.3 + 1.2 * counts.outbreak)) / 1000
counts["cases"] = rng.poisson(counts.people * counts.true_rate)

# %% [markdown]
# ## A map, a trend, and departures from both
#
# The offset is the log of the exposure, so the rest of the formula describes a rate. `bym2` is a map that is partly
# smooth and partly independent. The interaction lets districts leave the common trend, together with their neighbours.

# %%
W = nl.adjacency_from_polygons(districts, "district")
main = "cases ~ offset(log(people)) + bym2(district, W) + rw1(year)"
steady = nl.fit(main, counts, family="poisson")
fit = nl.fit(main + " + icar(district, W):rw1(year)", counts, family="poisson")

print(fit, end="\n\n")
print(nl.compare_models(steady=steady, changing=fit).round(1))

# %% [markdown]
# The interaction sums to zero over the years, so the outbreak shows as a corner that starts below its own average and
# ends above it.

# %%
fit.plot("icar(district):rw1(year)", regions=districts, times=[2017, 2020, 2024])
plt.savefig("disease-change.png")

# %% [markdown]
# ## Rates, and the chance that they are high
#
# Predictions include the offset, so a population of 1,000 gives rates per 1,000. Joint draws answer any other question,
# such as where the rate exceeds 2.

# %%
last = counts[counts.year == 2024].reset_index(drop=True)
per_thousand = last.assign(people=1000)
rates = {
    "Raw rate": 1000 * last.cases / last.people,
    "Fitted rate": fit.predict(per_thousand, type="response").estimate,
    "True rate": 1000 * last.true_rate,
}
above_two = (fit.predict_draws(per_thousand, 2000, type="response") > 2).mean(axis=0)

figure, axes = plt.subplots(1, 4, figsize=(11, 3.2), layout="constrained")
for ax, (title, rate) in zip(axes, rates.items(), strict=False):
    districts.plot(rate, ax=ax, vmin=0, vmax=4).set_title(title)
districts.plot(above_two, ax=axes[3], vmin=0, vmax=1, cmap="Reds").set_title("P(rate > 2)")
for ax in axes:
    ax.set_axis_off()
figure.colorbar(axes[0].collections[0], ax=axes[:3], shrink=0.7, label="cases per 1,000 in 2024")
figure.colorbar(axes[3].collections[0], shrink=0.7)
figure.savefig("disease-rates.png")

for title in ("Raw rate", "Fitted rate"):
    print(f"{title}: RMSE {np.sqrt(np.mean((rates[title] - rates['True rate']) ** 2)):.2f}")

# %% [markdown]
# ## Next year's total
#
# Districts rise and fall together, so the total needs joint draws and not a sum of intervals.

# %%
totals = fit.predict_draws(last.assign(year=2025), 2000, type="response", interval="prediction").sum(axis=1)
low, middle, high = np.quantile(totals, [0.025, 0.5, 0.975])
print(f"{last.cases.sum()} cases in 2024, and {middle:.0f} ({low:.0f} to {high:.0f}) forecast for 2025")

# %% [markdown]
# A first-order walk forecasts no further rise, and `rw2(year)` would carry the slope on.
# [Regions and space-time](../areal.md) has the other interactions, and the forms that `W` may take.
