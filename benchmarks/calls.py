"""Short function calls, packed, beside Dask, Parsl and a `multiprocessing.Pool` on the same cores."""

import inspect
import os

from benchmarks import called, packages
from benchmarks.arena import ToolFailed, arena, in_own_network
from benchmarks.batches import seconds_of
from benchmarks.mapped import CONFIG
from benchmarks.tables import judged, table
from tests.rigs.airflow import AirflowRig

_CORES = len(os.sched_getaffinity(0))
# The function, how often it is called, the peers, and the most that ours may take of the faster one's time.
_WORK = (
    ("trivial", 5000, ("dask", "parsl"), 1),
    ("trivial", 15_000, ("dask", "parsl"), 1),
    ("trivial", 50_000, ("dask", "parsl"), 0.5),
    ("numeric", 2000, ("pool",), 1.25),
)
_DAG = """
from airflow.sdk import DAG, task

{source}

with DAG("calls"):
    settings = {{"policy": {{"pack": {{"cpus": {cores}}}}}, "job_defaults": {{"python": {python!r}}}}}
    task.slurm(conn_id="cluster", **settings)(trivial).batch(n=list(range(5000)))
"""


def calls():
    rows, python = [], str(packages.peers_python())
    with arena() as place, place.tool("provider") as call:
        site = place.sites["loopback"]
        call("calls", site, "trivial", 1, _CORES, python)
        for name, count, peers, most in _WORK:
            theirs = {each: in_own_network("with_pools", each, name, count, _CORES) for each in peers}
            ours = call("calls", site, name, count, _CORES, python).seconds
            rows.append(_row(f"{count:,} {name} calls, by the hook", ours, theirs, most))
            if count == 5000:
                ours = _in_airflow(site, python)
                rows.append(_row(f"{count:,} {name} calls, by `.batch()` in Airflow", ours, theirs, most))
    return table([f"Seconds on {_CORES} slots", "Ours", "Dask", "Parsl", "`Pool`", "Ours ÷ the fastest"], *rows)


def _in_airflow(site, python):
    with AirflowRig(connections={"cluster": site}, config=CONFIG) as airflow:
        airflow.write_dag(
            "calls.py", _DAG.format(source=inspect.getsource(called.trivial), cores=_CORES, python=python)
        )
        seconds, run = seconds_of(airflow, "calls")
        if airflow.xcom(run, "trivial") != list(range(5000)):
            raise ToolFailed("The values of .batch() are wrong")
    return seconds


def _row(title, ours, theirs, most):
    cells = (f"{theirs[each]:.1f}" if theirs.get(each) else "-" for each in ("dask", "parsl", "pool"))
    best = min(filter(None, theirs.values()), default=None)
    return [title, f"{ours:.1f}", *cells, f"at most {most}: {judged(ours / best, most=most)}" if best else "-"]
