"""Every scheduler's sensor, poking on a worker."""

import contextlib
import importlib
import json

import pytest
from airflow.sdk.exceptions import AirflowFailException, AirflowSensorTimeout, AirflowSkipException

from airflow_hpc_provider._core.registry import SCHEDULERS
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.sensors.files import ClusterFileSensor
from airflow_hpc_provider.sensors.slurm import SlurmJobSensor
from tests.conftest import QUICK
from tests.contract.suite import FAST, Trace
from tests.rigs.sites import site_of

UNKNOWN = "987654"


def sensor_class(scheduler):
    module = importlib.import_module(f"airflow_hpc_provider.sensors.{scheduler}")
    return getattr(module, f"{SCHEDULERS[scheduler].prefix}JobSensor")


def sense(kind, conn_id, **arguments):
    return kind(task_id="s", conn_id=conn_id, deferrable=False, poke_interval=0.2, **arguments).execute({})


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_sensor_waits_for_a_job_and_tells_how_it_ended(scheduler, request, make_hook, tmp_path):
    with site_of(scheduler, request) as (site, folder):
        hook, kind = make_hook(site.hook_class, site.connection(**QUICK)), sensor_class(scheduler)
        trace = Trace(folder / "trace")
        with contextlib.ExitStack() as stack:
            stack.callback(trace.go)
            stage = hook.submit_stage("s", [{"command": trace.wait}, {"command": "exit 3"}], FAST)
            good, bad = (job.native_id for job in hook.check_stage_status(stage).job_statuses)

            with pytest.raises(AirflowSensorTimeout):
                sense(kind, hook.conn_id, native_id=good, timeout=0)
        assert sense(kind, hook.conn_id, native_id=good) == {"native_id": good, "status": "completed"}
        with pytest.raises(AirflowFailException, match="exited with"):
            sense(kind, hook.conn_id, native_id=bad)
        impatient = make_hook(site.hook_class, site.connection(**QUICK | {"grace_period": 0.2}))
        with pytest.raises(AirflowFailException, match="is not known there"):
            sense(kind, impatient.conn_id, native_id=UNKNOWN)
        with pytest.raises(InvalidStage, match=r"is no job id.*Give native_id as"):
            sense(kind, hook.conn_id, native_id="1; touch pwned", soft_fail=True)

        if scheduler == "panda":
            task = site.grid.works()[0]["workload_id"]
            assert sense(kind, hook.conn_id, native_id=task)["status"] == "completed"
        if scheduler in ("bohrium", "panda"):
            with pytest.raises(InvalidStage, match="no file system"):
                sense(ClusterFileSensor, hook.conn_id, path="x")
        else:
            assert sense(ClusterFileSensor, hook.conn_id, path=f"{folder}/trace/g?") == [f"{folder}/trace/go"]


def test_an_array_that_slurm_has_forgotten_is_judged_by_its_history(accounted_slurm, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_SITE", json.dumps(accounted_slurm.connection(**QUICK)))
    command = ("sbatch", "--parsable", "--output=/dev/null", "--array=0-1", "--wrap", "exit $SLURM_ARRAY_TASK_ID")
    job = accounted_slurm.run(*command).strip()
    with pytest.raises(AirflowSkipException):
        sense(SlurmJobSensor, "site", native_id=int(job), soft_fail=True)

    with pytest.raises(InvalidStage, match="no job id"):
        sense(SlurmJobSensor, "site", native_id=2**64)

    accounted_slurm.forget_jobs()

    assert sense(SlurmJobSensor, "site", native_id=f"{job}_0")["status"] == "completed"
    with pytest.raises(AirflowFailException, match="exited with code 1"):
        sense(SlurmJobSensor, "site", native_id=job)


def test_a_path_is_only_ever_a_glob(monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW_CONN_SITE", json.dumps({"conn_type": "local", "extra": QUICK}))
    monkeypatch.setenv("HOME", str(tmp_path))
    names = ["a [1].txt", "b $(touch pwned) 'é\n.txt"]
    for name in names:
        (tmp_path / name).touch()
    paths = [str(tmp_path / name) for name in names]

    assert sense(ClusterFileSensor, "site", path="~/*.txt") == paths
    assert [sense(ClusterFileSensor, "site", path=name) for name in names] == [paths[:1], paths[1:]]
    with pytest.raises(AirflowSensorTimeout):
        sense(ClusterFileSensor, "site", path="$(touch pwned)", timeout=0)
    assert not (tmp_path / "pwned").exists()
    for wrong in ("", ["a", "b"]):
        with pytest.raises(InvalidStage, match="The path must be"):
            sense(ClusterFileSensor, "site", path=wrong)
