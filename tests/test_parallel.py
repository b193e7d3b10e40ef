import os
import time

import dask
import distributed
import pytest

from qcontrol import InputError, parallel
from qcontrol.parallel import map_in_threads, run_jobs


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """One in-process worker with one thread."""
    monkeypatch.setattr(parallel, "_POLL_SECONDS", 0.05)
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "1s"}),
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            processes=False,
            protocol="tcp",
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path),
        ) as cluster,
    ):
        yield cluster


def test_map_in_threads_keeps_job_order():
    def sleep_and_return(seconds):
        time.sleep(seconds)
        return seconds

    assert map_in_threads(sleep_and_return, [0.05, 0, 0.02], workers=3) == [0.05, 0, 0.02]


def test_run_jobs_reports_terminated_local_worker():
    with pytest.raises(InputError, match="worker processes was terminated"):
        list(run_jobs(os._exit, [1, 1], workers=2))


def test_run_jobs_uses_cluster_with_one_thread(cluster):
    results = run_jobs(
        lambda _: distributed.get_worker().address, [0, 0], scheduler=cluster.scheduler_address
    )
    assert dict(results) == dict.fromkeys([0, 1], cluster.workers[0].address)


def test_run_jobs_raises_error_of_cluster_job(cluster):
    with pytest.raises(FileNotFoundError):
        list(run_jobs(os.stat, ["missing"], scheduler=cluster.scheduler_address))


def test_run_jobs_rejects_worker_of_another_version(cluster, monkeypatch):
    monkeypatch.setattr(distributed.Client, "run", lambda *_, **__: {"worker": "0.0.1"})
    with pytest.raises(InputError, match=r"worker has 0\.0\.1"):
        list(run_jobs(abs, [1], scheduler=cluster.scheduler_address))


@pytest.mark.parametrize("lost", ["workers", "scheduler"])
def test_run_jobs_reports_lost_cluster_after_yielding_finished_jobs(cluster, monkeypatch, lost):
    results = run_jobs(time.sleep, [0.1] * 100, scheduler=cluster.scheduler_address)
    assert next(results)[1] is None
    monkeypatch.setattr(parallel, "_WORKER_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(parallel, "_CONNECT_TIMEOUT_SECONDS", 0.5)
    cluster.sync((cluster.workers[0] if lost == "workers" else cluster.scheduler).close)
    with pytest.raises(InputError, match="lost its scheduler or all of its workers"):
        list(results)
