"""The sizes past which a model is refused, set well above real use."""

from pathlib import Path

from nestlap.errors import ModelError

ROWS = 50_000_000
NODES = 20_000_000
COEFFICIENTS = 5_000
HYPERPARAMETERS = 60
FORMULA_LENGTH = 20_000
FORMULA_DEPTH = 30
DEGREE = 50
SPLINE_COLUMNS = 1_000

_CONTAINER_MEMORY = Path("/sys/fs/cgroup/memory.max")


def require_at_most(count: int, limit: int, what: str, remedy: str) -> None:
    """Refuse a count that is past its limit."""
    if count > limit:
        raise ModelError(f"This model has {count:,} {what}, and the limit is {limit:,}. {remedy}")


def require_memory(n_bytes: float, what: str, remedy: str) -> None:
    """Refuse work whose arrays would not fit in memory, before they are allocated."""
    if n_bytes < 2**28:
        return
    available = _memory()
    if n_bytes > 0.8 * available:
        raise ModelError(
            f"{what} would need about {n_bytes / 2**30:,.1f} GiB of memory, "
            f"and this process may use {available / 2**30:.1f} GiB. {remedy}"
        )


def _memory() -> int:
    """The machine's memory in bytes, or less if the process or its container is capped."""
    import psutil  # only large models pay for the import

    caps = [psutil.virtual_memory().total]
    if psutil.LINUX:
        caps.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
        if _CONTAINER_MEMORY.exists():
            caps.append(int(_CONTAINER_MEMORY.read_text().replace("max", "-1")))
    return min(cap for cap in caps if cap > 0)
