"""Options that change how a fit is computed, and not the model."""

from dataclasses import dataclass
from numbers import Integral, Real

from nestlap.errors import ModelError, lists_its_options, unknown

_SOLVERS = ("builtin", "cholmod")


@dataclass(frozen=True)
class Control:
    """How a fit is computed.

    Parameters
    ----------
    solver : {"builtin", "cholmod"}
        The sparse Cholesky factorisation. CHOLMOD needs the ``cholmod`` extra.
    threads : int, optional
        By default as many as BLAS may use, so that a limit set outside is obeyed.
    tolerance : float
        The design over the hyperparameters grows until the posterior mass that it may have missed is
        less than this share. The estimate is cautious, and the true error is far smaller.
    progress : bool
        Whether work that lasts over two seconds shows a progress bar.
    seed : int
        For the hold-out of a coarse-to-fine fit, and for draws that are given no seed of their own.
    """

    solver: str = "builtin"
    threads: int | None = None
    tolerance: float = 0.04
    progress: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        if self.solver not in _SOLVERS:
            raise unknown("solver", self.solver, _SOLVERS)
        if self.threads is not None:
            require_whole(self.threads, "threads", 1)
        require_whole(self.seed, "seed", 0)
        if not (isinstance(self.tolerance, Real) and self.tolerance > 0):
            raise ModelError(f"tolerance must be a positive number, such as 0.04, not {self.tolerance!r}.")
        if not isinstance(self.progress, bool):
            raise ModelError(f"progress must be True or False, not {self.progress!r}.")


Control.__init__ = lists_its_options(Control.__init__)  # type: ignore[method-assign]


def require_whole(value: object, name: str, least: int) -> None:
    """Refuse an argument that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ModelError(f"{name} must be a whole number of at least {least}, not {value!r}.")
