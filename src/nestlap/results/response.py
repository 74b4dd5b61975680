"""From the predictor's marginals to the mean response, and to a new observation."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nestlap.arrays import Floats, Ints
from nestlap.families.links import Identity
from nestlap.families.protocol import Rows
from nestlap.inference.marginals import Marginals
from nestlap.inference.quadrature import batches
from nestlap.results.tables import tails


def mean_response(rows: Rows, eta: Floats, values: Floats, spread: Floats | None = None) -> Floats:
    """The mean response per trial at η of shape (k, n), averaged over further Gaussian noise of variance `spread`."""
    if spread is None:
        return rows.mean(eta, values)
    mean, sd = np.empty(eta.shape), np.sqrt(spread)
    for some, rule in batches(sd):
        part = rows.take(some)
        mean[:, some] = sum(w * part.mean(eta[:, some] + z * sd[some], values) for z, w in zip(*rule, strict=True))
    return mean


def link_of(rows: Rows, mean: Floats) -> Floats:
    """The link of a positive mean, kept finite where the mean has been rounded to an end of its range."""
    link = rows.family.link
    top = np.nextafter(1.0, 0.0) if link.inverse(np.full(1, 50.0))[0] <= 1 else np.inf
    return link.forward(np.clip(mean, 1e-300, top))


def widened(eta: Marginals, spreads: Floats) -> Marginals:
    """Marginals with independent Gaussian noise of these variances added."""
    before, after = eta.weights @ eta.variances, eta.weights @ (eta.variances + spreads)
    share = (before / np.maximum(after, 1e-100))[:, None]
    return replace(eta, variances=eta.variances + spreads, shapes=eta.shapes * share ** [1.5, 0.5])


def link_of_mean(eta: Marginals, rows: Rows, values: Floats, spreads: Floats | None) -> Marginals:
    """The link of the mean response.

    It differs from η under zero inflation, for a lognormal response and after averaging over latent
    terms. For a log link that is a shift. Otherwise it is all but quadratic, and three nodes give its moments.
    """
    link, zeros = rows.family.link, np.zeros(len(eta.shapes))
    if isinstance(link, Identity) or (spreads is None and (rows.mean(zeros, values[0]) == link.inverse(zeros)).all()):
        return eta
    means, variances, bends = np.empty((3, *eta.means.shape))
    for point in range(len(eta.weights)):
        nodes = eta.means[point] + np.outer([-1.0, 0.0, 1.0], np.sqrt(3 * eta.variances[point]))
        mean = mean_response(rows, nodes, values[point], None if spreads is None else spreads[point])
        low, middle, high = link_of(rows, mean)
        bends[point] = (low - 2 * middle + high) / 6  # the coefficient of z² − 1, for η's normal score z
        means[point], variances[point] = middle + bends[point], (high - low) ** 2 / 12 + 2 * bends[point] ** 2
    skewness = 6 * (eta.weights @ bends) / np.sqrt(eta.weights @ variances + 1e-12)
    return Marginals(eta.weights, means, variances, eta.shapes + np.outer(skewness, [1.0, 0.0]))


def transformed_columns(linked: Marginals, inverse: Callable[[Floats], Floats], level: float) -> Floats:
    """The median, the sd, the limits and the mean of an increasing function of each marginal."""
    median, lower, upper = (inverse(linked.quantile(probability)) for probability in (0.5, *tails(level)))

    def deviations(eta: Floats, some: Ints, point: int) -> Floats:
        deviation = np.minimum(inverse(eta) - median[some], 1e150)
        return np.array([deviation, deviation * deviation])

    first, second = linked.expectation(deviations)
    return np.array([median, np.sqrt(np.maximum(second - first**2, 0.0)), lower, upper, median + first])


def predictive_columns(eta: Marginals, rows: Rows, values: Floats, centre: Floats, sd: Floats, level: float) -> Floats:
    """The sd and the limits of a new observation, whose mean has the given centre and sd."""
    noise = eta.expectation(lambda at, some, point: rows.take(some).variance(at, values[point]))
    total = np.sqrt(sd**2 + noise)
    if rows.family.quadratic:  # Gaussian on the link scale, where the noise simply adds
        one = rows.take(slice(1))
        one = one.at(replace(one.observations, y=np.ones(1), weights=np.ones(1)))
        variances = eta.variances - 1 / np.array([one.derivatives(np.zeros(1), each, 2)[2] for each in values])
        noisy = replace(eta, variances=variances)
        return np.array(
            [total, *(rows.family.link.inverse(noisy.quantile(probability)) for probability in tails(level))]
        )
    typical = int(eta.weights.argmax())
    width = _noise_on_link_scale(rows, eta.mean + eta.sd, values[typical])

    def cdf(y: Floats, some: Ints) -> Floats:
        part, own = rows.take(some), eta.take(some)
        return own.expectation(
            lambda at, within, point: part.take(within).cdf(y[within], at, values[point]), width[some]
        )

    step = np.minimum(
        total, 10 * (np.abs(centre) + np.sqrt(rows.variance(eta.mean, values[typical]).clip(max=1e6)) + eta.sd)
    )
    return np.array([total, *(_quantile(cdf, probability, centre, step, rows) for probability in tails(level))])


def _noise_on_link_scale(rows: Rows, eta: Floats, values: Floats) -> Floats:
    """The change in η that moves a row's mean by one sd of its noise, and at most the family's own width."""
    step = 1e-3 * rows.width(values)
    slope = rows.observations.trials * (rows.mean(eta + step, values) - rows.mean(eta, values)) / step
    return np.clip(np.sqrt(rows.variance(eta, values)) / np.maximum(slope, 1e-100), 1e-9, rows.width(values))


def _quantile(
    cdf: Callable[[Floats, Ints], Floats], probability: float, guess: Floats, step: Floats, rows: Rows
) -> Floats:
    """The least response whose distribution function reaches a probability: find a bracket, then close it."""
    whole, (least, most) = rows.family.discrete, rows.family.support
    # The distribution function is below the probability at `low` and reaches it at `high`, which start at the support.
    low, high = np.full(len(guess), least - whole, dtype=float), np.full(len(guess), most, dtype=float)
    if rows.family.takes_trials:
        high = rows.observations.trials.astype(float)
    elif rows.family.mass_at_zero:
        high[cdf(np.zeros(len(guess)), np.arange(len(guess))) >= probability] = 0.0
    y, step = guess + np.copysign(1.5, probability - 0.5) * step, 0.5 * step + whole
    for _ in range(400):
        closed = high - low <= (1.0 if whole else 0.0) + 1e-4 * np.minimum(step, np.minimum(high - least, most - low))
        some = np.flatnonzero(~closed & np.isfinite(y))
        if not some.size:
            break
        y = np.where(
            (y > low) & (y < high),
            y,
            0.5 * (np.maximum(low, -1e300) + np.minimum(high, np.maximum(low, guess) + 4 * step)),
        )
        y = np.clip(np.floor(y), low + 1, high - 1) if whole else y
        reached = cdf(y[some], some) >= probability
        high[some[reached]], low[some[~reached]] = y[some[reached]], y[some[~reached]]
        wide = high - low > 4 * step
        step[some] *= np.where(wide[some], 2.0, 1.0)
        y[some] = np.where(
            wide[some], y[some] + np.where(reached, -0.5, 0.5) * step[some], 0.5 * (low[some] + high[some])
        )
    return high
