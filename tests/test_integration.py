"""The exploration of the hyperparameters, against closed forms and against dearer runs."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import nestlap as nl
from nestlap.inference.correction import corrected
from nestlap.inference.integration import Explorer, gaussian_frame, integrate
from nestlap.inference.propagation import propagate
from nestlap.inference.search import Point


def binary_panel(subjects, seed):
    """Eight irregular visits each, where a subject's own level trades off against a slow process."""
    rng = np.random.default_rng(seed)
    times = np.sort(rng.uniform(0, 10, (subjects, 8)))
    root = np.linalg.cholesky(1 + 1.5 * np.exp(-0.4 * np.abs(times[:, :, None] - times[:, None])))
    eta = -0.5 + (root @ rng.normal(size=(subjects, 8, 1))).ravel()
    return pd.DataFrame({"id": np.arange(len(eta)) // 8, "t": times.ravel(), "y": rng.random(len(eta)) < expit(eta)})


def hyperparameters(data):
    return nl.fit("y ~ (1 | id) + ou(t, group_var=id)", data, "binomial", control=nl.Control(progress=False)).hyper()


def test_a_design_around_a_false_mode_moves_to_the_true_one():
    def objective(z, near=None):
        heights = np.array([-0.5 * z[0] ** 2, 12 - 0.5 * (z[0] - 6) ** 2])
        height = np.logaddexp(*heights)
        return Point(z, height, np.array([np.exp(heights - height) @ [-z[0], 6 - z[0]]]), None)

    explorer = Explorer(objective, 0.002, 1e3, lambda task, items: [task(item) for item in items])
    integral = integrate(explorer, objective(np.zeros(1)), np.eye(1), np.zeros(1), 0.04)
    assert integral.sample_weights @ integral.sample[:, 0] == pytest.approx(6, abs=0.02)
    assert integral.log_integral == pytest.approx(12 + 0.5 * np.log(2 * np.pi), abs=0.02)


def test_a_large_panel_recovers_the_truth_where_laplace_finds_no_subject_effect():
    found = hyperparameters(binary_panel(7000, 1))
    assert (np.abs(found.estimate - [1.0, 1.5**0.5, 0.4]) < 3 * found.std_error).all()
    assert found.std_error.iloc[0] < 0.08


def test_a_carried_correction_holds_along_a_ridge(monkeypatch):
    data = binary_panel(400, 1)
    carried = hyperparameters(data)
    monkeypatch.setattr("nestlap.inference.bayes._DEAR", np.inf)
    everywhere = hyperparameters(data)
    assert not carried.equals(everywhere)
    assert (np.abs(carried.estimate - everywhere.estimate) < 0.125 * everywhere.std_error).all()
    np.testing.assert_allclose(carried.std_error, everywhere.std_error, rtol=0.1)


def test_the_noise_has_a_floor_only_where_the_nodes_can_fit_every_row():
    rng, rows = np.random.default_rng(0), np.arange(10_000)
    walk = rng.normal(size=10_000).cumsum()
    fit = nl.fit("y ~ ou(t)", {"t": rows, "y": walk}, priors={"gaussian.sd": stats.halfnorm(scale=1e-7)})
    assert fit.converged
    assert 1e-4 < fit.hyper().estimate["gaussian.sd"] / walk.std() < 5e-4
    precise = {"g": rows % 50, "y": rng.normal(size=50)[rows % 50] + 1e-5 * rng.normal(size=10_000)}
    assert nl.fit("y ~ (1 | g)", precise).hyper().estimate["gaussian.sd"] == pytest.approx(1e-5, rel=0.03)


def test_a_correction_moves_the_evidence_to_second_order_only_while_that_is_small():
    counts = np.random.default_rng(0).poisson(2, 50)
    mixture = nl.fit("y ~ 1", {"y": counts}, "poisson")._solution.mixture
    propagated = propagate(mixture.prior(0), mixture.sites(0), tolerance=1e-12)

    def gain(sds):
        def pushed(_, change):
            change.slope += sds / propagated.gaussian.sd

        return corrected(propagated, [pushed]).log_evidence - propagated.approximation.log_evidence

    assert gain(0.4) == pytest.approx(0.5 * 0.4**2, rel=1e-3)
    assert abs(gain(15.0)) < 0.01


def test_a_leap_that_no_slope_explains_is_left_out():
    def objective(z, near=None):
        return Point(z, -0.5 * z[0] ** 2 + 50 * (z[0] > 2.2), -z, None)

    explorer = Explorer(objective, 0.002, 1e3, lambda task, items: [task(item) for item in items])
    mode = objective(np.zeros(1))
    visited = explorer.visit([mode], gaussian_frame(mode.z, np.eye(1)), np.array([[3.0], [-3.0]]))
    assert [point.z[0] for point in visited] == [1.5, -3.0]
