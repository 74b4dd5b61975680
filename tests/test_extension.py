"""The contributor's page adds a term from outside the package. This holds that very code to dense algebra."""

import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import nestlap as nl

PAGE = Path(__file__).parents[1] / "docs" / "contributing.md"
exec(re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[0])
Related = globals()["Related"]

rng = np.random.default_rng(0)
NAMES = pd.Index(list("hgfedcba"))
KINSHIP = pd.DataFrame(0.7 ** abs(np.arange(8) - np.arange(8)[:, None]), index=NAMES, columns=NAMES)
DATA = pd.DataFrame({"species": rng.choice(NAMES[1:], 60)})
PICKS = np.eye(8)[NAMES.get_indexer(DATA.species)]
DATA["y"] = rng.normal(PICKS @ np.linalg.cholesky(KINSHIP) @ rng.normal(size=8), 0.5)
DATA["count"] = rng.poisson(np.exp(DATA.y))


def test_the_posterior_equals_dense_integration():
    prior = stats.expon()
    priors = {"gaussian.sd": 0.5, "related(species).sd": prior}
    fit = nl.fit("y ~ 0", DATA, latent=Related("species", KINSHIP), priors=priors)

    sds, step = np.linspace(0.01, 8, 400, retstep=True)
    masses, means, squares = [], [], []
    for sd in sds:
        K = sd**2 * KINSHIP.to_numpy()
        V = PICKS @ K @ PICKS.T + 0.25 * np.eye(60)
        gain = np.linalg.solve(V, PICKS @ K).T
        masses.append(stats.multivariate_normal(cov=V).pdf(DATA.y) * prior.pdf(sd) * step)
        means.append(gain @ DATA.y)
        squares.append(np.diag(K - gain @ PICKS @ K) + means[-1] ** 2)
    mean, square = (np.average(each, axis=0, weights=masses) for each in (means, squares))

    assert fit.logLik() == pytest.approx(np.log(sum(masses)), abs=0.01)
    for table in fit.effect("related(species)").loc[NAMES], fit.predict(pd.DataFrame({"species": NAMES})):
        np.testing.assert_allclose(table.estimate, mean, atol=0.005)
        np.testing.assert_allclose(table.std_error, np.sqrt(square - mean**2), rtol=0.02)


def test_unrelated_species_are_a_random_intercept():
    unrelated = Related("species", pd.DataFrame(np.eye(8), index=NAMES, columns=NAMES))
    own, bar = nl.fit("count ~ 1", DATA, "poisson", latent=unrelated), nl.fit("count ~ (1 | species)", DATA, "poisson")
    assert own.logLik() == pytest.approx(bar.logLik(), abs=0.02)
    assert own.loo().elpd == pytest.approx(bar.loo().elpd, abs=0.05)
    np.testing.assert_allclose(own.hyper(), bar.hyper(), rtol=0.02)


def test_it_pickles_and_refuses_an_unknown_species():
    fit = nl.fit("count ~ 1", DATA, "poisson", latent=Related("species", KINSHIP))
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(fit)).predict(), fit.predict())
    with pytest.raises(nl.ModelError, match="dodo"):
        fit.predict(pd.DataFrame({"species": ["dodo"]}))
