"""All concurrency: independent jobs in threads, in processes or on a Dask cluster."""

import functools
import operator
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast
lazy import importlib.metadata
lazy import logging
lazy import uuid
lazy from concurrent.futures import BrokenExecutor, CancelledError

lazy import distributed
lazy import joblib

from plants.errors import InputError, require_integer

_CONNECT_TIMEOUT_SECONDS = 10
_SIGNAL_POLL_SECONDS = 0.05
_WORKER_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 1


def get_worker_count(workers: int | None) -> int:
    """Return `workers` or, if it is None, the number of cores that this process may use."""
    count = joblib.cpu_count() if workers is None else workers
    return require_integer("workers", count, at_least=1)


def run_jobs[Job, Result](
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    threads: bool = False,
) -> Iterator[tuple[int, Result]]:
    """Yield the index and result of each job, in order of completion.

    Parameters
    ----------
    function : callable
    jobs : sequence
    workers : int, optional
        The number of local workers. By default one for each core.
    scheduler : str, optional
        The address of a Dask scheduler, whose workers then run the jobs.
    threads : bool, default False
        Use local threads, which start at once and suit compiled code that releases the GIL.
        They are daemon threads, so Ctrl-C does not wait for a running job.
    """
    worker_count = min(get_worker_count(workers), len(jobs))
    run_indexed = functools.partial(_run_indexed_job, function)
    if not jobs or (scheduler is None and worker_count == 1):
        yield from map(run_indexed, enumerate(jobs))
    elif scheduler is None and threads:
        pending = deque(enumerate(jobs))
        wait_for_result = _start_threads(run_indexed, pending, worker_count)
        try:
            yield from (wait_for_result() for _ in jobs)
        finally:
            pending.clear()
    elif scheduler is None:
        # In a batch, a finished job would wait for the others and be lost with them.
        parallel = joblib.Parallel(
            worker_count, "loky", return_as="generator_unordered", batch_size=1
        )
        try:
            yield from parallel(map(joblib.delayed(run_indexed), enumerate(jobs)))
        except BrokenExecutor:
            raise InputError(
                f"One of {worker_count} worker processes was terminated, perhaps for lack of "
                "memory. Run it again with fewer `workers`."
            ) from None
    else:
        with _connect_cluster(scheduler) as client:
            yield from _run_on_cluster(client, run_indexed, list(enumerate(jobs)))


def map_in_threads[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job], *, workers: int | None = None
) -> list[Result]:
    """Return the result of each job, in the order of `jobs`."""
    results = dict(run_jobs(function, jobs, workers=workers, threads=True))
    return [results[index] for index in range(len(jobs))]


def run_in_background[Result](function: Callable[[], Result]) -> Callable[[], Result]:
    """Start `function` in a daemon thread, and return a function that waits for its result."""
    return functools.cache(_start_threads(operator.call, deque([function]), 1))


def _start_threads[Job, Result](
    function: Callable[[Job], Result], pending: deque[Job], thread_count: int
) -> Callable[[], Result]:
    """Run `pending` in daemon threads, and return a function that waits for the next result.

    ThreadPoolExecutor would delay the exit after Ctrl-C, and ThreadPool takes 2 ms to start.
    """
    finished: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def run_worker() -> None:
        with suppress(IndexError):  # no job is pending
            while True:
                job = pending.popleft()
                try:
                    finished.put((function(job), None))
                except BaseException as error:
                    finished.put((None, error))

    def wait_for_result() -> Result:
        while True:
            try:  # an untimed wait would miss a SIGINT that is delivered to another thread
                result, error = finished.get(timeout=_SIGNAL_POLL_SECONDS)
            except queue.Empty:
                continue
            if error is not None:
                raise error
            return cast(Result, result)

    for _ in range(thread_count):
        threading.Thread(target=run_worker, daemon=True).start()
    return wait_for_result


def _run_indexed_job[Job, Result](
    function: Callable[[Job], Result], indexed_job: tuple[int, Job]
) -> tuple[int, Result]:
    index, job = indexed_job
    return index, function(job)


@contextmanager
def _connect_cluster(address: str) -> Iterator[Any]:
    """Yield a Dask client whose workers all run this version of qcontrol."""
    try:
        create_client: Any = distributed.Client
    except ImportError:
        raise InputError('`scheduler` requires the dask extra: pip install ".[dask]"') from None
    # Dask logs a lost connection with tracebacks; the caller reports it in one line.
    logger = logging.getLogger("distributed.client")
    with ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL + 1)
        try:
            client = create_client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            stack.callback(_close_client, client)
            client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
            versions = client.run(importlib.metadata.version, "qcontrol", on_error="return")
        except (OSError, ValueError) as error:
            raise InputError(
                "`scheduler` must be the tcp://HOST:PORT of a running Dask scheduler with workers; "
                f"got {address!r} ({error})."
            ) from None
        expected_version = importlib.metadata.version("qcontrol")
        for worker, version in versions.items():
            if version != expected_version:
                raise InputError(
                    f"Every Dask worker must have qcontrol {expected_version}; {worker} has "
                    f"{version if isinstance(version, str) else 'none'}."
                )
        yield client


def _close_client(client: Any) -> None:
    with suppress(OSError):  # the scheduler may be unreachable
        client.close(timeout=_CONNECT_TIMEOUT_SECONDS)


def _run_on_cluster[Job, Result](
    client: Any, function: Callable[[Job], Result], jobs: list[Job]
) -> Iterator[Result]:
    finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
    futures = client.map(function, jobs, key=f"qcontrol-{uuid.uuid4().hex}", pure=False)
    for future in futures:
        future.add_done_callback(finished.put)
    for _ in futures:
        try:
            future = _wait_for_future(client, finished)
            if future.status != "error":
                result = future.result(timeout=_WORKER_TIMEOUT_SECONDS)
            elif isinstance(error := future.exception(), distributed.KilledWorker):
                raise InputError("A job terminated each Dask worker that ran it. Check their logs.")
        except OSError, CancelledError:
            raise InputError(
                "The Dask cluster lost its scheduler or all of its workers. Restart it, and run "
                "this again."
            ) from None
        if future.status == "error":
            raise error
        yield result


def _wait_for_future(client: Any, finished: queue.SimpleQueue[Any]) -> Any:
    """Return the next finished future. Raise `OSError` if the scheduler or every worker is lost."""
    deadline = time.monotonic() + _WORKER_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(queue.Empty):
            return finished.get(timeout=_POLL_SECONDS)
        if client.status == "running" and client.nthreads(
            callback_timeout=_CONNECT_TIMEOUT_SECONDS
        ):
            deadline = time.monotonic() + _WORKER_TIMEOUT_SECONDS
    raise TimeoutError
