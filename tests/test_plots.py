"""Plots hold the numbers of the fit's own tables."""

import subprocess
import sys
from dataclasses import dataclass

import catalogue
import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.collections import LineCollection, PolyCollection
from scipy import stats

import nestlap as nl
from nestlap.results.plots import shapes, values
from nestlap.terms.protocol import TermSpec

matplotlib.use("Agg")

DATA = catalogue.frame()


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def polygons():
    geopandas, shapely = pytest.importorskip("geopandas"), pytest.importorskip("shapely")
    order = [4, 2, 8, 0, 1, 7, 3, 6, 5]
    return geopandas.GeoDataFrame({"region": map(str, order)}, geometry=[shapely.box(i, 0, i + 1, 2) for i in order])


def drawn_band(ax):
    """The line, and the lower and upper edges of the band, by position on the horizontal axis."""
    outline = pd.DataFrame(ax.collections[0].get_paths()[0].vertices).groupby(0)[1]
    return np.column_stack([ax.lines[-1].get_ydata(), outline.min(), outline.max()])


def limits(table):
    return table[["estimate", "lower", "upper"]].to_numpy()


@pytest.mark.parametrize("term", catalogue.TERMS)
def test_every_term_plots(term):
    axes = np.ravel(catalogue.fit(term, "gaussian", mode="laplace").plot())
    assert all(ax.has_data() and ax.get_title() for ax in axes)


@dataclass(frozen=True)
class Own(TermSpec):
    """Independent effects of t, of any kind, with an index that has no name."""

    kind: str = "temporal"
    label = "own"
    index_columns = ("t",)

    def build(self, context):
        term = nl.iid("t").build(context)
        effects = term.effects()
        term.name, term.effects = self.label, lambda: effects._replace(labels=effects.labels.rename(None))
        return term


@pytest.mark.parametrize("kind", ["temporal", "spatial", "grouped"])
def test_a_users_term_is_drawn_by_its_kind(kind):
    ax = nl.fit("real ~ x", DATA, latent=Own(kind)).plot("own")
    assert isinstance(ax.collections[0], PolyCollection if kind == "temporal" else LineCollection)


@pytest.mark.parametrize(("term", "name"), [("rw2", "rw2(t)"), ("smooth", "s(z)")])
def test_a_curve_is_its_effect(term, name):
    fit = catalogue.fit(term, "poisson")
    ax, table = fit.plot(name, level=0.8), fit.effect(name, 0.8)
    np.testing.assert_allclose(ax.lines[-1].get_xdata(), table.index)
    np.testing.assert_allclose(drawn_band(ax), limits(table), atol=1e-6)


def test_one_factorisation_gives_nearly_the_same_band(monkeypatch):
    fit = catalogue.fit("rw1", "poisson", catalogue.frame(1000))
    monkeypatch.setattr(values, "_EXACT_ENTRIES", 0)
    table = fit.effect("rw1(t)")
    np.testing.assert_allclose(drawn_band(fit.plot()), limits(table), atol=0.1 * table.std_error.min())


@pytest.mark.parametrize(
    "spell",
    [
        lambda day: day,
        lambda day: day.dt.tz_localize("Europe/Paris"),
        lambda day: day.dt.strftime("%d %b %Y"),
        lambda day: day.dt.date,
        lambda day: day.dt.to_period("M"),
        lambda day: day - day.min(),
        lambda day: pd.Categorical(
            day.dt.month_name(), pd.date_range("2020", periods=12, freq="MS").month_name(), True
        ),
    ],
)
def test_times_of_every_type_run_in_order(spell):
    day = pd.Timestamp("2020-01-13") + pd.to_timedelta(31 * DATA.t, "D")
    fit = nl.fit("real ~ rw1(day)", DATA.assign(day=spell(day)), mode="laplace")
    ax = fit.plot()
    ax.figure.canvas.draw()
    np.testing.assert_allclose(drawn_band(ax), limits(fit.effect("rw1(day)")), atol=1e-6)


def test_panels_are_bounded_or_chosen():
    fit = nl.fit("real ~ ou(when, group_var=id)", DATA.assign(id=DATA.index % 30), mode="laplace")
    assert len(fit.plot()) == 12
    axes = fit.plot("ou(when | id)", groups=[7, "3"])
    assert [ax.get_title() for ax in axes] == ["id = 7", "id = 3"]
    np.testing.assert_allclose(drawn_band(axes[1]), limits(fit.effect("ou(when | id)").loc[3]), atol=1e-6)
    with pytest.raises(nl.ModelError, match=r"groups= has 99.*Choose from: 0, 1"):
        fit.plot(groups=[99])


def test_a_trajectory_is_the_data_and_the_prediction():
    data = DATA.drop_duplicates(["g", "when"])
    fit = nl.fit("successes ~ x + (1 + when | g)", data, "binomial", trials="n", mode="laplace")
    ax, own = fit.plot("trajectories", groups=4), data[data.g == 4].sort_values("when")
    np.testing.assert_allclose(ax.lines[0].get_xydata(), np.column_stack([own.when, own.successes / own.n]))
    np.testing.assert_allclose(drawn_band(ax), limits(fit.predict(own, type="response")), atol=1e-6)


def test_trajectories_ask_for_what_the_model_does_not_say():
    fit = catalogue.fit("intercepts", "gaussian")
    with pytest.raises(nl.ModelError, match="time="):
        fit.plot("trajectories")
    assert len(fit.plot("trajectories", time="t", subject="h")) == 4


def test_caterpillars_are_sorted_and_named():
    fit = catalogue.fit("slopes", "gaussian")
    _, slopes = fit.plot("g")
    table = fit.effect("g").xs("x", level="coefficient").sort_values("estimate", ascending=False)
    assert [tick.get_text() for tick in slopes.get_yticklabels()] == list(map(str, table.index))
    np.testing.assert_allclose(np.array(slopes.collections[0].get_segments())[..., 0], limits(table)[:, 1:], atol=1e-6)


def test_coefficients():
    fit = nl.fit("count ~ x + z", DATA, "poisson")
    ratios = fit.summary(exponentiate=True).estimate
    np.testing.assert_allclose(fit.plot(exponentiate=True).lines[-1].get_xdata(), ratios[["x", "z"]])
    np.testing.assert_allclose(fit.plot(names="Intercept").lines[-1].get_xdata(), fit.coef()["Intercept"])


def test_polygons_are_matched_by_label(polygons):
    fit = catalogue.fit("bym2", "gaussian", mode="laplace")
    table = fit.effect("bym2(region)").loc[polygons.region.astype(int)]
    for regions, column in [(polygons, "estimate"), (polygons.set_index("region").geometry, "std_error")]:
        (drawn,) = fit.plot(regions=regions, column=column).collections
        np.testing.assert_allclose(drawn.get_array(), table[column])
        assert [path.vertices[:, 0].min() for path in drawn.get_paths()] == list(table.index)
    with pytest.raises(nl.ModelError, match="no polygon"):
        fit.plot(regions=polygons.assign(region=list("abcdefghi")))
    with pytest.warns(nl.ModelWarning, match="regions 4 have no polygon"):
        fit.plot(regions=polygons.replace({"region": {"4": "four"}}))
    with pytest.raises(nl.ModelError, match="GeoDataFrame"):
        fit.plot(regions=DATA)


def test_space_and_time(polygons):
    fit, name = catalogue.fit("type_iv", "gaussian", mode="laplace"), "icar(region):rw1(t)"
    table = fit.effect(name).estimate.unstack()
    np.testing.assert_allclose(fit.plot(name).images[0].get_array(), table)
    _, last = fit.plot(name, regions=polygons, times=[0, 5])
    np.testing.assert_allclose(last.collections[0].get_array(), table[5][polygons.region.astype(int)])


def test_a_field_has_longitude_across_and_becomes_a_raster(monkeypatch):
    data = DATA.assign(lat=59.5 + DATA.north, lon=DATA.east)
    fit = nl.fit("real ~ gp(lat, lon)", data, mode="laplace")
    ax, table = fit.plot(), fit.effect("gp(lat, lon)").reset_index()
    np.testing.assert_allclose(ax.collections[0].get_offsets(), table[["lon", "lat"]])
    np.testing.assert_allclose(ax.collections[0].get_array(), table.estimate)
    assert ax.get_aspect() == pytest.approx(2, rel=0.01)
    monkeypatch.setattr(shapes, "_MOST_DOTS", 0)
    pixels = fit.plot().images[0].get_array()
    bands = [pd.cut(table[name], count) for name, count in zip(["lat", "lon"], pixels.shape, strict=True)]
    np.testing.assert_allclose(pixels, table.groupby(bands, observed=False).estimate.mean().unstack())


def test_prior_and_posterior_are_densities():
    prior = stats.gamma(4, scale=0.15)
    fit = catalogue.fit("intercepts", "gaussian", priors={"g.sd": prior, "gaussian.sd": 0.7})
    (x, posterior), (_, drawn) = (line.get_data() for line in fit.plot("hyper").lines)
    np.testing.assert_allclose(drawn, prior.pdf(x), atol=0.05)
    below = np.interp(limits(fit.hyper())[0], x, np.cumsum(posterior) * (x[1] - x[0]))
    np.testing.assert_allclose(below, [0.5, 0.025, 0.975], atol=0.02)


def test_residuals_stand_against_predictions_from_the_other_rows():
    options = {"priors": {"ou(when).sd": 1.0, "ou(when).decay": 2.0, "gaussian.sd": 0.3}}
    fit = nl.fit("real ~ 0 + ou(when)", DATA, **options)
    quantiles, against = fit.plot("residuals")
    np.testing.assert_allclose(quantiles.lines[-1].get_ydata(), np.sort(fit.residuals()))
    precision = np.linalg.inv(fit.latent_covariance() + 0.09 * np.eye(len(DATA)))
    left_out = DATA.real - precision @ DATA.real / precision.diagonal()
    np.testing.assert_allclose(against.lines[1].get_xdata(), np.sort(left_out), atol=1e-6)


def test_coarse_to_fine():
    fit = nl.fit("count ~ x + cf(east, north)", DATA, "poisson")
    axes = fit.plot("scales", cuts=[0.4])
    sites = pd.DataFrame(axes[0].collections[0].get_offsets(), columns=["east", "north"])
    np.testing.assert_allclose(np.transpose([ax.collections[0].get_array() for ax in axes]), fit.scales(sites, [0.4]))
    np.testing.assert_allclose(fit.plot("cf(east, north)").collections[0].get_array(), fit.scales(sites).sum(axis=1))
    assert len(fit.plot("validation").lines[0].get_ydata()) == len(fit.bandwidths) + 1
    assert len(fit.plot()) == 3 and len(fit.plot("residuals")) == 2


def test_users_text_is_not_mathtext():
    data = DATA.assign(**{"$g^$": DATA.h.map("$x^$ {}".format), "$t^$": DATA.t, "$y^$": DATA.real})
    fit = nl.fit("`$y^$` ~ (1 | `$g^$`) + rw1(`$t^$`)", data, mode="laplace")
    for what in (None, "hyper", "trajectories"):
        figure = fit.plot(what)[0].figure
        figure.canvas.draw()
        texts = [text.get_text() for text in figure.findobj(matplotlib.text.Text) if "^" in text.get_text()]
        assert texts and not any(map(matplotlib.cbook.is_math_text, texts))


def test_given_axes_are_used_or_split():
    fit = catalogue.fit("slopes", "gaussian", mode="laplace")
    figure, (first, second) = pyplot.subplots(2)
    assert fit.plot("coefficients", first) is first
    assert [first, *fit.plot("g", second)] == figure.axes and len(pyplot.get_fignums()) == 1
    with pytest.raises(nl.ModelError, match="4 panels"):
        fit.plot("hyper", figure.axes)


@pytest.mark.parametrize(
    ("what", "options", "message"),
    [
        ("rw1", {}, r"Choose from: 'rw1\(t\)', 'coefficients', 'residuals', 'hyper'"),
        ("scales", {}, "Unknown plot"),
        (None, {"colour": "red"}, "Choose from: 'level', 'groups'"),
        (None, {"groups": [1]}, "no groups"),
        (None, {"level": 95}, "between 0 and 1"),
        (None, {"ax": "left"}, "ax takes"),
    ],
)
def test_bad_requests_are_refused_and_leave_no_figure(what, options, message):
    with pytest.raises(nl.ModelError, match=message):
        catalogue.fit("rw1", "gaussian").plot(what, **options)
    assert not pyplot.get_fignums()


def test_without_matplotlib_the_error_names_the_extra():
    code = (
        "import sys; sys.modules['matplotlib'] = None; import nestlap; print('imported'); import nestlap.results.plots"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.stdout == "imported\n" and "pip install matplotlib" in run.stderr.splitlines()[-1]
