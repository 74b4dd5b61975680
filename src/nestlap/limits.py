"""The sizes past which a model is refused, set well above real use."""

from nestlap.errors import ModelError

ROWS = 50_000_000
NODES = 20_000_000
COEFFICIENTS = 5_000
HYPERPARAMETERS = 60
FORMULA_LENGTH = 20_000
FORMULA_DEPTH = 30


def require_at_most(count: int, limit: int, what: str, remedy: str) -> None:
    """Refuse a count that is past its limit."""
    if count > limit:
        raise ModelError(f"This model has {count:,} {what}, and the limit is {limit:,}. {remedy}")


def require_memory(n_bytes: float, what: str, remedy: str) -> None:
    """Refuse work whose arrays would not fit in this machine's memory, before they are allocated."""
    if n_bytes < 2**28:
        return
    import psutil  # only large models pay for the import

    available = psutil.virtual_memory().total
    if n_bytes > 0.8 * available:
        raise ModelError(
            f"{what} would need about {n_bytes / 2**30:,.1f} GiB of memory, "
            f"and this machine has {available / 2**30:.1f} GiB. {remedy}"
        )
