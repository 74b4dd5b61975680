"""Temporal terms against covariances built densely from their definitions."""

import numpy as np
import pandas as pd
import pytest
from dense_terms import check_term, context, covariance, dense, dense_precision
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import nestlap as nl
from nestlap import fit
from nestlap.errors import ModelError, ModelWarning
from nestlap.latent import TETHER
from nestlap.terms.grouped import Grouped
from nestlap.terms.temporal import smooth, temporal_ar1, temporal_ou, temporal_rw1, temporal_rw2
from nestlap.terms.temporal.scaling import first_order_variances, second_order_variances

TIMES = np.array([1.0, 2, 3, 6, 7, 9, 10, 11])
SERIES = pd.DataFrame({"t": TIMES})
PANEL = pd.DataFrame({"t": [3, 1, 2, 6, 5, 4, 5, 7, 2, 2], "g": list("aaaabcccdd")})
NEW = pd.DataFrame({"t": [4, 5, 5, 0, -2, 8, 12, 9, 3, 2, 6, 6, 0, 3, 3, 7], "g": list("aaaaaaabbcceeeef")})
WALKS = [temporal_rw1, temporal_rw2]


def build(spec, frame, **options):
    return spec.build(context(frame, **options))


def series(times):
    return pd.DataFrame({"t": times})


def structure(times, order, period=None):
    """The walk's precision matrix, from its differences."""
    n = len(times)
    gaps = np.diff(np.append(times, times[0] + period) if period else times)
    slopes = (np.roll(np.eye(n), 1, axis=1) - np.eye(n))[: len(gaps)] / gaps[:, None]
    if order == 1:
        return slopes.T @ (gaps[:, None] * slopes)
    bends = (slopes - np.roll(slopes, 1, axis=0))[0 if period else 1 :]
    masses = ((gaps + np.roll(gaps, 1)) / 2)[0 if period else 1 :]
    return bends.T @ (bends / masses[:, None])


def scaled(times, order, period=None):
    """The constrained covariance at an sd of 1, and the precision that goes with it."""
    inverse = np.linalg.pinv(structure(times, order, period), rcond=1e-13, hermitian=True)
    spread = np.exp(np.log(np.diag(inverse)).mean())
    return inverse / spread, spread


def conditional(precision, new):
    """The weights on the other values, and the covariance, of the values marked `new`."""
    inner = np.linalg.inv(precision[np.ix_(new, new)])
    return -inner @ precision[np.ix_(new, ~new)], inner


@pytest.mark.parametrize("period", [None, 12])
@pytest.mark.parametrize("order", [1, 2])
def test_walks_match_their_definition(order, period):
    term = build(WALKS[order - 1]("t", cyclic=bool(period), period=period), SERIES, scale=0.3)
    check_term(term, [0.7], SERIES)
    unit, spread = scaled(TIMES, order, period)
    line = 1.5 * (TIMES - TIMES.mean()) / TIMES.std() * (order == 2 and not period)
    assert_allclose(covariance(term, [0.7]), 0.49 * unit + np.outer(line, line), atol=1e-9)
    assert_allclose(term.report(np.array([0.7]))[f"rw{order}(t).precision"], spread / 0.49)


def test_scaling_stays_accurate_on_a_million_nodes():
    n = 1_000_000
    times = np.arange(n, dtype=float)
    assert_allclose(first_order_variances(times, n), (n**2 - 1) / (12 * n), rtol=1e-8)
    assert_allclose(second_order_variances(times, np.ones(n), n), n**3 / 720, rtol=1e-7)
    assert_allclose(second_order_variances(times, np.ones(n), None)[[0, -1]], n**3 / 105, rtol=1e-4)


@pytest.mark.parametrize("mode", ["auto", "ml"])
def test_a_long_walk_follows_a_fast_cycle(mode):
    t = np.arange(5000)
    y = np.random.default_rng(0).normal(np.sin(0.15 * t), 0.5)
    assert fit("y ~ rw2(t)", {"y": y, "t": t}, mode=mode).hyper().estimate["gaussian.sd"] == pytest.approx(0.5, rel=0.1)


def test_linear_part_is_left_out_or_maximised():
    spec = temporal_rw2("t")
    assert build(spec, SERIES, spans=lambda column: True).size == build(spec.as_factor(), SERIES).size == 8
    term = build(spec, SERIES, maximum_likelihood=True)
    check_term(term, [0.7], SERIES)
    assert list(term.maximised) == [8]
    assert_allclose(dense_precision(term, [0.7])[8], TETHER * np.eye(9)[8])


@pytest.mark.parametrize(
    ("order", "period", "new"),
    [
        (1, None, [-3, 0, 3.5, 4, 5.5, 8, 12, 20]),
        (1, 14, [3.5, 5, 11.5, 13, 14.5]),
        (2, None, [-2, -1, 0, 12, 13, 14]),
        *[(2, period, [time]) for time in (1.2, 4, 8.5, 10.5) for period in (None, 14)],
        (2, 14, [13]),
    ],
)
def test_walks_extend_by_their_gaussian_conditional(order, period, new):
    term = build(WALKS[order - 1]("t", cyclic=bool(period), period=period).as_factor(), SERIES)
    union = np.union1d(TIMES, new)
    precision = structure(union, order, period) * scaled(TIMES, order, period)[1] / 0.49
    weights, innovation = conditional(precision, np.isin(union, new))
    extension = term.extend(series(new))(np.array([0.7]))
    root = dense(extension.root())
    assert_allclose(dense(extension.design), weights, atol=1e-9)
    assert_allclose(root @ root.T, innovation, atol=1e-9)
    assert_allclose(extension.variance, np.diag(innovation))


def test_rw2_forecast_after_an_uneven_gap_skips_steps_exactly():
    times, ahead = np.array([0.0, 1, 2, 5]), np.arange(6.0, 16)
    term = build(temporal_rw2("t").as_factor(), series(times))
    union = np.union1d(times, ahead)
    _, innovation = conditional(structure(union, 2) * scaled(times, 2)[1], union > 5)
    root = dense(term.extend(series(ahead[[9, 2, 5]]))(np.ones(1)).root())
    assert_allclose(root @ root.T, innovation[np.ix_([9, 2, 5], [9, 2, 5])])


@pytest.mark.parametrize("group", [None, "g"])
@pytest.mark.parametrize(
    ("make", "memory", "base"),
    [(temporal_ar1, 0.6, 0.6), (temporal_ar1, -0.7, -0.7), (temporal_ar1, 0.0, 0.0), (temporal_ou, 0.4, np.exp(-0.4))],
)
def test_stationary_terms_match_their_covariance_at_any_rows(make, memory, base, group):
    term = build(make("t", group), PANEL)
    check_term(term, [0.7, memory], PANEL)
    rows = pd.concat([PANEL, NEW])
    t, g = rows.t.to_numpy(), rows.g.to_numpy()
    expected = 0.49 * base ** np.abs(t[:, None] - t) * ((g[:, None] == g) | (group is None))
    assert_allclose(covariance(term, [0.7, memory], rows), expected, atol=1e-10)


@pytest.mark.parametrize(
    ("make", "intercept", "values", "expected"),
    [
        (temporal_ou, 0.6, [0.5, 0.4], {0: 0.61, 2: 0.4723}),
        (temporal_ar1, 0.5, [0.7, 0.6], {0: 0.74, 1: 0.5440, 2: 0.4264, 3: 0.3559}),
        (temporal_ou, 1e-6, [0.8, 0.2], {0: 0.64, 3: 0.3512}),
    ],
)
def test_lasting_and_passing_differences_add_up(make, intercept, values, expected):
    visits = pd.DataFrame({"t": [0, 1, 2, 3] * 2, "g": [1] * 4 + [2] * 4})
    total = covariance(build(make("t", "g"), visits), values) + covariance(build(Grouped(("g",)), visits), [intercept])
    assert_allclose(total[0, list(expected)], list(expected.values()), atol=1e-4)
    assert_allclose(total[:4, 4:], 0, atol=1e-12)


def test_rw1_panel_drifts_from_each_groups_first_time():
    term = build(temporal_rw1("t", "g"), PANEL)
    check_term(term, [0.7], PANEL)
    rows = pd.concat([PANEL, NEW])
    t, g = (rows.t - rows.g.map({"a": 1, "b": 5, "c": 4, "d": 2, "e": 1, "f": 1})).to_numpy(), rows.g.to_numpy()
    shared = np.minimum.outer(abs(t), abs(t)) * (np.outer(t, t) > 0) * (g[:, None] == g)
    assert_allclose(covariance(term, [0.7], rows), 0.49 * shared / 5, atol=1e-10)
    assert term.effects().labels.names == ["g", "t"]
    assert list(term.effects().labels[:5]) == [("a", 1), ("a", 2), ("a", 3), ("a", 6), ("b", 5)]


def test_rw2_panel_builds_up_its_sd_over_the_span():
    frame = pd.DataFrame({"t": [*range(6), 0, 1, 2, 0], "g": list("aaaaaabbbc")})
    term = build(temporal_rw2("t", "g"), frame)
    check_term(term, [0.7], frame)
    ramps = np.maximum(np.arange(6)[:, None] - np.arange(6), 0) * np.sqrt([0.5, 1, 1, 1, 1, 1])
    expected = 0.49 * ramps @ ramps.T / (ramps[-1] @ ramps[-1])
    rows = pd.DataFrame({"t": [*range(6)] * 4, "g": np.repeat(list("abcz"), 6)})
    assert_allclose(covariance(term, [0.7], rows), np.kron(np.eye(4), expected), atol=1e-10)


@pytest.mark.parametrize("order", [1, 2])
def test_cyclic_panels_are_rings_tied_at_their_first_time(order):
    frame = pd.DataFrame({"t": [*range(24), 3, 5, 9], "g": ["a"] * 24 + list("bcc")})
    term = build(WALKS[order - 1]("t", "g", cyclic=True, period=24), frame)
    check_term(term, [0.7], frame)
    ring = 0.49 * np.linalg.inv(structure(np.arange(24.0), order, 24)[1:, 1:]) / (6 if order == 1 else 24**3 / 192)
    assert_allclose(covariance(term, [0.7])[1:24, 1:24], ring, atol=1e-9)
    assert_allclose(covariance(term, [0.7], pd.DataFrame({"t": range(25, 48), "g": "z"})), ring, atol=0.01)


def test_panel_walks_bring_their_start():
    assert temporal_rw1("t", "g").companions()[0].term == Grouped(("g",))
    assert temporal_rw1("t", "g", by="z").companions()[0].term == Grouped(("g",), "0 + z")
    lines = temporal_rw2("t", "g").companions()[0].term
    dated = PANEL.assign(t=pd.Timestamp("2020-01-01") + pd.to_timedelta(PANEL.t, unit="D"))
    expected = covariance(build(Grouped(("g",), "1 + t"), PANEL), [0.5, 0.3, 0.2])
    assert_allclose(covariance(build(lines, dated), [0.5, 0.3, 0.2], dated), expected)


def test_smooth_is_an_interpolated_walk():
    z = np.random.default_rng(1).uniform(2, 9, 40)
    term = build(smooth("t", k=7), series(z), spans=lambda column: True)
    check_term(term, [0.7], series(z))
    knots = np.linspace(z.min(), z.max(), 7)
    hats = np.column_stack([np.interp(z, knots, unit) for unit in np.eye(7)])
    assert_allclose(covariance(term, [0.7]), 0.49 * hats @ scaled(knots, 2)[0] @ hats.T, atol=1e-9)
    assert_allclose(term.effects().labels, knots)


def test_by_multiplies_the_term_and_keeps_the_users_units():
    frame = SERIES.assign(z=100 * np.cos(TIMES), f=list("abababab"))
    spec, rows = temporal_rw1("t", by="z"), pd.DataFrame({"t": [2, 4, 15], "z": [3.0, -2, 5]})
    term = build(spec, frame)
    check_term(term, [0.7], frame)
    plain = covariance(build(temporal_rw1("t"), frame), [0.7], rows)
    assert_allclose(covariance(term, [0.7], rows), np.outer(rows.z, rows.z) * plain)
    assert_allclose(term.parameters[0].prior.mean, 1 / np.sqrt(np.mean(frame.z**2)))
    assert (term.name, spec.companions()[0].term) == ("z:rw1(t)", "z")
    with pytest.raises(ModelError, match="group_var"):
        build(temporal_rw1("t", by="f"), frame)


SPECS = [
    *[make("t", group) for make in (*WALKS, temporal_ou) for group in (None, "g")],
    *[make("t", group, cyclic=True, period=9) for make in WALKS for group in (None, "g")],
    *[smooth("t", k=4, group_var=group) for group in (None, "g")],
]


def starts(term):
    return np.array([parameter.start for parameter in term.parameters])


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.label)
def test_a_rows_marginal_ignores_its_batch(spec):
    term, rows = build(spec, PANEL), pd.concat([NEW, NEW.assign(t=NEW.t + 0.3)])
    check_term(term, starts(term), PANEL)
    together = covariance(term, starts(term), rows)
    alone = [covariance(term, starts(term), rows[i : i + 1])[0, 0] for i in range(0, len(rows), 3)]
    assert_allclose(np.diag(together)[::3], alone, atol=1e-10)
    assert_allclose(together[1], together[2], atol=1e-10)


@pytest.mark.parametrize("spec", [*SPECS, temporal_ar1("t"), temporal_ar1("t", "g")], ids=lambda spec: spec.label)
@pytest.mark.parametrize("times", [[4, 4, 4, 4], [1, 2, 1, 2], [1, 1 + 1e-12, 2, 3], [1, 1 + 1e-6, 2, 3, 4, 5, 7]])
def test_few_or_nearly_equal_times_give_a_proper_term(spec, times):
    frame = pd.DataFrame({"t": times, "g": ["a"] * (len(times) - 1) + ["b"]})
    term = build(spec, frame)
    check_term(term, starts(term), frame)
    assert np.isfinite(covariance(term, starts(term), NEW)).all()


def test_rw2_interpolates_times_that_crowd_a_knot():
    times = np.sort(np.random.default_rng(0).uniform(0, 1, 30))
    crowded = series(np.concatenate([times, times + 1e-7]))
    term = build(temporal_rw2("t").as_factor(), crowded)
    assert (term.size, len(term.effects().labels)) == (30, 60)
    assert_allclose(covariance(term, [1.0])[30:, 30:], scaled(times, 2)[0], atol=1e-4)


def test_rw2_keeps_its_knots_apart_on_dense_irregular_times():
    term = build(temporal_rw2("t"), series(np.random.default_rng(0).uniform(0, 1, 50_000)))
    assert term.knots.gaps.min() >= 1e-4 * term.knots.times[-1]
    assert term.knots.size > 4_000


def test_rw2_on_a_long_regular_series_equals_a_fine_smooth():
    times = np.arange(30_000)
    rows = series(times).assign(y=np.random.default_rng(0).normal(np.sin(times / 5000), 0.5))
    walk, spline = nl.fit("y ~ rw2(t)", rows), nl.fit("y ~ s(t, k=500)", rows)
    assert walk.converged
    assert len(walk.effect("rw2(t)")) == len(times)
    assert walk.logLik() == pytest.approx(spline.logLik(), abs=0.05)
    assert_allclose(walk.predict(rows[::500]), spline.predict(rows[::500]), atol=5e-4)


def test_rw2_warns_where_thinned_knots_cannot_follow_the_fit():
    times = np.arange(30_000)
    rows = series(times).assign(y=np.sin(times / 3))
    with pytest.warns(ModelWarning, match="faster than its knots"):
        nl.fit("y ~ rw2(t)", rows, priors={"rw2(t).precision": 100.0, "gaussian.sd": 0.1})


@given(st.floats(1e-3, 1e3), st.floats(-1e3, 1e3), st.permutations(range(len(PANEL))))
def test_units_origin_and_row_order_do_not_matter(unit, shift, order):
    moved = PANEL.assign(t=unit * PANEL.t + shift).iloc[order]
    for spec in (temporal_rw1("t"), temporal_rw2("t"), temporal_ar1("t", "g"), temporal_ou("t", "g")):
        term, other = build(spec, PANEL), build(spec, moved)
        expected = covariance(term, starts(term))[np.ix_(order, order)]
        assert_allclose(covariance(other, starts(other)), expected, atol=1e-6)


def test_ar1_needs_a_step():
    irregular = np.array([0, 1, 2.37, 3.1416])
    for times in (irregular, [0, 1, 30, 61, 90]):
        with pytest.raises(ModelError, match="temporal_ou"):
            build(temporal_ar1("t"), series(times))
    with pytest.raises(ModelError, match=r"4\.5.*temporal_ou"):
        build(temporal_ar1("t"), SERIES).extend(series([4.5]))
    stated = build(temporal_ar1("t", step=2), series(irregular))
    check_term(stated, [1, 0.6], series(irregular))
    assert_allclose(covariance(stated, [1, 0.6])[0], 0.6 ** (irregular / 2))
    months = build(temporal_ar1("t"), series(np.round(2001 + np.arange(30) / 12, 4)))
    assert_allclose(covariance(months, [1, -0.6])[0], (-0.6) ** np.arange(30), atol=1e-12)


def test_periods_are_stated_or_inferred():
    assert "12" in build(temporal_rw1("t", cyclic=True), series(np.arange(1, 13))).notes[0]
    with pytest.warns(ModelWarning, match="period to be 10"):
        build(temporal_rw1("t", cyclic=True), series(np.arange(3, 13)))
    monthly = series(pd.date_range("2001-01-01", periods=40, freq="MS"))
    for period in (12, "1 year"):
        assert list(build(temporal_rw2("t", cyclic=True, period=period), monthly).effects().labels) == [*monthly.t[:12]]
    with pytest.warns(ModelWarning, match="4 months"):
        build(temporal_rw1("t", cyclic=True, period=4), monthly[::3])
    with pytest.raises(ModelError, match="no cycle"):
        build(temporal_rw1("t", cyclic=True, period=1), SERIES)
    with pytest.raises(ModelError, match="cyclic=True"):
        temporal_rw1("t", period=12)
