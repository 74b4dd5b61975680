"""`load`, which turns a file into a fit."""

import os

from nestlap.errors import ModelError
from nestlap.fitting import callers_scope
from nestlap.results.coarse_to_fine_fit import CoarseToFineFit
from nestlap.results.fit import Fit
from nestlap.results.latent_solution import LatentSolution


def load(path: str | os.PathLike[str], trusted: bool = False) -> Fit | CoarseToFineFit:
    """Read a fit that `Fit.save` wrote. Nothing is unpickled, and nothing is refitted.

    Parameters
    ----------
    path : str or path
    trusted : bool
        Allow a formula that goes beyond columns, arithmetic and known transforms, and so runs code of
        the file's choosing. Functions of your own are then looked up where `load` is called.

    Returns
    -------
    Fit or CoarseToFineFit

    Raises
    ------
    ModelError
        If the file is not a saved fit, is damaged, comes from a newer version, or needs `trusted`.
    """
    from nestlap.results.storage import restore

    if not isinstance(trusted, bool):
        raise ModelError(f"trusted must be True or False, not {trusted!r:.60}.")
    solution = restore(path, callers_scope() if trusted else None)
    return Fit(solution) if isinstance(solution, LatentSolution) else CoarseToFineFit(solution)
