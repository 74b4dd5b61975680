"""The report, as text and as HTML."""

import copy
from xml.etree import ElementTree

import catalogue
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nestlap as nl
from nestlap.inference.problem import Prior
from nestlap.results.report import _numbers

DATA = catalogue.frame()


def row(fit, name):
    (line,) = [line for line in repr(fit).splitlines() if line.startswith(f"  {name}  ")]
    return line.removeprefix(f"  {name}").split()


def page(fit):
    return ElementTree.fromstring(fit._repr_html_())


def test_it_says_what_the_tables_do():
    fit = catalogue.fit("icar", "negbin")
    for table in (fit.summary(), fit.hyper().loc[["icar(region).sd", "rw1(t).sd"]]):
        for name, values in table.iterrows():
            np.testing.assert_allclose(np.array(row(fit, name), dtype=float), values, atol=0.01 * values.std_error)
    for text in (" ".join(repr(fit).split()), " ".join(page(fit).itertext())):
        for part in (fit.formula, "negbin, log link", fit.backend, fit.selection_reason, f"{fit.logLik():.2f}"):
            assert part in text
        assert "1 island" in text and "converge" not in text


def test_rows_left_out_and_zero_inflation():
    data = DATA.assign(sparse=DATA["sparse"].where(DATA.index >= 7))
    text = repr(catalogue.fit("none", "inflated", data))
    assert "113 used, 7 left out" in text and "zero inflation ~ 1" in text and "Latent terms" not in text


def test_fixed_parameters_are_marked_under_every_name():
    fit = catalogue.fit("rw1", "gaussian", priors={"x": 0.5, "rw1(t).precision": 4})
    assert row(fit, "x") == ["0.5", "fixed"] and row(fit, "rw1(t).precision") == ["4", "fixed"]
    assert row(fit, "rw1(t).sd")[-1] == "fixed" and "fixed" not in row(fit, "gaussian.sd")


def test_maximum_likelihood_gives_aic_and_names_a_zero_sd():
    level = DATA.assign(y=DATA.real - DATA.groupby("g").real.transform("mean"))
    fit = nl.fit("y ~ (1 | g)", level, mode="ml")
    assert " ".join(row(fit, "g.sd")) == "0 zero at the optimum"
    assert f"{6 - 2 * fit.logLik():.2f}, with 3 parameters" in repr(fit) and "evidence" not in repr(fit)


def test_a_fit_that_did_not_converge_says_so():
    solution = copy.copy(catalogue.fit("none", "poisson")._solution)
    solution.converged = False
    assert "did not converge" in repr(nl.Fit(solution)) and "did not converge" in nl.Fit(solution)._repr_html_()


def test_long_tables_and_names_are_cut():
    name = "a_long_name_" * 12
    fit = nl.fit(f"real ~ {name}", DATA.assign(**{name: [f"level\n{i % 40:02}" for i in DATA.index]}))
    lines = repr(fit).splitlines()
    assert max(map(len, lines)) <= 100 and sum("[T.level " in line for line in lines) == 22
    assert "17 more rows are in summary()." in repr(fit) and "level 39]" in repr(fit)


def test_users_text_stays_text():
    label = "<script>a</script> & $x^$"
    fit = nl.fit("real ~ kind", DATA.assign(kind=np.where(DATA.x > 0, label, "0")))
    assert page(fit).find(".//script") is None and f"kind[T.{label}]" in "".join(page(fit).itertext())
    assert all(piece == "$" for piece in page(fit).itertext() if "$" in piece)


def test_it_factorises_nothing_beyond_the_coefficients(monkeypatch):
    fit = catalogue.fit("panel_ar1", "poisson")
    fit.coef()
    fit._solution.mixture._kept.clear()
    monkeypatch.delattr(Prior, "covariance")
    assert row(fit, "ar1(t | g)") == [str(len(DATA.groupby(["g", "t"]))), "10", "temporal"]


def test_coarse_to_fine():
    fit = nl.fit("real ~ x + cf(east, north)", DATA)
    assert f"{len(fit.bandwidths)} layers" in repr(fit) and "Log evidence" not in repr(fit)
    assert float(*row(fit, "gaussian.sd")) == pytest.approx(fit.hyper().estimate["gaussian.sd"], rel=1e-3)


@given(st.integers(-20, 20), st.floats(-1e6, 1e6), st.floats(1, 10))
def test_rounding_is_slight_beside_the_uncertainty_in_any_units(power, estimate, error):
    values = 10.0**power * np.array([estimate, error, estimate - 2 * error, estimate + 2 * error])
    np.testing.assert_allclose(np.array(_numbers(*values), dtype=float), values, rtol=0, atol=0.011 * values[1])
