"""What is stored of a solution, and the checks on the model that is rebuilt from it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from nestlap.arrays import Floats
from nestlap.data.transforms import OTHERS
from nestlap.errors import ModelError, show
from nestlap.inference.posterior import Posterior
from nestlap.model import Model
from nestlap.model.recipe import Recipe
from nestlap.multiscale import MultiscaleFit
from nestlap.results.latent_solution import LatentSolution
from nestlap.results.multiscale_solution import MultiscaleSolution
from nestlap.results.solution import Solution
from nestlap.results.storage import archive
from nestlap.results.storage.codec import decode, encode, is_storable
from nestlap.results.storage.forms import Unstorable

_SOLUTIONS = {Posterior: LatentSolution, MultiscaleFit: MultiscaleSolution}


def save(solution: Solution, path: str | os.PathLike[str]) -> None:
    """Write a solution to one file."""
    recipe = solution.model.recipe
    options = {name: value for name, value in recipe.functions.items() if is_storable(value)}
    priors = {name: _spelled_prior(name, prior) for name, prior in recipe.priors.items()}
    content = {
        "version": version("nestlap"),
        "recipe": replace(recipe, priors=priors, functions=options),
        "borrowed": [name for name in recipe.functions if name not in options],
        "control": solution.control,
        "outcome": solution.outcome,
        "sizes": _sizes(solution),
        "fingerprint": _fingerprint(solution.model),
    }
    arrays: list[np.ndarray] = []
    try:
        document = {key: encode(value, arrays) for key, value in content.items()}
    except Unstorable as error:
        (value,) = error.args
        raise ModelError(
            f"This fit cannot be saved, since it holds {value!r:.80}, of type {type(value).__name__}. A file takes "
            "nestlap's own terms and families, and labels that are text, numbers or times. Convert such labels "
            "with .astype(str) and refit, or store the fit with pickle."
        ) from None
    archive.write(Path(path), document, arrays)


def restore(path: str | os.PathLike[str], scope: Mapping[str, Any] | None) -> LatentSolution | MultiscaleSolution:
    """The solution in a file. `scope` has the caller's functions, and is None unless the file is trusted."""
    path = Path(path)
    document, arrays = archive.read(path)
    with archive.as_damage(path):
        content = {key: decode(node, arrays) for key, node in document.items()}
        recipe: Recipe = content["recipe"]
        borrowed, outcome = content["borrowed"], content["outcome"]
        if scope is None and (borrowed or not recipe.is_plain()):
            calls = f"uses {show(borrowed)}" if borrowed else "goes beyond columns, arithmetic and known transforms"
            raise ModelError(
                f"The model in {path}, {recipe.formula!r:.200}, {calls}, so loading it would run code that the file "
                "chooses. If you trust where it came from, pass trusted=True."
            )
        priors = {name: _frozen_prior(prior) for name, prior in recipe.priors.items()}
        functions = {**recipe.functions, **_borrow(borrowed, scope or {})}
        model = Model.from_recipe(replace(recipe, priors=priors, functions=functions))
        solution = _SOLUTIONS[type(outcome)](model, content["control"], outcome)
        if fault := _difference(solution, content["sizes"], content["fingerprint"]):
            remedy = f"Load it with nestlap {content['version']}, which saved it, or refit."
            if borrowed:
                remedy = f"Define {show(borrowed)} as when it was fitted. {remedy}"
            raise ModelError(f"The model rebuilt from {path} is not the one that was saved: {fault}. {remedy}")
    return solution


def _spelled_prior(name: str, prior: Any) -> Any:
    """A number as it is, and a distribution as its name in scipy.stats and its arguments."""
    if isinstance(prior, float):
        return prior
    from scipy import stats

    if type(prior.dist) is not type(vars(stats).get(prior.dist.name)):
        raise ModelError(
            f"This fit cannot be saved, since the prior of {name!r} is not one of scipy.stats' named distributions. "
            "Store the fit with pickle."
        )
    return prior.dist.name, prior.args, prior.kwds


def _frozen_prior(spelled: Any) -> Any:
    if isinstance(spelled, float):
        return spelled
    from scipy import stats

    name, arguments, keywords = spelled
    if not isinstance(distribution := vars(stats).get(name), stats.rv_continuous):
        raise ModelError(f"This file has the prior {name!r}, which scipy.stats lacks here. Upgrade SciPy.")
    return distribution(*arguments, **keywords)


def _borrow(names: Sequence[str], scope: Mapping[str, Any]) -> dict[str, Any]:
    """The caller's values under some dotted names."""
    found = {}
    for name in names:
        root, *rest = name.split(".")
        found[name] = reduce(lambda value, part: getattr(value, part, None), rest, scope.get(root, OTHERS.get(root)))
    if lacking := [name for name, value in found.items() if value is None]:
        raise ModelError(
            f"The saved formula uses {show(lacking)}, and a file holds no code. Define or import that where load is "
            "called, as it was when the model was fitted."
        )
    return found


def _sizes(solution: Solution) -> dict[str, int]:
    model = solution.model
    sizes = {"rows": len(model.offset), "nodes": sum(block.size for block in (model.fixed, *model.terms))}
    if isinstance(solution, LatentSolution):
        sizes["sites"] = len(solution.assembly.problem.offset)
    return {**{what: int(size) for what, size in sizes.items()}, "hyperparameters": len(model.parameters)}


def _fingerprint(model: Model) -> Floats:
    """Two irregular sums over the rows of each input to the fit, and last the size of what was summed."""
    seen = model.likelihood.observations
    matrices = [*model.fixed.blocks, *(term.design for term in model.terms), seen.zero_design]
    vectors = [seen.y, seen.trials, seen.weights, model.offset, seen.zero_offset]
    vectors += [matrix @ np.cos(np.arange(matrix.shape[1])) for matrix in matrices if matrix is not None]
    rows = np.arange(len(seen.y))
    probes = np.array([rows * 0.6180339887 % 1, rows * 0.4142135624 % 1])
    return np.array([[*probes @ each, np.linalg.norm(each)] for each in vectors if each is not None])


def _difference(solution: Solution, sizes: Mapping[str, int], fingerprint: Floats) -> str:
    """How a rebuilt model differs from the stored one, if it does."""
    for what, size in _sizes(solution).items():
        if size != sizes[what]:
            return f"it has {size:,} {what} in place of {sizes[what]:,}"
    found = _fingerprint(solution.model)
    tolerance = 1e-4 * fingerprint[:, -1:] + 1e-9
    return (
        ""
        if found.shape == fingerprint.shape and (abs(found - fingerprint) <= tolerance).all()
        else "its columns differ"
    )
