import os
import time

import distributed
import numpy as np
import pytest

import plants
import qcontrol
from qcontrol.parallel import run_jobs

CAR_OPTIONS = {"bins": [3, 6], "steps": 20_000, "seeds": 3, "episodes": 5}
INVENTORY_OPTIONS = {"bins": [2, "auto"], "steps": 50_000, "seeds": 2, "demand": "poisson:2"}
ABLATION_OPTIONS = {"agents": ["q"], "episodes": 3, "seeds": 2}


def format_results(study):
    return study.to_pandas().drop(columns="seconds").to_csv()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=str(tmp_path_factory.mktemp("dask")),
    ) as local_cluster:
        yield local_cluster


def test_run_jobs_uses_both_workers_on_cluster(cluster):
    def get_process_id(_):
        time.sleep(0.05)
        return os.getpid()

    process_ids = dict(run_jobs(get_process_id, range(12), scheduler=cluster.scheduler_address))
    assert sorted(process_ids) == list(range(12))
    assert set(process_ids.values()) == {worker.pid for worker in cluster.workers.values()}


def test_study_matches_local_run_on_cluster(cluster):
    for run_study, plant, options in [
        (qcontrol.granularity, "inventory", INVENTORY_OPTIONS),
        (qcontrol.granularity, plants.MountainCar(), CAR_OPTIONS),
        (qcontrol.ablation, "grid-world", ABLATION_OPTIONS),
    ]:
        remote = run_study(plant, scheduler=cluster.scheduler_address, **options)
        assert format_results(remote) == format_results(run_study(plant, workers=1, **options))


def test_restock_matches_local_run_on_cluster(cluster):
    sales = np.random.default_rng(0).poisson([1, 2, 4], (60, 3))
    options = {"lead_time": 1, "holding": 1, "shortage": 9, "backtest": False}
    remote = qcontrol.restock(sales, scheduler=cluster.scheduler_address, **options)
    items = qcontrol.restock(sales, **options).to_dict()["items"]
    assert len(items) == 3 and remote.to_dict()["items"] == items


def test_run_jobs_rejects_invalid_scheduler_address():
    with pytest.raises(qcontrol.InputError, match=r"`scheduler` must be.*got 'nothing://"):
        list(run_jobs(abs, [1], scheduler="nothing://127.0.0.1"))
