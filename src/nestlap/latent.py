"""All that the engine knows of a latent term: a Gaussian prior with a sparse precision."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nestlap.arrays import Floats, Ints
from nestlap.parameters import Parameter

# The precision of a maximised node, in units of the predictor's scale. Under separation the likelihood has no
# maximum, and this stops the search within 1e-4 of its supremum.
TETHER = 1e-7


class Precision(NamedTuple):
    """Q(θ) with its derivatives by the values of the term's d parameters.

    Attributes
    ----------
    entries : ndarray of shape (nnz,)
        Q at the places that `LatentPrior.pattern` lists.
    log_det : float
        log |BᵀQB| for an orthonormal basis B of the nodes' values that meet the constraints.
    d_entries : ndarray of shape (d, nnz)
    d_log_det : ndarray of shape (d,)
    """

    entries: Floats
    log_det: float
    d_entries: Floats
    d_log_det: Floats


class Constraints(NamedTuple):
    """Exact linear constraints, ``matrix @ nodes = 0``.

    Attributes
    ----------
    matrix : csr_array of shape (k, size)
        Linearly independent rows. Each costs two solves for every factorisation, so a term with
        many should change to a sparse basis of contrasts instead.
    anchors : ndarray of int
        Nodes that, held at zero, would make Q positive definite. The engine ties them down to
        factorise and takes the ties out again exactly.
    """

    matrix: sparse.csr_array
    anchors: Ints


class LatentPrior(ABC):
    """A block of latent nodes, u ~ N(0, Q(θ)⁻¹).

    Attributes
    ----------
    size : int
        The number of nodes.
    pattern : tuple of ndarray
        The rows and columns of Q's lower triangle (row ≥ column), each place once.
    parameters : tuple of Parameter
    constraints : Constraints or None
    maximised : ndarray of int
        The nodes that maximum likelihood maximises instead of integrating out, as it does fixed
        effects. They have the precision `TETHER`, and no part in `log_det`. Empty in the other modes.
    """

    size: int
    pattern: tuple[Ints, Ints]
    parameters: tuple[Parameter, ...] = ()
    constraints: Constraints | None = None
    maximised: Ints = np.zeros(0, dtype=np.intp)

    @abstractmethod
    def precision(self, values: Floats) -> Precision:
        """Q at the values of `parameters`. It is called from several threads at once."""
