"""What is too large is refused before it is built, and a fit behaves among threads and interrupts."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import psutil
import pytest
import threadpoolctl
from catalogue import fit, frame
from numba.core.caching import CacheImpl
from numpy.testing import assert_allclose

import nestlap as nl
from nestlap import ModelError, limits
from nestlap.compiled import kernel
from nestlap.workers import Workers

SIZE = 200_000
LARGE = pd.DataFrame(np.random.default_rng(0).random((SIZE, 3)), columns=["y", "a", "b"])
LARGE = LARGE.assign(t=np.arange(SIZE), g=np.arange(SIZE) % 6000, h=np.arange(SIZE) % 199)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("gp(a, b, approx='exact')", r"200,000 sites would need about .* GiB.*approx='nngp'"),
        ("C(g)", "6,000 levels"),
        ("(C(h) || t)", "39,800,000 nodes"),
        ("(C(h) | g)", "hyperparameters in one bar"),
        ("poly(a, 1000000000)", "degrees in a basis"),
        ("bs(a, df=100000000)", "columns in a spline"),
        ("I([0] * 99999999999)", "not text or lists"),
        ("I('%099999999999d' % 1)", "not text or lists"),
        ("s(a, k=9**9**9)", "several powers"),
        ("*".join(f"I(a + {i})" for i in range(40)), "terms to expand"),
        ("(1 | " + "/".join(f"c{i}" for i in range(1500)) + ")", "factors in one term"),
        ("(" * 5000 + "a" + ")" * 5000, "nested brackets"),
        ("a + " * 9000 + "a", "characters"),
    ],
    ids=lambda text: text[:20],
)
def test_past_a_limit_a_model_is_refused(terms, message):
    with pytest.raises(ModelError, match=message):
        nl.fit(f"y ~ {terms}", LARGE)


def test_too_many_rows_or_hyperparameters_are_refused():
    with pytest.raises(ModelError, match="rows, and the limit"):
        nl.fit("y ~ 1", pd.DataFrame({"y": np.broadcast_to(0.0, limits.ROWS + 1)}, copy=False))
    with pytest.raises(ModelError, match="63 hyperparameters"):
        nl.fit("real ~ x", frame(), temporal=[nl.temporal_ar1("t", name=f"copy {i}") for i in range(31)])


@pytest.mark.skipif(not psutil.LINUX, reason="the cap is read on Linux")
def test_a_cap_on_memory_counts(monkeypatch):
    monkeypatch.setattr(psutil.Process, "rlimit", lambda self, kind: (2**30, -1))
    with pytest.raises(ModelError, match=r"model matrix.*may use 1\.0 GiB"):
        nl.fit("y ~ poly(a, 15):poly(b, 15)", LARGE)


def test_a_loop_compiles_with_nowhere_to_cache_it(monkeypatch):
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    doubled = kernel(lambda x: 2 * x)
    assert doubled(21) == 42
    assert doubled.stats.cache_path is None


def blas_threads():
    return [library["num_threads"] for library in threadpoolctl.threadpool_info()]


def test_fits_in_threads_agree_and_restore_the_limits():
    cases = [("intercepts", "poisson"), ("bym2", "gaussian"), ("ar1", "gaussian"), ("smooth", "gamma")]
    alone = [fit(*case).predict() for case in cases]
    with threadpoolctl.threadpool_limits(2), ThreadPoolExecutor(4) as pool:
        before = blas_threads()
        for together, wanted in zip(pool.map(lambda case: fit(*case).predict(), cases), alone, strict=True):
            assert_allclose(together, wanted, atol=1e-8)
        assert blas_threads() == before


def test_an_interrupt_stops_a_fit_and_restores_the_limits(monkeypatch):
    monkeypatch.setattr(Workers, "tick", lambda self: signal.default_int_handler(signal.SIGINT, None))
    with threadpoolctl.threadpool_limits(2):
        before = blas_threads()
        with pytest.raises(KeyboardInterrupt):
            fit("slopes", "poisson")
        assert blas_threads() == before
