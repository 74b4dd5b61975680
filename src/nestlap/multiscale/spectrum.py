"""The prior on the variances of the layers, and the scoring step that it steadies.

The data say little about the broadest layers, which have few knots, or about the narrowest, which have
few sites to a knot. Yet a variance that fits to zero would make intervals too short. So the change in
log variance from one layer to the next is a stationary AR(1) around the decay of an exponential
covariance, and the field's sd is exponential with mean s, like that of every latent term.
"""

import numpy as np
from scipy import linalg

from nestlap.arrays import Floats, Mask

DRIFT = -np.log(2)
_SPREAD = np.log(4)  # takes in white noise, and Matérn fields up to ν = 3/2, at about one sd
_PERSISTENCE = 0.5
_LONGEST_STEP = 1.5


def next_variance(spectrum: Floats) -> float:
    """The variance that the prior expects of one more layer, and at most that of the last."""
    change = DRIFT + _PERSISTENCE * (np.log(spectrum[-1] / spectrum[-2]) - DRIFT)
    return float(spectrum[-1] * np.exp(min(change, 0.0)))


def scoring_step(
    spectrum: Floats, score: Floats, information: Floats, scale: float, free: Mask
) -> tuple[Floats, float]:
    """A step towards the posterior mode, and the gain in log density that it promises.

    `score` and `information` are the likelihood's, for the logs of the variances in `spectrum` and then
    for any other parameters. Only those marked `free` move.
    """
    count = len(spectrum)
    changes = np.diff(np.eye(count), axis=0)
    weighted = linalg.solve(_SPREAD**2 * linalg.toeplitz(_PERSISTENCE ** np.arange(count - 1)), changes).T
    shares, sd = spectrum / spectrum.sum(), np.sqrt(spectrum.sum()) / scale
    score, information = score.copy(), information.copy()
    score[:count] += shares * (1 - sd) / 2 - weighted @ (np.diff(np.log(spectrum)) - DRIFT)
    information[:count, :count] += weighted @ changes + np.outer(shares, shares) * sd / 4
    strengths, directions = linalg.eigh(information * np.outer(free, free))
    # Where the information is weak its estimate is poor, and the added tenth keeps those steps short.
    along = directions.T @ (score * free)
    steps = along / (np.abs(strengths) + 0.1)
    step = directions @ np.clip(steps, -2 * _LONGEST_STEP, 2 * _LONGEST_STEP)
    return step * min(1.0, _LONGEST_STEP / (np.abs(step).max() or 1.0)), float(along @ steps / 2)
