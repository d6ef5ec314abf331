"""Executors for independent jobs: in-process, a local process pool, or a Dask cluster."""

import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from multiprocessing import active_children, get_context
from typing import Any, TypeAlias, TypeVar

from numba import config

from airtakt.core.errors import InputError

JobInput = TypeVar("JobInput")
Result = TypeVar("Result")
ProgressCallback: TypeAlias = Callable[[float, float], None]
"""Progress callback, called with the completed and the total amount of work."""

CPU_COUNT: int = config.NUMBA_DEFAULT_NUM_THREADS
"""Number of CPUs available to this process."""
CLUSTER_TIMEOUT_S = 30


def ignore_progress(completed: float, total: float) -> None:
    """Ignore a progress update. This is the default `ProgressCallback`."""


def create_executor(
    workers: int | None = None, scheduler: str | None = None
) -> AbstractContextManager[Executor]:
    """Return a pool of `workers` processes (None: one per CPU), or of the Dask cluster at `scheduler`.

    The context raises `InputError` for a malformed address and `ChildProcessError` if workers crash.
    """
    if scheduler:
        return _connect_cluster(scheduler)
    workers = workers or CPU_COUNT
    return nullcontext(_InProcessExecutor()) if workers == 1 else _start_process_pool(workers)


def run_jobs(
    pool: Executor,
    function: Callable[[JobInput], Result],
    jobs: Sequence[JobInput],
    report_progress: ProgressCallback = ignore_progress,
) -> list[Result]:
    """Map `function` over `jobs`. Results are in job order, independent of the worker count."""
    results = []
    for result in pool.map(function, jobs):
        results.append(result)
        report_progress(len(results), len(jobs))
    return results


class _InProcessExecutor(Executor):
    def map(self, fn: Callable[..., Result], *iterables: Iterable[Any], **_: Any) -> Iterator[Result]:
        """Apply `fn` lazily in the calling thread."""
        return map(fn, *iterables)


@contextmanager
def _start_process_pool(count: int) -> Iterator[Executor]:
    existing_children = set(active_children())
    # Spawn, because a forked child inherits gRPC's and torch's threads in a broken state.
    pool = ProcessPoolExecutor(count, get_context("spawn"), signal.signal, (signal.SIGINT, signal.SIG_IGN))
    try:
        yield pool
    except BrokenExecutor as error:
        raise ChildProcessError("a worker died, possibly out of memory; decrease --workers") from error
    finally:
        for worker in set(active_children()) - existing_children:  # Do not wait for jobs after SIGINT.
            worker.terminate()
        pool.shutdown(cancel_futures=True)


@contextmanager
def _connect_cluster(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise InputError("a scheduler needs Dask; in the checkout, run pip install '.[cluster]'") from None

    try:
        client = Client(address, set_as_default=False, timeout=CLUSTER_TIMEOUT_S)
    except ValueError as error:
        raise InputError(f"the scheduler's address is {address!r}; give it as tcp://HOST:PORT") from error
    with client:
        client.wait_for_workers(1, CLUSTER_TIMEOUT_S)
        try:
            yield client.get_executor(pure=False)
        except KilledWorker as error:
            raise ChildProcessError(f"every worker that ran a job crashed: {error}") from error
