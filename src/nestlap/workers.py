"""The threads that a fit may use, and its progress bar."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, Token
from functools import cache
from operator import call
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray
from threadpoolctl import ThreadpoolController

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_QUIET_SECONDS = 2.0
_WORTH_A_THREAD = 1e6  # arithmetic in one task, below which Python's lock leaves nothing to gain
_WORTH_THREADED_BLAS = 1e9
_MOST_ENTRIES_EACH = 2**22  # in a factor that each thread may have one of
_RUN = 2**16  # rows, whose arrays then stay in cache


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class _BlasLimit:
    """Holds BLAS to one thread while any fit runs. The limit is the process's, so fits share one hold."""

    def __init__(self) -> None:
        self.lock, self.holders, self.outside = threading.Lock(), 0, 1
        self.limiter: Any = None

    def acquire(self) -> int:
        """Take the hold, and return the number of threads that BLAS was allowed outside it."""
        with self.lock:
            if not self.holders:
                self.outside = min(
                    (library.num_threads for library in _blas().lib_controllers), default=os.cpu_count() or 1
                )
                self.limiter = _blas().limit(limits=1)
            self.holders += 1
            return self.outside

    def release(self) -> None:
        with self.lock:
            self.holders -= 1
            if not self.holders:
                self.limiter.restore_original_limits()

    def lend(self, threads: int) -> None:
        """Set BLAS's threads within the hold, for a fit that runs alone."""
        with self.lock:
            _blas().limit(limits=threads if self.holders == 1 else 1)


_LIMIT = _BlasLimit()


class Workers:
    """A context in which `spread` runs tasks on a few threads, and long work shows a progress bar.

    Within another such context it does nothing, so the outermost call sets the threads and the bar.

    Parameters
    ----------
    threads : int, optional
        By default as many as BLAS is allowed, so that a limit set outside is obeyed.
    progress : bool
    label : str
        What the bar says.
    """

    def __init__(self, threads: int | None = None, progress: bool = True, label: str = "Fitting") -> None:
        self._asked, self._progress, self._label = threads, progress, label
        self._bar: Any = None
        self._pool: ThreadPoolExecutor | None = None
        self._token: Token[Workers | None] | None = None
        self._steps, self._lock, self._blas_threads = 0, threading.Lock(), 1
        self._closed = self._one_factor = False

    def __enter__(self) -> "Workers":
        if outer := _CURRENT.get():
            return outer
        # Once it has freed a block this large, glibc stops handing each array's pages back to the system.
        np.empty(31 * 2**20, dtype=np.uint8)
        outside = _LIMIT.acquire()
        self.threads, self._began, self._token = self._asked or outside, time.monotonic(), _CURRENT.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._token is None:
            return
        _CURRENT.reset(self._token)
        self._closed = True
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        _LIMIT.release()
        if self._bar is not None:
            self._bar.close()

    def expect(self, flops: float, entries: int) -> None:
        """Plan for factors of so many entries, with so many flops that only BLAS can share out."""
        self._one_factor = entries > _MOST_ENTRIES_EACH
        if flops > _WORTH_THREADED_BLAS:
            self._blas_threads = self.threads
            _LIMIT.lend(self.threads)

    def tick(self) -> None:
        """Count one step of work."""
        with self._lock:
            self._steps += 1
            if self._bar is not None:
                self._bar.update()
            elif self._progress and time.monotonic() - self._began > _QUIET_SECONDS:
                from tqdm.auto import tqdm  # quick work does not pay for the import

                self._bar = tqdm(desc=self._label, initial=self._steps, unit=" steps", leave=False)

    def map_factorising(self, task: Callable[[_Item], _Result], items: Iterable[_Item], work: float) -> list[_Result]:
        """`map` for tasks that each make a factor.

        Very large ones take turns, and share the threads within. So does a last one that would run alone.
        """
        items = list(items)
        even = len(items) - (len(items) % self.threads == 1)
        return self.map(task, items[:even], 0.0 if self._one_factor else work) + self.map(task, items[even:], 0.0)

    def map(self, task: Callable[[_Item], _Result], items: Iterable[_Item], work: float) -> list[_Result]:
        """The task's result for each item, in order, where one task takes about `work` operations."""
        items = list(items)
        if self.threads == 1 or len(items) < 2 or not worth_a_thread(work) or getattr(_THREAD, "busy", False):
            return [task(item) for item in items if self._running()]
        queue, results = deque(enumerate(items)), dict[int, _Result]()

        def drain() -> None:
            _THREAD.busy = True
            try:
                while taken := _next(queue):
                    results[taken[0]] = task(taken[1])
            finally:
                queue.clear()  # a failure stops the other threads too
                _THREAD.busy = False

        self._pool = self._pool or ThreadPoolExecutor(self.threads - 1, initializer=_CURRENT.set, initargs=(self,))
        with self._single_blas():
            helpers = [self._pool.submit(drain) for _ in range(min(self.threads, len(items)) - 1)]
            drain()  # the caller works too, since waking a thread takes as long as a small task
            for helper in helpers:
                helper.result()
        return [results[place] for place in range(len(items))]

    @contextmanager
    def _single_blas(self) -> Iterator[None]:
        lent = self._blas_threads > 1
        if lent:
            _LIMIT.lend(1)
        try:
            yield
        finally:
            if lent:
                _LIMIT.lend(self._blas_threads)

    def _running(self) -> bool:
        """End a task that an interrupt has left behind."""
        if self._closed:
            raise CancelledError
        return True


def _next(queue: deque[_Item]) -> _Item | None:
    with suppress(IndexError):
        return queue.popleft()
    return None


_CURRENT: ContextVar[Workers | None] = ContextVar("workers", default=None)
_THREAD = threading.local()


def spread(task: Callable[[_Item], _Result], items: Iterable[_Item], work: float) -> list[_Result]:
    """`Workers.map` in the current context, or a plain loop outside any."""
    workers = _CURRENT.get()
    return workers.map(task, items, work) if workers else [task(item) for item in items]


def worth_a_thread(work: float) -> bool:
    """Whether a task of so many operations repays the waking of a thread."""
    return work >= _WORTH_A_THREAD


def together(first: Callable[[], Any], second: Callable[[], Any], work: float) -> list[Any]:
    """The results of two different tasks, of which the smaller takes about `work` operations."""
    return spread(call, (first, second), work)


def private(size: int, dtype: DTypeLike = float) -> NDArray[Any]:
    """Zeros for one thread to write to. NumPy packs small arrays into shared cache lines, which stalls both threads."""
    return np.zeros(size + 64, dtype)[32:-32]


def runs(rows: int, longest: int = _RUN) -> list[slice]:
    """Rows in equal runs that are short enough for the cache, and even in number if there are several."""
    count = 2 * -(-rows // (2 * longest)) if rows > longest else 1
    return [slice(rows * i // count, rows * (i + 1) // count) for i in range(count)]


def halves(task: Callable[[int, int], _Result], rows: int, work: float, middle: int | None = None) -> list[_Result]:
    """``task(first, stop)`` for all the rows at once or, if the work is worth two threads, for each half."""
    if rows < 2 or not worth_a_thread(work / 2):
        return [task(0, rows)]
    middle = rows // 2 if middle is None else middle
    return together(lambda: task(0, middle), lambda: task(middle, rows), work / 2)
