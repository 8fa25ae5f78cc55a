"""200 calls of a function: by `.batch()` and `.expand()` in a real Airflow, and by submitit's `map_array`."""

import sys
import time
from datetime import datetime

from benchmarks.arena import ToolFailed, arena
from benchmarks.mapped import CONFIG
from benchmarks.tables import judged, table
from tests.rigs.airflow import AirflowRig

_CALLS = 200
_BATCH, _PACKED, _EXPAND = "`.batch()`", "`.batch()` with `pack`", "`.expand()`"
_DAGS = f"""
from airflow.sdk import DAG, task
from airflow_hpc_provider import Job, Policy


def same(n):
    return n


for name, policy in (("batch", None), ("packed", Policy(pack={{"cpus": 2}})), ("expand", None)):
    with DAG(name, max_active_tasks={_CALLS}):
        call = task.slurm(conn_id="cluster", policy=policy, job_defaults=Job(python={sys.executable!r}))(same)
        (call.expand if name == "expand" else call.batch)(n=list(range({_CALLS})))
"""


def batch():
    with arena(accounting=True) as place:
        site = place.sites["loopback"]
        with place.tool("with_submitit") as call:
            call("complete", site, 2)
            theirs, numbers = call("complete", site, _CALLS)
            _check("submitit", numbers)
        with AirflowRig(connections={"cluster": site}, config=CONFIG) as airflow:
            airflow.write_dag("calls.py", _DAGS)
            ways = {_BATCH: "batch", _PACKED: "packed", _EXPAND: "expand"}
            times = {title: _seconds(airflow, dag_id) for title, dag_id in ways.items()}
    return table(
        [f"{_CALLS} calls", "Seconds", f"{_EXPAND} ÷ this, at least 10", "submitit ÷ this, at least 2"],
        ["submitit's `map_array` (no SSH, no Airflow)", f"{theirs:.1f}", "", ""],
        [_EXPAND, f"{times[_EXPAND]:.1f}", "", ""],
        *(
            [
                each,
                f"{times[each]:.1f}",
                judged(times[_EXPAND] / times[each], least=10),
                judged(theirs / times[each], least=2),
            ]
            for each in (_BATCH, _PACKED)
        ),
    )


def seconds_of(airflow, dag_id, conf=None):
    """From the trigger to the end of the last task; and the run."""
    airflow.wait_for_dag(dag_id)
    began, run = time.time(), airflow.trigger(dag_id, conf)
    if airflow.wait_for_run(run, 3600) != "success":
        raise ToolFailed(airflow.failures(run))
    return max(datetime.fromisoformat(task["end_date"]).timestamp() for task in airflow.tasks(run)) - began, run


def _seconds(airflow, dag_id):
    seconds, run = seconds_of(airflow, dag_id)
    if dag_id == "expand":
        _check(dag_id, [airflow.xcom(run, "same", "return_value", index) for index in range(_CALLS)])
    else:
        _check(dag_id, airflow.xcom(run, "same"))
    return seconds


def _check(title, numbers):
    if numbers != list(range(_CALLS)):
        raise ToolFailed(f"The values of {title} are wrong: {numbers}")
