"""A crowd of triggers on one event loop, as in a triggerer."""

import asyncio
import json

from airflow_hpc_provider._airflow.task.defer_race import OUR_EXECUTOR
from airflow_hpc_provider.triggers.sensing import SensorTrigger
from tests.conftest import QUICK


def test_sensors_share_a_login_and_each_query_and_outlast_an_outage(slurm, monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW_CONN_SITE", json.dumps(slurm.connection(**QUICK | {"min_poll_interval": 1})))
    monkeypatch.setenv("AIRFLOW__CORE__EXECUTOR", OUR_EXECUTOR)
    job = slurm.run("sbatch", "--parsable", "--hold", "--output=/dev/null", "--array=1-50", "--wrap", "true").strip()
    slurm.run("scancel", job)
    (tmp_path / "there").touch()
    slurm.faults.fail("squeue", times=1)
    logins = slurm.logins()

    async def event(kind, subject):
        given = {"scheduler": "slurm", "conn_id": "site", "interval": 0.1, "since": 0, "startup": 0}
        return (await anext(SensorTrigger(kind=kind, subject=subject, **given).run())).payload

    async def crowd():
        jobs = [event("job", f"{job}_{element}") for element in range(1, 51)]
        return await asyncio.gather(*jobs, *(event("file", f"{tmp_path}/{'*' * n}") for n in range(3, 53)))

    events = asyncio.run(crowd())

    assert all(each["final"] and each["error"].endswith("was cancelled.") for each in events[:50])
    assert events[50:] == [{"value": [f"{tmp_path}/there"]}] * 50
    assert slurm.logins() - logins == 1
    assert len(slurm.faults.calls("squeue")) <= 3
