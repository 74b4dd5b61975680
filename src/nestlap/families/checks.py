"""The errors for a response that a family cannot take."""

import numpy as np

from nestlap.arrays import Floats, Mask
from nestlap.errors import ModelError, show

HURDLE = "zero_inflation='~ 1'"


def count(bad: Mask, noun: str) -> str:
    """Such as "1 zero" or "3 zeros"."""
    number = np.count_nonzero(bad)
    return f"{number} {noun}{'' if number == 1 else 's'}"


def refuse(y: Floats, bad: Mask, name: str, kind: str, remedy: str) -> None:
    """Raise if any response is bad, with their number and the first few."""
    if bad.any():
        raise ModelError(f"The response {name!r} has {count(bad, f'{kind} value')} ({show(y[bad])}). {remedy}")


def require_unsigned(y: Floats, name: str, family: str) -> None:
    """Refuse negative responses."""
    remedy = f"The {family} family takes none. If they are codes for missing, make them NaN; else use 'gaussian'."
    refuse(y, y < 0, name, "negative", remedy)


def require_counts(y: Floats, name: str, family: str) -> None:
    """Refuse all but whole numbers from zero."""
    require_unsigned(y, name, family)
    remedy = (
        f"The {family} family takes whole counts. For a rate, give the count with offset(log(exposure)); "
        "for a continuous amount, use 'gamma' or 'tweedie'."
    )
    refuse(y, y != np.round(y), name, "fractional", remedy)


def require_positive(y: Floats, name: str, family: str) -> None:
    """Refuse zero and below."""
    require_unsigned(y, name, family)
    if (y == 0).any():
        raise ModelError(
            f"The response {name!r} has {count(y == 0, 'zero')}, and the {family} family takes only positive values. "
            f"Add a hurdle with {HURDLE}, or use 'tweedie'."
        )


def require_successes(y: Floats, trials: Floats | None, name: str, family: str) -> None:
    """Refuse all but whole numbers from zero to the trials."""
    remedy = f"The {family} family counts successes. If they are codes for missing, make them NaN; else recode them."
    refuse(y, y < 0, name, "negative", remedy)
    remedy = (
        f"The {family} family takes the whole number of successes, not their proportion: give it with trials=, "
        "or write cbind(successes, failures). For proportions with no trials, use 'beta'."
    )
    refuse(y, y != np.round(y), name, "fractional", remedy)
    single = trials is None or (trials == 1).all()
    above = y > (1 if trials is None else trials)
    if above.any():
        raise ModelError(
            f"The response {name!r} has {count(above, 'value')} ({show(y[above])}) above "
            + (
                "1, with one trial a row. Give trials=, write cbind(successes, failures), or code it as 0 and 1."
                if single
                else "the row's number of trials. trials= must count the successes and the failures together."
            )
        )


def require_open_interval(y: Floats, name: str) -> None:
    """Refuse all but proportions strictly between 0 and 1."""
    remedy = "The beta family takes proportions between 0 and 1; divide percentages by 100."
    refuse(y, (y < 0) | (y > 1), name, "out-of-range", remedy)
    zeros, ones = y == 0, y == 1
    remedies = []
    if zeros.any():
        remedies.append(f"Model the zeros with a hurdle, {HURDLE}.")
    if ones.any():
        remedies.append(f"If ones are the only bound reached, model I(1 - y) with a hurdle, {HURDLE}.")
    if remedies:
        raise ModelError(
            f"The response {name!r} has {count(zeros, 'exact zero')} and {count(ones, 'exact one')}, and the beta "
            f"family takes only values strictly between. {' '.join(remedies)} If these are counts over a known "
            "total, use 'binomial' or 'betabinomial' with trials=."
        )
