# %% [markdown]
# # A trend that confounds a slope
#
# A species is recorded as present or absent at 30 new plots a year, for 40 years. It favours warm plots. The plots
# grow warmer over the years, and over the same years the species declines for reasons that nobody measured.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import expit

import nestlap as nl

rng = np.random.default_rng(1)
years = np.arange(1985, 2025)
decline = pd.Series(-0.08 * (years - years.mean()) + 0.6 * np.sin(years / 3), index=years)

plots = pd.DataFrame({"year": years.repeat(30)})
plots["warmth"] = rng.normal(0.07 * (plots.year - years.mean()), 1)
plots["present"] = rng.random(len(plots)) < expit(0.8 * plots.warmth + plots.year.map(decline))

# %% [markdown]
# ## Fit the trend
#
# `rw1(year)` is a random walk: each year's level is the last one's plus a step, and the data decide how large the
# steps are. Printing a fit gives its report.

# %%
trend = nl.fit("present ~ warmth + rw1(year)", plots, family="binomial")
print(trend)

# %% [markdown]
# ## Compare it with the flat model
#
# The true slope is 0.8. A model with no trend charges the decline to warmth, so its slope is far too small, and
# its interval gives no hint of that.

# %%
flat = nl.fit("present ~ warmth", plots, family="binomial")
slopes = pd.DataFrame({"flat": flat.summary().loc["warmth"], "trend": trend.summary().loc["warmth"]}).T
print(slopes.round(2))

# %% [markdown]
# `logLik` is the log evidence, log p(y). It averages over the priors, so it has already charged the trend for its
# flexibility. A difference above 5 is strong support.

# %%
print(nl.compare_models(flat=flat, trend=trend).round(1))

# %% [markdown]
# `check` finds the flat model's fault with no rival to compare it with.

# %%
for finding in flat.check().itertuples():
    print(finding.finding, finding.advice, sep="\n")

# %% [markdown]
# ## Look at the trend, and forecast it
#
# The walk sums to zero, so it shows departures from the intercept. `predict` carries it past the last year with no
# refit, in a band that widens.

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
trend.plot("rw1(year)", ax=left)
left.plot(decline - decline.mean(), "k--", label="truth")
left.legend()

ahead = pd.DataFrame({"year": range(1985, 2036), "warmth": 0.0})
chance = trend.predict(ahead, type="response")
right.fill_between(ahead.year, chance.lower, chance.upper, alpha=0.25)
right.plot(ahead.year, chance.estimate)
right.axvline(years[-1], color="grey", linestyle=":")
right.set(title="Chance of presence at a warmth of 0", xlabel="year", ylim=(0, 1))
figure.savefig("trend.png")

# %% [markdown]
# The slope is now learnt mostly from the differences between plots in one year. A covariate that varies only
# between years would compete with the walk, and get a wide interval. [Time and smooths](../time.md) has the other
# temporal terms.
