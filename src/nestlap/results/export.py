"""A fit as ArviZ's data."""

from typing import Any

import numpy as np

from nestlap.errors import ModelError
from nestlap.results.latent_solution import LatentSolution
from nestlap.results.sampling import joint_draws


def to_arviz(solution: LatentSolution, count: int, rng: np.random.Generator) -> Any:
    """One chain of independent draws, each with its replicated responses and its log-likelihoods."""
    try:
        import arviz
        import xarray
    except ImportError as error:
        raise ModelError("to_arviz needs ArviZ. Install it with: pip install arviz") from error

    model, likelihood = solution.model, solution.model.likelihood
    scalars, effects, eta, points = joint_draws(solution, count, rng, observed=True)
    replicated, log_likelihood = np.empty(eta.shape), np.empty(eta.shape)
    for point in np.unique(points):
        own, values = points == point, solution.family_values[point]
        replicated[own] = likelihood.simulate(rng, eta[own], values)
        log_likelihood[own] = likelihood.observations.weights * likelihood.log_density(eta[own], values)

    def variable(draws: np.ndarray, **labels: Any) -> Any:
        coordinates = {"chain": [0], "draw": np.arange(count), **labels}
        return xarray.DataArray(draws[None], coordinates, list(coordinates))

    posterior = {_legal(name): variable(draws) for name, draws in scalars.items()}
    for name, (labels, draws) in effects.items():
        key = _legal(f"{name}_effect" if name in (*scalars, "chain", "draw") else name)
        posterior[key] = variable(draws, **{f"{key}_level": labels})
    response, rows = _legal(model.response_name), np.flatnonzero(model.observed)
    groups = {
        "posterior": posterior,
        "posterior_predictive": {response: variable(replicated, data_row=rows)},
        "log_likelihood": {response: variable(log_likelihood, data_row=rows)},
        "observed_data": {response: xarray.DataArray(likelihood.observations.y.copy(), {"data_row": rows}, "data_row")},
    }
    datasets: dict[str, Any] = {
        group: xarray.Dataset(each, attrs={"inference_library": "nestlap"}) for group, each in groups.items()
    }
    # ArviZ 1 replaced its own container by xarray's.
    return (
        arviz.InferenceData(**datasets) if arviz.__version__.startswith("0.") else xarray.DataTree.from_dict(datasets)
    )


def _legal(name: str) -> str:
    """A name with a division sign for each slash, which would start a group in a tree or a netCDF file."""
    return name.replace("/", "÷")
