"""What a check reports."""

from typing import NamedTuple


class Finding(NamedTuple):
    """One row of the table: the kind of fault, what was seen, the number that shows it, and what to try."""

    check: str
    finding: str
    statistic: float
    advice: str
