"""The mean response where the family's parameters move it, against exact posteriors and the delta method."""

import tracemalloc

import catalogue
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import nestlap as nl

WIDE = stats.norm(0, 3)
ONE_ROW = pd.DataFrame(index=[0])


def inflated_counts(rows, rate, extra_zeros):
    rng = np.random.default_rng(0)
    return pd.DataFrame({"y": rng.poisson(rate, rows) * (rng.random(rows) > extra_zeros)})


@pytest.mark.parametrize("case", [(150, 8, 0.6), (300, 1, 0.4), (100, 5, 0.03)])
def test_an_inflated_mean_has_its_exact_posterior(case):
    data = inflated_counts(*case)
    log_rate, logit = np.meshgrid(np.linspace(-2, 3, 900), np.linspace(-14, 4, 700))
    rate, present, zeros = np.exp(log_rate), special.expit(-logit), (data.y == 0).sum()
    height = zeros * np.log1p(present * np.expm1(-rate)) + (len(data) - zeros) * (np.log(present) - rate)
    height += data.y.sum() * log_rate + WIDE.logpdf(log_rate) + WIDE.logpdf(logit)
    exact = np.quantile(rate * present, [0.025, 0.5, 0.975], weights=special.softmax(height), method="inverted_cdf")

    fit = nl.fit(
        "y ~ 1", data, "poisson", zero_inflation="~ 1", priors={"Intercept": WIDE, "zero_inflation.Intercept": WIDE}
    )
    row, draws = fit.predict(ONE_ROW, type="response").iloc[0], fit.predict_draws(ONE_ROW, 40000, type="response")
    np.testing.assert_allclose(row[["lower", "estimate", "upper"]], exact, atol=0.1 * row.std_error)
    np.testing.assert_allclose(np.quantile(draws, [0.025, 0.5, 0.975]), exact, atol=0.12 * row.std_error)


@pytest.mark.parametrize("mode", ["ml", "laplace"])
@pytest.mark.parametrize("case", [(400, 8, 0.6), (2000, 0.7, 0.3)])
def test_one_point_counts_the_error_of_the_zero_inflation(case, mode):
    data = inflated_counts(*case)
    fit = nl.fit("y ~ 1", data, "poisson", zero_inflation="~ 1", mode=mode)
    # The estimate of the mean is the average count, whose variance the fitted model gives.
    rate, mean = np.exp(fit.coef().item()), data.y.mean()
    error = np.sqrt(mean * (1 + rate - mean) / len(data))
    assert fit.predict(ONE_ROW, type="response").std_error.item() == pytest.approx(error, rel=0.03)
    assert fit.predict_draws(ONE_ROW, 20000, type="response").std() == pytest.approx(error, rel=0.04)


@pytest.mark.parametrize("mode", ["ml", "laplace", "auto"])
def test_a_contrast_through_a_hurdle_has_the_error_of_two_averages(mode):
    rng, arm = np.random.default_rng(0), np.arange(600) % 2
    data = pd.DataFrame({"arm": arm, "y": rng.gamma(20, 1 / 20, 600) * (rng.random(600) < 0.4 + 0.3 * arm)})
    fit = nl.fit("y ~ arm", data, "gamma", zero_inflation="~ arm", mode=mode)
    contrast = fit.contrast(ONE_ROW.assign(arm=1), ONE_ROW.assign(arm=0), type="response")
    assert contrast.std_error.item() == pytest.approx(np.hypot(*data.groupby("arm").y.sem()), rel=0.05)


def test_a_lognormal_mean_has_the_error_of_cox():
    data = pd.DataFrame({"y": np.random.default_rng(0).lognormal(0, 2, 2000)})
    row, variance = (
        nl.fit("y ~ 1", data, "lognormal", mode="ml").predict(ONE_ROW, type="response"),
        np.log(data.y).var(),
    )
    error = np.sqrt((variance + variance**2 / 2) / len(data))
    assert np.log(row.upper / row.lower).item() == pytest.approx(2 * 1.96 * error, rel=0.02)


def test_a_contrast_says_when_it_leaves_rows_out():
    data = catalogue.frame()
    fit = nl.fit("real ~ x", data)
    with pytest.warns(nl.ModelWarning, match="leaves out 20 of"):
        fit.contrast(data, data.assign(x=data.x.where(data.index >= 20)))


def test_slips_in_the_options_of_results_are_named():
    fit = catalogue.fit("intercepts", "gaussian")
    for call, message in (
        (lambda: fit.summary(0.9), "level="),
        (lambda: fit.effect(["g"]), "Unknown effect"),
        (lambda: fit.variance_shares(levl=0.9), "Did you mean 'level'"),
        (lambda: nl.compare_models(fit, fit), "Name each fit"),
    ):
        with pytest.raises(nl.ModelError, match=message):
            call()


def test_limits_follow_the_ceiling_that_zero_inflation_puts_on_a_proportion():
    data = catalogue.frame()
    data["successes"] *= data.amount > 0
    fit = nl.fit("successes ~ x + (1 | g)", data, "binomial", trials="n", zero_inflation="~ z", mode="laplace")
    new = data.head(4).assign(g=99)
    table, draws = fit.predict(new, type="response", level=0.8), fit.predict_draws(new, 20000, type="response")
    np.testing.assert_allclose((draws > table.upper.to_numpy()).mean(axis=0), 0.1, atol=0.015)
    np.testing.assert_allclose((draws < table.lower.to_numpy()).mean(axis=0), 0.1, atol=0.015)


def test_a_fine_map_from_an_exact_field_is_predicted_in_little_memory():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.random((300, 2)), columns=["a", "b"])
    fit = nl.fit("y ~ gp(a, b)", data.assign(y=np.sin(5 * data.a) + rng.normal(0, 0.3, 300)), mode="laplace")
    grid = pd.DataFrame(rng.random((120_000, 2)), columns=["a", "b"])
    tracemalloc.start()
    predicted = fit.predict(grid)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 300 * len(grid)  # which one matrix of all the kriging weights would take
    pd.testing.assert_frame_equal(predicted[-50:], fit.predict(grid[-50:]))
