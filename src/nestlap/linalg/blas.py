"""SciPy's BLAS and LAPACK, for compiled loops.

The routines are linked by name, which keeps those loops cacheable. Fortran takes every argument by
address, so each call borrows a `scratch` array that holds the constants and the sizes.
"""

from typing import Any

import numpy as np
from llvmlite import binding
from numba import types
from numba.extending import get_cython_function_address

from nestlap.arrays import Ints


def _routine(library: str, name: str, arguments: int) -> Any:
    binding.add_symbol(f"nestlap_{name}", get_cython_function_address(f"scipy.linalg.cython_{library}", name))
    return types.ExternalFunction(f"nestlap_{name}", types.void(*[types.intp] * arguments))


potrf, potri = _routine("lapack", "dpotrf", 5), _routine("lapack", "dpotri", 5)
trsm, syrk = _routine("blas", "dtrsm", 11), _routine("blas", "dsyrk", 10)
symm, gemm = _routine("blas", "dsymm", 12), _routine("blas", "dgemm", 13)

# Byte offsets in the scratch array. Its first five entries are a panel's sizes and LAPACK's status.
WIDTH, HEIGHT, BELOW, COLUMNS, STATUS = 0, 4, 8, 12, 16
L, R, N, T = 20, 21, 22, 23
ONE, MINUS_ONE, ZERO = 24, 32, 40
_SCRATCH = np.frombuffer(bytes(20) + b"LRNT" + np.array([1.0, -1.0, 0.0]).tobytes(), dtype=np.int32)


def scratch() -> Ints:
    """A scratch array for one thread."""
    return _SCRATCH.copy()
