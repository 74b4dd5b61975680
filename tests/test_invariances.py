"""Changes to the data that must leave a fit as it is, through `fit` and its accessors."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from catalogue import FAMILIES, fit, frame
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

ROWS = frame(rows=72)
FEW = settings(max_examples=3)
seeds = st.integers(1, 2**32 - 1)
factors = st.floats(-6, 6).filter(lambda power: abs(power) > 0.1).map(lambda power: 10.0**power)
every_kind = pytest.mark.parametrize(
    "case",
    [
        ("slopes", "gaussian"),
        ("nested", "lognormal"),
        ("rw2", "poisson"),
        ("ar1", "binomial"),
        ("panel_ou", "gaussian"),
        ("smooth", "gamma"),
        ("drift", "beta"),
        ("bym2", "gaussian"),
        ("exact", "gaussian"),
        ("none", "inflated"),
    ],
    ids="-".join,
)


@cache
def clean(case):
    return fit(*case, ROWS)


def assert_same(changed, reference, unit=1.0, origin=0.0):
    """The same evidence and predictions, where the response is ``origin + unit * y``."""
    found, wanted = (each.predict().loc[ROWS.index] for each in (changed, reference))
    found[["estimate", "lower", "upper"]] -= origin
    assert_allclose(found / unit, wanted, atol=1e-5)
    assert changed.logLik() + len(ROWS) * np.log(unit) == pytest.approx(reference.logLik(), abs=1e-5)


@every_kind
@FEW
@given(seeds)
def test_row_order(case, seed):
    shuffled = ROWS.sample(frac=1, random_state=seed)
    changed = fit(*case, shuffled)
    assert_same(changed, clean(case))
    assert changed.predict().index.equals(shuffled.index)
    assert_allclose(changed.hyper(), clean(case).hyper(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("term", ["intercepts", "nested", "panel_rw1"])
@FEW
@given(st.lists(st.text("abé:_/<$", min_size=1), min_size=10, max_size=10, unique=True))
def test_labels(term, labels):
    case = term, "gaussian"
    changed = fit(*case, ROWS.assign(g=np.array(labels)[ROWS.g], h=0.5 - ROWS.h))
    assert_same(changed, clean(case))
    if term != "panel_rw1":
        assert_allclose(changed.effect("g").loc[labels], clean(case).effect("g"), atol=1e-5)


@every_kind
@FEW
@given(factors, factors)
def test_units_of_covariates_time_and_space(case, first, second):
    units = {"x": first, "z": second, "t": second, "when": first, "east": first, "north": first}
    changed = fit(*case, ROWS.assign(**{name: ROWS[name] * unit for name, unit in units.items()}))
    assert_same(changed, clean(case))
    assert_allclose(changed.summary().loc["x"] * first, clean(case).summary().loc["x"], atol=1e-5)


@pytest.mark.parametrize("case", [("slopes", "gaussian"), ("ou", "gaussian")], ids="-".join)
@FEW
@given(factors, st.floats(-1e3, 1e3))
def test_units_of_the_response(case, unit, origin):
    changed = fit(*case, ROWS.assign(real=unit * (ROWS.real + origin)))
    assert_same(changed, clean(case), unit, unit * origin)
    assert_allclose(changed.hyper().iloc[0] / unit, clean(case).hyper().iloc[0], rtol=1e-4)


@pytest.mark.parametrize("mode", ["nested_laplace", "auto"])
@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_units_of_a_heavy_tailed_response(mode, unit):
    changed = fit("rw1", "student_t", ROWS.assign(real=unit * ROWS.real), mode=mode)
    assert_same(changed, fit("rw1", "student_t", ROWS, mode=mode), unit)


@pytest.mark.parametrize("term", ["rw1", "rw2", "ar1", "ou", "panel_rw2", "slopes", "exact"])
@FEW
@given(st.integers(-(10**5), 10**5).filter(bool))
def test_origin_of_time_space_and_a_random_slope(term, origin):
    case = term, "gaussian"
    changed = fit(*case, ROWS.assign(**{name: ROWS[name] + origin for name in ("t", "when", "east", "x")}))
    assert_same(changed, clean(case))


@every_kind
@settings(max_examples=2)
@given(seeds)
def test_weights_against_repeated_rows(case, seed):
    counts = np.random.default_rng(seed).integers(1, 4, len(ROWS))
    repeated = pd.concat([ROWS, ROWS.loc[ROWS.index.repeat(counts - 1)]], ignore_index=True)
    assert_same(fit(*case, ROWS, weights=counts), fit(*case, repeated))


@every_kind
def test_rows_with_no_response_add_nothing(case):
    blank = ROWS.head(9).assign(**{FAMILIES[case[1]][0]: np.nan}, x=40.0, g=99, t=np.arange(9) + 3, east=1.3)
    changed = fit(*case, pd.concat([ROWS, blank], ignore_index=True))
    assert_same(changed, clean(case))
    assert_allclose(changed.predict().tail(9), clean(case).predict(blank), atol=1e-5)


@every_kind
@FEW
@given(seeds)
def test_one_row_against_many(case, seed):
    rng = np.random.default_rng(seed)
    new = ROWS.head(8).assign(g=rng.integers(7, 13, 8), t=rng.integers(-2, 9, 8), east=rng.random(8))
    new = new.assign(when=new.t + 0.25, z=2 * new.z)
    row, result = rng.integers(8), clean(case)
    for options in ({}, {"type": "response"}):
        assert_allclose(result.predict(new.iloc[[row]], **options), result.predict(new, **options).iloc[[row]], 1e-6)
    assert_allclose(result.predict(ROWS.iloc[[row]]), result.predict().iloc[[row]], atol=1e-8)
