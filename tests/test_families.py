"""Every family and link against scipy.stats, quadrature and finite differences."""

import pickle
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from nestlap.errors import ModelError
from nestlap.families import FAMILIES, Family, Link, Log, Observations, ZeroInflated, family

INVERSES = {
    "identity": lambda eta: eta,
    "log": np.exp,
    "logit": special.expit,
    "probit": stats.norm.cdf,
    "cloglog": stats.gumbel_l.cdf,
}


class CompoundPoisson:
    """Tweedie's distribution by its definition, with every term of the sum."""

    def __init__(self, mu, dispersion, power, terms=400):
        self.mu, self.variance = mu, dispersion * mu**power
        self.events = mu ** (2 - power) / (dispersion * (2 - power))
        j = np.arange(1, terms)[:, None]
        self.log_masses = stats.poisson.logpmf(j, self.events)
        self.totals = stats.gamma(j * (2 - power) / (power - 1), scale=dispersion * (power - 1) * mu ** (power - 1))

    def logpdf(self, y):
        positive = special.logsumexp(self.log_masses + self.totals.logpdf(np.where(y > 0, y, 1)), axis=0)
        return np.where(y > 0, positive, -self.events)

    def cdf(self, y):
        return np.exp(-self.events) + (np.exp(self.log_masses) * self.totals.cdf(y)).sum(axis=0)

    def stats(self):
        return self.mu, self.variance


# The values of each family's parameters, and its twin given the mean, the trials and those values.
TWINS = {
    "gaussian": ([0.7], lambda mu, n, sd: stats.norm(mu, sd)),
    "binomial": ([], lambda mu, n: stats.binom(n, mu)),
    "poisson": ([], lambda mu, n: stats.poisson(mu)),
    "negbin": ([2.5], lambda mu, n, size: stats.nbinom(size, size / (size + mu))),
    "gamma": ([3.0], lambda mu, n, shape: stats.gamma(shape, scale=mu / shape)),
    "beta": ([25.0], lambda mu, n, phi: stats.beta(phi * mu, phi * (1 - mu))),
    "lognormal": ([0.4], lambda mu, n, sd: stats.lognorm(sd, scale=mu)),
    "student_t": ([0.8, 9.0], lambda mu, n, scale, df: stats.t(df, mu, scale)),
    "betabinomial": ([22.0], lambda mu, n, phi: stats.betabinom(n, phi * mu, phi * (1 - mu))),
    "tweedie": ([1.3, 1.4], lambda mu, n, phi, power: CompoundPoisson(mu, phi, power)),
}
CASES = [
    (name, link.name, inflated)
    for name, plain in FAMILIES.items()
    for link in plain.links or [plain.link]
    for inflated in ([False, True] if plain.support[0] == 0 else [False])
]
ZERO_NAMES = ("Intercept", "x")


def observe(y, trials=1.0, x=None, offset=None):
    y = np.asarray(y, dtype=float)
    ones = np.ones(y.shape)
    return Observations(y, trials * ones, ones, None if x is None else np.column_stack([ones, x]), offset)


def bind(name, y, trials=1.0, link=None):
    """Rows whose parameters are all on the user's scale."""
    return family(name, link).bind(observe(y, trials), 1.0, 1.0, given_priors=frozenset({"tweedie.dispersion"}))


class Case:
    """Simulated, weighted rows of one family, and its twin."""

    def __init__(self, name, link, inflated, n=24):
        rng = np.random.default_rng(1)
        self.family = ZeroInflated(family(name, link)) if inflated else family(name, link)
        own, twin = TWINS[name]
        self.eta = rng.uniform(-1.2, 0.9, n)
        self.values = np.array(own + [-0.6, 0.4] * inflated)
        self.trials = rng.integers(1, 30, n).astype(float) if self.family.takes_trials else np.ones(n)
        x, offset = rng.normal(5, 2, n), rng.normal(0, 0.3, n)
        data = replace(observe(np.full(n, 0.5), self.trials, x, offset), weights=rng.integers(1, 4, n).astype(float))
        unseen = self.family.bind(data, 1.0, 1.0, ZERO_NAMES).at(replace(data, y=np.full(n, np.nan)))
        self.y = unseen.simulate(rng, self.eta, self.values)
        self.rows = unseen.at(replace(data, y=self.y))
        self.unseen = unseen
        user = list(unseen.report(self.values).values())
        self.twin = twin(INVERSES[link](self.eta), self.trials.astype(int), *user[: len(own)])
        self.extra = special.expit(user[-2] + user[-1] * x + offset) if inflated else 0.0

    def moments(self):
        mean, variance = self.twin.stats()
        return (1 - self.extra) * mean, (1 - self.extra) * (variance + mean**2) - ((1 - self.extra) * mean) ** 2


@pytest.fixture(params=CASES, ids=lambda case: "-".join([*case[:2], *["zeros"] * case[2]]), scope="module")
def case(request):
    return Case(*request.param)


def slope(function, step=1e-3):
    """The five-point derivative at zero."""
    a, b, c, d = (np.array(function(k * step)) for k in (-2, -1, 1, 2))
    return (a - d + 8 * (c - b)) / (12 * step)


def test_density_matches_its_twin(case):
    own = np.exp(case.twin.logpmf(case.y) if case.family.discrete else case.twin.logpdf(case.y))
    expected = np.log((1 - case.extra) * own + case.extra * (case.y == 0))
    assert_allclose(case.rows.log_density(case.eta, case.values), expected, atol=1e-11)
    total = case.rows.kernel(case.eta, case.values) + case.rows.constant(case.values)
    assert_allclose(total, case.rows.observations.weights * expected, atol=1e-11)


def test_cdf_and_moments_match_their_twin_without_the_response(case):
    rows, eta, values = case.unseen, case.eta, case.values
    for y in (case.y, case.y - 1, case.y + 0.3, 0 * case.y, case.y + 40):
        expected = case.extra * (y >= 0) + (1 - case.extra) * case.twin.cdf(y) * (y >= case.family.support[0])
        assert_allclose(rows.cdf(y, eta, values), expected, atol=1e-12)
    ends = rows.cdf(np.array([[-np.inf], [np.inf], [np.nan]]), eta, values)
    assert_allclose(ends, np.broadcast_to([[0], [1], [np.nan]], (3, eta.size)))
    mean, variance = case.moments()
    assert_allclose(rows.mean(eta, values) * case.trials, mean)
    assert_allclose(rows.variance(eta, values), variance)


def test_simulation_follows_the_distribution(case):
    rng = np.random.default_rng(2)
    eta = np.tile(case.eta, (4000, 1))
    draws = case.unseen.simulate(rng, eta, case.values)
    mean, variance = case.moments()
    assert np.abs((draws.mean(axis=0) - mean) / np.sqrt(variance / len(draws))).max() < 4.5
    assert_allclose(np.mean((draws - mean) ** 2 / variance), 1, atol=0.04)
    assert_allclose((draws <= case.y).mean(axis=0), case.unseen.cdf(case.y, case.eta, case.values), atol=0.035)


def test_derivatives_match_finite_differences(case):
    eta = case.eta + np.array([[-1.5], [0.0], [1.0]])
    exact = case.rows.derivatives(eta, case.values, 3)
    assert_allclose(exact[1:], slope(lambda h: case.rows.derivatives(eta + h, case.values, 2)), rtol=1e-6, atol=1e-7)
    assert_allclose(case.rows.derivatives(eta, case.values, 1), exact[:2])
    assert_allclose(case.rows.kernel(eta, case.values), exact[0])


def test_parameter_derivatives_match_finite_differences(case):
    eta = case.eta + np.array([[-1.5], [1.0]])

    def parts(values):
        kernel, *rest = case.rows.derivatives(eta, values, 2)
        return [kernel + case.rows.constant(values), *rest]

    exact = np.array(case.rows.parameter_derivatives(eta, case.values, 2))
    assert exact.shape == (3, len(case.values), *eta.shape)
    for i, direction in enumerate(np.eye(len(case.values))):
        assert_allclose(exact[:, i], slope(lambda h, d=direction: parts(case.values + h * d)), rtol=1e-6, atol=1e-7)
    assert_allclose(case.rows.parameter_derivatives(eta[0], case.values, 1), exact[:1, :, 0])


@pytest.mark.parametrize("rows", [np.array([5, 5, 0, 17]), slice(3, 4), slice(0, 0)])
def test_taken_rows_keep_their_likelihood(case, rows):
    part, eta, values = pickle.loads(pickle.dumps(case.rows)).take(rows), case.eta[rows], case.values
    assert_allclose(part.log_density(eta, values), case.rows.log_density(case.eta, values)[rows])
    for method in ("derivatives", "parameter_derivatives"):
        whole = np.array(getattr(case.rows, method)(case.eta, values, 2))
        assert_allclose(getattr(part, method)(eta, values, 2), whole[..., rows], atol=1e-12)


def test_far_predictors_and_parameters_stay_finite(case):
    rows, rng = case.rows, np.random.default_rng(3)
    eta = np.array([-1e4, -800, -300, -40, 0, 40, 300, 800, 1e4])[:, None] + case.eta
    for z in (-7.0, 0.0, 7.0):
        values = np.array([parameter.prior.value(z) for parameter in rows.parameters])
        results = [rows.constant(values), rows.start(), rows.mean(eta, values), rows.simulate(rng, eta, values)]
        results += [*rows.derivatives(eta, values, 3), *rows.parameter_derivatives(eta, values, 2)]
        assert all(np.isfinite(result).all() for result in results)
        assert (rows.variance(eta, values) >= 0).all()
        below = rows.cdf(case.y, eta, values)
        assert ((below >= 0) & (below <= 1 + 1e-12)).all()
        assert (np.diff(below, axis=0) <= 1e-9).all()


def test_searches_can_start(case):
    for parameter in case.rows.parameters:
        for coordinate in (parameter.prior, parameter.search):
            assert_allclose(coordinate.value(coordinate.locate(parameter.start)), parameter.start, 1e-4, 1e-12)
    assert case.rows.quadratic == (case.family in (family("gaussian"), family("lognormal")))
    assert_allclose(case.family.link.forward(case.family.link.inverse(case.eta)), case.eta)


@pytest.mark.parametrize(
    ("link", "log_p", "log_q"),
    [
        ("logit", special.log_expit, lambda eta: special.log_expit(-eta)),
        ("probit", special.log_ndtr, lambda eta: special.log_ndtr(-eta)),
        ("cloglog", lambda eta: np.log(-np.expm1(-np.exp(eta))), lambda eta: -np.exp(eta)),
    ],
)
def test_binary_rows_are_accurate_in_both_tails(link, log_p, log_q):
    eta, none = np.array([-250.0, -30, -3, 0, 0.5, 3, 30, 250]), np.empty(0)
    for y, expected in ((1, log_p), (0, log_q)):
        rows = bind("binomial", np.full(eta.size, y), link=link)
        assert_allclose(rows.log_density(eta, none), expected(eta), rtol=1e-11, atol=1e-15)
        numeric = slope(lambda h, rows=rows: rows.derivatives(eta + h, none, 2))
        assert_allclose(rows.derivatives(eta, none, 3)[1:], numeric, rtol=1e-6, atol=1e-7)
        assert_allclose(rows.cdf(0 * eta, eta, none), np.exp(log_q(eta)), rtol=1e-10)


@pytest.mark.parametrize(("name", "values"), [("poisson", []), ("negbin", [1e7]), ("binomial", [])])
def test_huge_counts_do_not_cancel(name, values):
    y, trials = np.array([3e6, 4e9]), 1e10 if name == "binomial" else 1.0
    rows = bind(name, y, trials)
    eta = rows.family.link.forward(y / trials) + 1 / np.sqrt(y)
    twin = TWINS[name][1](rows.family.link.inverse(eta), trials, *values)
    expected = twin.cdf(y) - twin.cdf(y - 1) if name == "poisson" else twin.pmf(y)
    assert_allclose(rows.log_density(eta, np.array(values)), np.log(expected), atol=2e-5)
    assert np.abs(rows.kernel(eta, np.array(values))).max() < 1


@pytest.mark.parametrize("large", [1e7, 1e10, 1e20])
@pytest.mark.parametrize("name", ["negbin", "betabinomial", "student_t"])
def test_limits_keep_their_score(name, large):
    """ℓ tends to the limit's ℓ + score / value, so value² times its derivative tends to −score."""
    y, eta, n = np.array([0.0, 1, 4, 9]), np.array([0.3, -1, 1.2, 2]), 9.0
    mu, p, r = np.exp(eta), special.expit(eta), y - eta
    limit, own, score = {
        "negbin": ("poisson", [], ((y - mu) ** 2 - y) / 2),
        "betabinomial": ("binomial", [], (y * (y - 1) / p + (n - y) * (n - y - 1) / (1 - p) - n * (n - 1)) / 2),
        "student_t": ("gaussian", [1.0], (r**4 - 2 * r**2 - 1) / 4),
    }[name]
    rows, plain, values, own = bind(name, y, n), bind(limit, y, n), np.array([*own, large]), np.array(own)
    assert_allclose(rows.log_density(eta, values), plain.log_density(eta, own) + score / large, rtol=0, atol=1e-9)
    assert_allclose(rows.derivatives(eta, values, 3)[1:], plain.derivatives(eta, own, 3)[1:], atol=1e3 / large + 1e-12)
    assert_allclose(rows.cdf(y, eta, values), plain.cdf(y, eta, own), atol=10 / large + 1e-12)
    by_log = large * rows.parameter_derivatives(eta, values, 1)[0][-1]
    assert_allclose(by_log, -score / large, rtol=1e-4, atol=1e-13)


def test_gamma_spans_many_orders_of_magnitude():
    y, shape = 10.0 ** np.arange(-100, 101, 25), np.array([0.3])
    eta = np.log(y) + np.linspace(-20, 20, y.size)
    assert_allclose(bind("gamma", y).log_density(eta, shape), stats.gamma.logpdf(y, 0.3, scale=np.exp(eta) / 0.3))


@pytest.mark.parametrize("precision", [0.05, 3.0, 400.0, 1e5])
def test_betabinomial_cdf_with_many_trials(precision):
    y = np.array([0.0, 100, 101, 180, 600, 999, 1000, 1898, 1899, 1999])
    for p in (0.06, 0.3, 0.95):
        masses = stats.betabinom.pmf(np.arange(2001), 2000, p * precision, (1 - p) * precision)
        result = bind("betabinomial", y, 2000).cdf(y, np.full(y.size, special.logit(p)), np.array([precision]))
        assert_allclose(result, masses.cumsum()[y.astype(int)], atol=1e-9)


def test_betabinomial_mass_in_exact_arithmetic():
    def rising(x, count):
        return np.prod([x + k for k in range(count)])

    phi = Fraction(10**10)
    mass = special.comb(40, 13, exact=True) * rising(phi / 4, 13) * rising(3 * phi / 4, 27) / rising(phi, 40)
    result = bind("betabinomial", [13], 40).log_density(np.array([-np.log(3)]), np.array([1e10]))
    assert_allclose(result, np.log(float(mass)), rtol=1e-13)


@pytest.mark.parametrize("power", [1.01, 1.2, 1.5, 1.9, 1.99])
@pytest.mark.parametrize("dispersion", [0.03, 1.0, 40.0])
def test_tweedie_series_matches_the_full_sum(dispersion, power):
    y, values = np.array([0, 1e-4, 0.05, 0.4, 1, 1.1, 3, 12, 40]), np.array([dispersion, power])
    mu = y * 1.1 + 0.01
    rows, twin = bind("tweedie", y), CompoundPoisson(mu, dispersion, power, terms=5000)
    assert_allclose(rows.log_density(np.log(mu), values), twin.logpdf(y), rtol=1e-10, atol=1e-9)
    assert_allclose(rows.cdf(y, np.log(mu), values), twin.cdf(y), atol=1e-10)


def test_tweedie_integrates_to_its_mean_and_variance():
    y, values = np.linspace(0, 30, 6001), np.array([0.8, 1.2])
    rows = bind("tweedie", y)
    density = np.exp(rows.log_density(np.full(y.size, np.log(2)), values))
    atom, density[0] = density[0], 0
    moments = [integrate.simpson(y**k * density, x=y) for k in range(3)]
    assert_allclose(moments, [1 - atom, 2, 4 + 0.8 * 2**1.2], rtol=1e-7)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(factor=st.floats(1e-6, 1e6), shift=st.floats(-2000, 2000))
def test_default_priors_are_free_of_units(factor, shift):
    y, x, eta = np.array([0, 0, 1.5, 4, 0.2, 0]), np.array([1.0, 2, 4, 3, 9, 5]), np.linspace(-1, 1, 6)

    def at_one_prior_draw(y, x, eta):
        rows = ZeroInflated(family("tweedie")).bind(observe(y, x=x), 1.0, 1.0, ZERO_NAMES)
        values = np.array([p.prior.value(z) for p, z in zip(rows.parameters, [0.3, -0.5, 0.8, -0.4], strict=True)])
        return rows.log_density(eta, values), rows.report(values)

    density, report = at_one_prior_draw(y, x, eta)
    moved, moved_report = at_one_prior_draw(y * factor, (x + shift) * factor, eta + np.log(factor))
    assert_allclose(moved + np.log(factor) * (y > 0), density, atol=1e-9)
    assert_allclose(moved_report["zero_inflation.x"] * factor, report["zero_inflation.x"])
    assert_allclose(
        moved_report["tweedie.dispersion"], report["tweedie.dispersion"] * factor ** (2 - report["tweedie.power"])
    )


@pytest.mark.parametrize("name", ["tweedie.dispersion", "zero_inflation.Intercept", "zero_inflation.x"])
def test_a_given_prior_falls_on_the_users_scale(name):
    data = observe([0, 0, 15, 40], x=[2001, 2002, 2004, 2009])
    rows = ZeroInflated(family("tweedie")).bind(data, 1.0, 1.0, ZERO_NAMES, frozenset({name}))
    values = np.random.default_rng(0).uniform(1.1, 1.9, (2, 5, 4))
    assert_allclose(rows.report(values)[name], values[..., [p.name for p in rows.parameters].index(name)])


def test_scales():
    weights, offset = np.array([1.0, 2, 1]), np.array([0.0, 1, 2])

    def scales(chosen, y, trials=1.0):
        return chosen.scales(replace(observe(y, trials), weights=weights), offset)

    assert_allclose(scales(family("gaussian"), [1, 3, 9]), (np.std([1, 2, 2, 7]), 3))
    assert_allclose(scales(family("gaussian"), [0, 1, 2]), (1, 0))
    assert_allclose(scales(family("lognormal"), np.exp([1, 3, 9])), (np.std([1, 2, 2, 7]), 3))
    assert_allclose(scales(ZeroInflated(family("lognormal")), [np.e, 0, np.exp(9)]), (3, 4))
    assert_allclose(scales(family("poisson"), [0, 0, 0]), (1, np.log(0.5 / 4) - 1))
    assert_allclose(scales(family("gamma"), [1, 3, 9]), (1, np.log(4) - 1))
    assert_allclose(scales(family("binomial"), [1, 2, 0], np.array([2, 3, 8])), (1, np.log(5.5 / 11.5) - 22 / 16))


@pytest.mark.parametrize(
    ("name", "y", "trials", "message"),
    [
        ("binomial", [0.25, 0.5, 1], None, r"2 fractional values \(0.25, 0.5\).*trials="),
        ("binomial", [0, 3], [1, 1], "1 value .* above 1.*trials="),
        ("betabinomial", [5, 3], [4, 4], "above the row's number of trials"),
        ("binomial", [-1, 1], None, "1 negative value"),
        ("poisson", [-9, 1], None, r"1 negative value \(-9"),
        ("negbin", [1.5, 1], None, "1 fractional value.*offset"),
        ("gamma", [0, 0, 1], None, "2 zeros.*zero_inflation"),
        ("lognormal", [0, 1], None, "1 zero,.*zero_inflation"),
        ("tweedie", [-1, 0], None, "negative"),
        ("beta", [0, 0, 1, 0.5], None, "2 exact zeros and 1 exact one.*zero_inflation"),
        ("beta", [35, 0.5], None, "divide percentages"),
        ("gaussian", [np.inf, 0], None, "infinite"),
    ],
)
def test_a_bad_response_is_named(name, y, trials, message):
    with pytest.raises(ModelError, match=f"'count'.*{message}"):
        family(name).check(np.array(y, dtype=float), trials and np.array(trials, dtype=float), "count")


def test_simulated_responses_pass_the_check(case):
    assert case.family.check(case.y, case.trials, "y") is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: family("poison"), "Did you mean 'poisson'"),
        (lambda: family("binomial", link="log"), "link 'log'.*'logit', 'probit', 'cloglog'"),
        (lambda: family("gamma", link="inverse"), "link 'inverse'"),
        (lambda: ZeroInflated(family("gaussian")), "zero_inflation"),
        (lambda: ZeroInflated(family("beta")).check(np.array([0.0, 1.0]), None, "y"), "1 exact one"),
        (lambda: ZeroInflated(family("gamma")).check(np.zeros(3), None, "y"), "all zeros"),
    ],
)
def test_what_cannot_be_fitted_is_refused(call, message):
    with pytest.raises(ModelError, match=message):
        call()


@dataclass(frozen=True)
class Exponential(Family):
    link: Link = field(default_factory=Log)

    name = "exponential"
    support = (0.0, np.inf)

    def derivatives(self, data, eta, values, order):
        ratio = data.y / self.link.inverse(eta)
        return [-eta - ratio, ratio - 1, -ratio, ratio][: order + 1]

    def constant(self, data, values):
        return np.zeros(len(data.y))

    def variance(self, data, eta, values):
        return self.link.inverse(eta) ** 2

    def cdf(self, data, y, eta, values):
        return -np.expm1(-y / self.link.inverse(eta))

    def simulate(self, data, rng, eta, values):
        return rng.exponential(self.link.inverse(eta))


def test_a_users_family_gets_a_hurdle():
    data, eta = observe([0, 0.4, 3], x=[1, 2, 4]), np.array([0.1, -1, 2])
    own, gamma = (ZeroInflated(family(f)).bind(data, 1.0, 1.0, ZERO_NAMES) for f in (Exponential(), "gamma"))
    assert_allclose(own.log_density(eta, np.array([0.2, 0.5])), gamma.log_density(eta, np.array([1, 0.2, 0.5])))
