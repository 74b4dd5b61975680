"""An exact sampler for small models, which accuracy.py holds the approximations to.

It shares the engine's prior and likelihood, and nothing of its approximations but their use as proposals.
The nodes are x = m(θ) + R(θ) w, for the Gaussian that fixed sites give. HMC moves w, and Metropolis steps move θ.
"""

import numpy as np
from scipy import linalg, stats

from nestlap.inference.problem import Prior
from nestlap.inference.search import Chart
from nestlap.linalg import NotPositiveDefinite

WARM_UP = 500
QUANTILES = [0.015, 0.025, 0.04, 0.45, 0.5, 0.55, 0.96, 0.975, 0.985]


class Target:
    """The posterior of a fit's model, with dense matrices on the space that its constraints leave."""

    def __init__(self, solution):
        self.problem, self.chart = solution.assembly.problem, Chart(solution.model.parameters, priors=True)
        problem, typical = self.problem, solution.posterior.typical
        self.basis = linalg.null_space(problem.constraints.T) if problem.constraints.size else None
        self.design = problem.design.tocsr().toarray() if self.basis is None else problem.design @ self.basis
        sites, eta = solution.mixture.sites(typical), problem.predictor(solution.posterior.centres[typical])
        curvature = np.maximum(sites.curvature, 0)
        self.gram = (self.design.T * curvature) @ self.design
        self.linear = (sites.slope(eta) + curvature * (eta - problem.offset)) @ self.design
        self.noise = solution.posterior.values[typical, -1] if problem.likelihood.quadratic else None


class Conditional:
    """The density of w at one z."""

    def __init__(self, target, z):
        problem, basis = target.problem, target.basis
        self.target, self.z, self.prior = target, z, Prior(problem, target.chart.values(z))
        precision = np.zeros((problem.size, problem.size))
        precision[problem.rows, problem.columns] = precision[problem.columns, problem.rows] = self.prior.entries
        scale = 1.0 if target.noise is None else (target.noise / self.prior.values[-1]) ** 2
        self.root = linalg.cholesky((precision if basis is None else basis.T @ precision @ basis) + scale * target.gram)
        self.mean = linalg.cho_solve((self.root, False), scale * target.linear)
        constant = problem.likelihood.constant(self.prior.family_values).sum()
        self.constant = constant + 0.5 * (self.prior.log_det - z @ z) - np.log(self.root.diagonal()).sum()

    def __call__(self, w):
        """The log density, its gradient and the nodes."""
        problem, basis = self.target.problem, self.target.basis
        x = self.mean + linalg.blas.dtrsv(self.root, w)
        x = x if basis is None else basis @ x
        kernel, slope = problem.likelihood.derivatives(problem.predictor(x), self.prior.family_values, 1)
        pull = self.prior.times(x)
        force = problem.design.transpose_times(slope) - pull
        gradient = linalg.blas.dtrsv(self.root, force if basis is None else force @ basis, trans=1)
        return self.constant + kernel.sum() - 0.5 * x @ pull, gradient, x


def hamiltonian(density, w, step, rng):
    """The next w, and the chance that it had of moving."""
    (height, gradient, _), momentum, moved = density(w), rng.normal(size=len(w)), w
    before, size = height - 0.5 * momentum @ momentum, step * rng.uniform(0.3, 1.3)
    for _ in range(min(int(1.5 / step) + 1, 25)):
        momentum = momentum + 0.5 * size * gradient
        moved = moved + size * momentum
        height, gradient, _ = density(moved)
        momentum = momentum + 0.5 * size * gradient
    chance = np.nan_to_num(np.exp(np.minimum(height - 0.5 * momentum @ momentum - before, 0)))
    return moved if rng.random() < chance else w, chance


def chain(solution, count, rng):
    """Yield the hyperparameters' values and the nodes."""
    target, posterior = Target(solution), solution.posterior
    chosen = posterior.sample_values[rng.choice(len(posterior.sample_weights), 1000, p=posterior.sample_weights)]
    maps, free = target.chart.maps, target.chart.free
    sample = np.array([[each.locate(value) for each, value in zip(maps, row[free], strict=True)] for row in chosen])
    centre, covariance = sample.mean(axis=0), np.atleast_2d(np.cov(sample.T))
    broad, root = stats.multivariate_t(centre, 1.1 * covariance, df=5, seed=rng), np.linalg.cholesky(covariance)
    density, w, step = Conditional(target, centre), rng.normal(size=len(target.gram)) / 2, 0.3
    for turn, afar in enumerate(broad.rvs(WARM_UP + count).reshape(-1, len(centre))):
        w, chance = hamiltonian(density, w, step, rng)
        if turn < WARM_UP:
            step = min(step * np.exp(0.05 * (chance - 0.8)), 0.8)
        height, _, x = density(w)
        for independent in (True, False):
            walked = density.z + rng.exponential(len(centre) ** -0.5) * root @ rng.normal(size=len(centre))
            try:
                other = Conditional(target, afar if independent else walked)
            except (NotPositiveDefinite, ValueError):
                continue
            odds = np.subtract(*broad.logpdf([density.z, other.z])) if independent else 0.0
            if np.log(rng.random()) < (found := other(w))[0] - height + odds:
                density, (height, _, x) = other, found
        if turn >= WARM_UP:
            yield density.prior.values, x


def described(draws):
    """A quantity's summary, with its effective sample size by batch means of ranks."""
    ranks = stats.rankdata(draws)
    batches = ranks[: len(ranks) // 50 * 50].reshape(50, -1).mean(axis=1)
    summary = {"mean": draws.mean(), "sd": draws.std(), "quantiles": np.quantile(draws, QUANTILES).tolist()}
    return summary | {"ess": min(len(ranks), 50 * ranks.var() / batches.var())}


def reference(fit, count):
    """The coefficients, the hyperparameters and twelve rows' predictors, in the form of a reference posterior."""
    solution = fit._solution
    problem, fixed = solution.assembly.problem, solution.model.fixed
    with np.errstate(all="ignore"):
        values, nodes = map(np.array, zip(*chain(solution, count, np.random.default_rng(0)), strict=True))
    rows = np.linspace(0, fit.nobs - 1, 12).astype(int)
    sites = solution.assembly.site_of_row[rows]
    draws = {
        "coef": dict(zip(fixed.names, (fixed.centre + nodes[:, problem.fixed] @ fixed.to_user.T).T, strict=True)),
        "hyper": solution.reported(values),
        "eta": dict(
            zip(map(str, rows), problem.offset[sites, None] + problem.design.take(sites) @ nodes.T, strict=True)
        ),
    }
    found = {kind: {name: described(each) for name, each in named.items()} for kind, named in draws.items()}
    least = min(each["ess"] for named in found.values() for each in named.values())
    return found | {"evidence": None, "sampler": {"least_ess": least}}
