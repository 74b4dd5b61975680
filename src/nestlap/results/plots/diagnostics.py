"""Prior against posterior, residuals, and the validation curve of a coarse-to-fine fit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import ndimage, special

from nestlap.arrays import Floats
from nestlap.errors import ModelError
from nestlap.results.base import Result, Seed
from nestlap.results.criticism.cavities import Marginal
from nestlap.results.latent_solution import LatentSolution
from nestlap.results.multiscale_solution import MultiscaleSolution
from nestlap.results.plots.canvas import ACCENT, MAIN, NEUTRAL, Drawing, evenly, label
from nestlap.results.plots.values import chosen
from nestlap.results.solution import Solution
from nestlap.results.tables import median_columns

_PRIOR_DRAWS, _BINS, _MOST_DOTS = 2**17, 160, 5000


def hyperparameters(solution: LatentSolution, *, names: Any = None) -> Drawing:
    """Each free hyperparameter's posterior over its prior. Maximum likelihood has only a sampling distribution."""
    parameters, posterior = solution.model.parameters, solution.posterior
    sample = solution.reported(posterior.sample_values)
    held = {name for each in parameters if each.fixed is not None for name in (each.name, *each.aliases)}
    free = pd.Index([name for name in sample if name not in held and np.ptp(sample[name]) > 0])
    if free.empty:
        raise ModelError("This model has no free hyperparameter to plot.")
    aliases = [name for each in parameters for name in each.aliases]
    shown = free.drop(aliases, errors="ignore") if names is None else free[chosen(free, names, "names")]
    prior = {} if solution.maximum_likelihood else solution.reported(_prior_sample(solution))

    def draw(axes: Sequence[Axes]) -> None:
        for ax, name in zip(axes, shown, strict=True):
            _densities(ax, sample[name], posterior.sample_weights, prior.get(name))
            label(ax, name, y="density" if ax.get_xscale() == "linear" else "density of the logarithm")
        axes[0].legend(frameon=False, fontsize="small")

    return Drawing(len(shown), draw, (3.2, 2.6) if len(shown) > 1 else (4.8, 3.6))


def _prior_sample(solution: LatentSolution) -> Floats:
    """A Latin hypercube, whose margins are the priors' own quantiles."""
    z, rng = special.ndtri((np.arange(_PRIOR_DRAWS) + 0.5) / _PRIOR_DRAWS), np.random.default_rng(0)
    return np.column_stack(
        [
            rng.permutation(each.prior.value(z)) if each.fixed is None else np.full(len(z), each.fixed)
            for each in solution.model.parameters
        ]
    )


def _densities(ax: Axes, sample: Floats, weights: Floats, prior: Floats | None) -> None:
    median, _, low, high = median_columns(sample[:, None], 0.995, weights)[:, 0]
    support = sample if prior is None else np.append(prior, sample)
    if support.min() > 0 and high > 6 * median:
        ax.set_xscale("log")
        sample, support, low, high = np.log(sample), np.log(support), np.log(low), np.log(high)
        prior = None if prior is None else np.log(prior)
    else:
        ax.locator_params(axis="x", nbins=4)
    margin = 0.3 * (high - low)
    edges = np.linspace(max(low - margin, support.min()), min(high + margin, support.max()), _BINS + 1)
    middles, step = (edges[1:] + edges[:-1]) / 2, edges[1] - edges[0]
    x = middles if ax.get_xscale() == "linear" else np.exp(middles)
    # Smoothing reflects at the ends, which is right at a bound and harmless in a tail.
    blur = np.sqrt(np.cov(sample.clip(low, high), aweights=weights, ddof=0)) / (8 * step)
    density = ndimage.gaussian_filter1d(np.histogram(sample, edges, weights=weights)[0] / step, blur)
    ax.fill_between(x, density, color=MAIN, alpha=0.25, linewidth=0)
    ax.plot(x, density, color=MAIN, label="sampling distribution" if prior is None else "posterior")
    if prior is not None:
        masses = np.diff(np.interp(edges, np.sort(prior), (np.arange(len(prior)) + 0.5) / len(prior)))
        ax.plot(x, ndimage.gaussian_filter1d(masses / step, blur), "--", color=NEUTRAL, label="prior")
    ax.set_ylim(0, 1.25 * density.max())


def residuals(solution: Solution, *, seed: Seed = None) -> Drawing:
    """Quantile residuals against normal quantiles, and against the fitted predictor."""
    values = Result(solution).residuals(seed).to_numpy()[solution.model.observed]
    fitted, count = _predicted(solution), len(values)
    # The tails tell the most, so the ranks that are drawn are even in the normal quantile.
    expected = special.ndtri((np.arange(count) + 0.5) / count)
    even = np.unique(np.searchsorted(expected, np.linspace(expected[0], expected[-1], 1000)))
    ranks = np.arange(count) if count <= 1000 else even
    envelope = special.ndtri(special.betaincinv(ranks + 1, count - ranks, [[0.025], [0.975]]))
    order = np.argsort(fitted, kind="stable")
    dots, bins = order[evenly(count, _MOST_DOTS)], np.array_split(order, np.clip(count // 30, 1, 20))

    def draw(axes: Sequence[Axes]) -> None:
        quantiles, against = axes
        quantiles.fill_between(expected[ranks], *envelope, color=NEUTRAL, alpha=0.25, linewidth=0)
        quantiles.axline((0, 0), slope=1, color=NEUTRAL, linewidth=0.8)
        quantiles.plot(expected[ranks], np.sort(values)[ranks], "o", color=MAIN, markersize=2.5)
        label(quantiles, "Normal quantiles, with a pointwise 95% band", "expected", "quantile residual")
        faint = np.clip(400 / len(dots), 0.2, 0.7)
        against.axhline(0, color=NEUTRAL, linewidth=0.8)
        against.plot(fitted[dots], values[dots], "o", color=MAIN, markersize=3.5, markeredgewidth=0, alpha=faint)
        against.plot([np.median(fitted[rows]) for rows in bins], [values[rows].mean() for rows in bins], color=ACCENT)
        title = f"{len(dots):,} of {count:,} rows, and local means" if len(dots) < count else "Rows and local means"
        label(against, title, "fitted value on the link scale", "quantile residual")

    return Drawing(2, draw)


def _predicted(solution: Solution) -> Floats:
    """Each row's predictor, from the other rows where its residual is: its own pull would pass for a trend."""
    if not isinstance(solution, LatentSolution):
        return solution.fitted().marginals().mean
    point, site, likelihood = solution.posterior.typical, solution.assembly.site_of_row, solution.model.likelihood
    own, weights = Marginal(*(part[site] for part in Marginal.at(solution, point))), likelihood.observations.weights
    pull = likelihood.derivatives(own.mean, solution.family_values[point], 1)[1]
    slope = np.where(np.bincount(site)[site] > 1, pull, own.slope) / weights
    own = own._replace(slope=slope, curvature=own.curvature / np.bincount(site, weights)[site])
    # A row that alone informs a coefficient has no prediction from the others.
    return own.mean - np.where(own.kept > 1e-6, own.variance * own.slope / own.kept, 0.0)


def validation(solution: MultiscaleSolution) -> Drawing:
    """How the deviance of the held-out sites falls as narrower layers are added."""
    field, unit = solution.field, " (km)" * solution.coordinates.lonlat

    def draw(axes: Sequence[Axes]) -> None:
        (ax,) = axes
        ax.plot(field.validation - field.validation.min(), "o-", color=MAIN)
        words = [np.format_float_positional(each, 2, fractional=False, trim="-") for each in field.bandwidths]
        ax.set_xticks(range(len(words) + 1), ["none", *words], rotation=45 * (len(words) > 8))
        name = solution.model.specs[0].label
        label(ax, name, f"bandwidth of the narrowest layer{unit}", "held-out deviance above the least")

    return Drawing(1, draw)
