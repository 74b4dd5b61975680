"""Every accessor on every family and term: finite, ordered, and consistent with the others."""

import pickle

import catalogue
import numpy as np
import pytest
from matplotlib.figure import Figure
from pandas.testing import assert_frame_equal
from scipy import special

import nestlap as nl

DATA = catalogue.frame()
# Known places, then new groups, times and sites.
NEW = DATA.head(8).set_axis(list("abcdefgh"))
NEW.loc["e":, ["g", "t", "when", "east"]] += [20, 3, 3, 0.1]
DRAWS = 3000
CASES = [("crossed", family) for family in catalogue.FAMILIES] + [
    (term, "poisson" if i % 2 else "gaussian") for i, term in enumerate(catalogue.TERMS) if term != "crossed"
]


@pytest.fixture(scope="module", params=[(*case, mode) for case in CASES for mode in ("auto", "ml")], ids="-".join)
def fit(request):
    term, family, mode = request.param
    return catalogue.fit(term, family, mode=mode)


def assert_sound(table):
    assert table.columns[:4].tolist() == ["estimate", "std_error", "lower", "upper"]
    assert np.isfinite(table).all(axis=None)
    assert (table.std_error >= 0).all()
    assert (table.lower <= table.estimate + 1e-9).all()
    assert (table.estimate <= table.upper + 1e-9).all()


def assert_limits_hold(draws, table):
    """The table's 80% limits cut off a tenth of the draws on each side, to within five Monte Carlo errors."""
    draws, slack = np.asarray(draws), 5 * np.sqrt(0.09 / DRAWS)
    for limit, share in ((table.lower.to_numpy(), 0.1), (table.upper.to_numpy(), 0.9)):
        rounding = 1e-9 * np.abs(limit) + 1e-12
        assert (draws < limit - rounding).mean(axis=0).max(initial=0) < share + slack
        assert (draws <= limit + rounding).mean(axis=0).min(initial=1) > share - slack


def test_tables_agree_with_each_other_and_with_draws(fit):
    summary, hyper = fit.summary(level=0.8), fit.hyper(level=0.8)
    effects = [fit.effect(name, level=0.8) for name in fit.variance_shares().index[1:]]
    np.testing.assert_allclose(fit.coef(), summary.estimate)
    np.testing.assert_allclose(np.sqrt(np.diag(fit.vcov())), summary.std_error)
    np.testing.assert_allclose(np.log(fit.summary(exponentiate=True)[["lower", "upper"]]), fit.confint())
    draws, first = fit.sample(DRAWS), 0
    assert draws.columns[: len(summary) + len(hyper)].tolist() == [*summary.index, *hyper.index]
    for table in (summary, hyper, *effects):
        assert_sound(table)
        # A maximum likelihood estimate at a bound stretches its interval to that bound.
        inner = ((table.lower < table.estimate) & (table.estimate < table.upper)).to_numpy() | (fit.backend != "ml")
        assert_limits_hold(draws.iloc[:, first + np.flatnonzero(inner)], table[inner])
        first += len(table)
    assert first == draws.shape[1]
    assert fit.modes.shape == (len(fit.weights), first - len(hyper))
    assert set(fit.theta) <= set(hyper.index)
    assert fit.weights.sum() == pytest.approx(1)
    assert special.logsumexp(fit.log_marginal) == pytest.approx(fit.logLik())
    assert fit.converged


def test_predictions_agree_with_their_draws_and_row_by_row(fit):
    for options in (
        {},
        {"type": "response"},
        {"type": "response", "effects": "marginal"},
        {"type": "response", "effects": "none"},
        {"type": "response", "interval": "prediction"},
    ):
        table = fit.predict(NEW, level=0.8, **options)
        assert table.index.equals(NEW.index)
        assert np.isfinite(table).all(axis=None)
        assert (table.lower <= table.upper).all()
        assert_limits_hold(fit.predict_draws(NEW, DRAWS, **options), table)
        alone = fit.predict(NEW.tail(1), level=0.8, **options)
        assert_frame_equal(alone, table.tail(1), rtol=1e-3, atol=1e-6)
    link, contrast = fit.predict(NEW), fit.contrast(NEW[:4], NEW[4:])
    assert_sound(link)
    assert_sound(contrast)
    assert contrast.estimate.item() == pytest.approx(link.estimate[:4].mean() - link.estimate[4:].mean())
    assert_frame_equal(fit.predict().head(4), fit.predict(DATA.head(4)), rtol=1e-6)


def test_variances_are_proper(fit):
    shares, covariance = fit.variance_shares(), fit.latent_covariance(NEW)
    assert shares.estimate.sum() == pytest.approx(1)
    assert (shares.lower >= 0).all()
    assert (shares.lower <= shares.upper).all()
    assert (shares.upper <= 1).all()
    assert np.linalg.eigvalsh(covariance).min() > -1e-8


def test_criticism_is_finite_and_coherent(fit):
    loo, waic, by_group = fit.loo(), fit.waic(), fit.loo(group="g")
    for score, points in ((loo, 120), (waic, 120), (by_group, 10)):
        assert np.isfinite(score.pointwise).sum() == points
        assert score.elpd == pytest.approx(score.pointwise.sum())
        assert score.se > 0
    assert np.corrcoef(loo.pointwise, waic.pointwise)[0, 1] > 0.9
    residuals = fit.residuals()
    assert residuals.index.equals(DATA.index)
    assert abs(residuals.mean()) < 0.3
    assert 0.7 < residuals.std() < 1.4
    replicated, observed = fit.simulate(200), DATA[fit.formula.partition(" ~")[0]]
    assert replicated.shape == (200, 120)
    assert replicated.mean(axis=1).min() < observed.mean() < replicated.mean(axis=1).max()
    assert fit.check().notna().all(axis=None)


@pytest.mark.filterwarnings(r"ignore:\s*ArviZ is undergoing:FutureWarning")
def test_it_can_be_shown_stored_and_exported(fit, tmp_path):
    assert all(name in repr(fit) for name in fit.coef().index)
    assert "<table" in fit._repr_html_()
    assert fit.plot("coefficients", ax=Figure().subplots()).has_data()
    for name in fit.variance_shares().index[1:]:
        assert np.all([each.has_data() for each in np.ravel(fit.plot(name, ax=Figure().subplots()))])
    fit.save(tmp_path / "fit")
    for copy in (nl.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit))):
        assert_frame_equal(copy.predict(NEW), fit.predict(NEW), check_exact=True)
    assert all(np.isfinite(each).all() for each in fit.to_arviz(20).log_likelihood.data_vars.values())
