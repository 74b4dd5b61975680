# %% [markdown]
# # Repeated binary visits
#
# In a trial, 300 patients report whether they have symptoms, at 12 visits on irregular days. Some patients are
# always more prone than others. Each also has good and bad spells that last about a month. The treatment lowers
# the log odds of symptoms by 1.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import expit

import nestlap as nl

rng = np.random.default_rng(0)


def patient(label):
    day = np.sort(rng.choice(180, 12, replace=False))
    spells = rng.multivariate_normal(np.zeros(12), 1.5**2 * np.exp(-abs(day - day[:, None]) / 30), method="cholesky")
    treated, proneness = label % 2, rng.normal(0, 1.2)
    symptoms = rng.random(12) < expit(0.3 - treated + proneness + spells)
    return pd.DataFrame({"id": label, "day": day, "treated": treated, "symptoms": symptoms})


visits = pd.concat(map(patient, range(300)), ignore_index=True)

# %% [markdown]
# ## A random intercept is not enough
#
# `(1 | id)` makes all of a patient's visits equally alike. `check` finds that close visits are more alike than that.

# %%
lasting = nl.fit("symptoms ~ treated + (1 | id)", visits, family="binomial")
for finding in lasting.check().itertuples():
    print(finding.finding, finding.advice, sep="\n")

# %% [markdown]
# ## Add passing spells
#
# `ou` is a process whose correlation falls as exp(−decay · days apart), at any spacing of the visits. `group_var`
# gives each patient a copy. The true sds are 1.2 and 1.5, and the true decay is 1/30 a day.

# %%
fit = nl.fit("symptoms ~ treated + (1 | id) + ou(day, group_var=id)", visits, family="binomial")
print(fit, end="\n\n")
print(nl.compare_models(lasting=lasting, spells=fit).round(1))

# %% [markdown]
# One yes or no says little of the latent value behind it, and Laplace's approximation is then biased. The report's
# `Method` shows that the fit measured this, and what it did about it.
#
# Very slow spells look like lasting differences, so the data cannot rule out an `id.sd` of zero. The treatment's
# interval allows for that, because the fit integrates over these three posteriors.

# %%
fit.plot("hyper")
plt.savefig("visits-hyper.png")

# %% [markdown]
# ## Follow single patients
#
# Each panel has one patient's answers, and the band for that patient's chance of symptoms.

# %%
fit.plot("trajectories", groups=[0, 1, 2, 3, 4, 5])
plt.savefig("visits-patients.png")

# %% [markdown]
# ## One patient, or the population?
#
# The coefficient compares a patient with the same patient untreated. The population's rate of symptoms moves less
# than a typical patient's chance does, because many patients are almost always or almost never ill.

# %%
treated, control = pd.DataFrame({"treated": [1]}), pd.DataFrame({"treated": [0]})
differences = {
    "typical patient": fit.contrast(treated, control, type="response", effects="none"),
    "population": fit.contrast(treated, control, type="response", effects="marginal"),
}
print(pd.concat(differences).droplevel(1).round(3))

# %% [markdown]
# The second is the risk difference that a trial reports. [Prediction](../prediction.md) has more on the two.
