"""SciPy's BLAS and LAPACK, for compiled loops and for blocks of a matrix.

The routines are linked by name, which keeps those loops cacheable. Fortran takes every argument by
address, so each call borrows a `scratch` array that holds the constants and the sizes.
"""

import ctypes
from typing import Any

import numpy as np
from llvmlite import binding
from numba import types
from numba.extending import get_cython_function_address

from nestlap.arrays import Ints
from nestlap.workers import private


def _address(library: str, name: str) -> int:
    return get_cython_function_address(f"scipy.linalg.cython_{library}", name)


def _routine(library: str, name: str, arguments: int) -> Any:
    binding.add_symbol(f"nestlap_{name}", _address(library, name))
    return types.ExternalFunction(f"nestlap_{name}", types.void(*[types.intp] * arguments))


potrf, potri = _routine("lapack", "dpotrf", 5), _routine("lapack", "dpotri", 5)
trsm, syrk = _routine("blas", "dtrsm", 11), _routine("blas", "dsyrk", 10)
trsv, gemv = _routine("blas", "dtrsv", 8), _routine("blas", "dgemv", 11)
symm, gemm = _routine("blas", "dsymm", 12), _routine("blas", "dgemm", 13)

# Byte offsets in the scratch array. Its first five entries are a panel's sizes and LAPACK's status.
WIDTH, HEIGHT, BELOW, COLUMNS, STATUS = 0, 4, 8, 12, 16
L, R, N, T = 20, 21, 22, 23
ONE, MINUS_ONE, ZERO = 24, 32, 40
_SCRATCH = np.frombuffer(bytes(20) + b"LRNT" + np.array([1.0, -1.0, 0.0]).tobytes(), dtype=np.int32)


def scratch() -> Ints:
    """A scratch array for one thread."""
    own = private(len(_SCRATCH), np.int32)
    own[:] = _SCRATCH
    return own


def call(name: str, options: bytes, *arguments: Any, library: str = "blas") -> None:
    """Run a routine in place and without Python's lock. A block in Fortran's order brings its leading dimension."""
    passed: list[Any] = [bytes([option]) for option in options]
    for each in arguments:
        if isinstance(each, np.ndarray):
            leading = max(each.strides[1] // 8, len(each), 1)  # the stride of a single column means nothing
            passed += [ctypes.c_void_p(each.ctypes.data), ctypes.byref(ctypes.c_int(leading))]
        elif isinstance(each, int | float):
            passed.append(ctypes.byref(ctypes.c_int(each) if isinstance(each, int) else ctypes.c_double(each)))
        else:
            passed.append(each)
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(passed))(_address(library, name))(*passed)


def succeeds(name: str, options: bytes, *arguments: Any) -> bool:
    """`call` for LAPACK, whose last argument is a status."""
    status = ctypes.c_int()
    call(name, options, *arguments, ctypes.byref(status), library="lapack")
    return not status.value
