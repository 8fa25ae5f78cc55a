"""The stages in `features-1`, which between them store all that has been added to ledger format 4 and its folders.

`python -m tests.compatibility.features FOLDER` saves them. Run it as root, directly under `unshare --uts`.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest
from airflow.sdk.exceptions import TaskDeferred

from airflow_hpc_provider import Prune
from airflow_hpc_provider._airflow.compat.encryption import get_fernet
from airflow_hpc_provider._airflow.state_store import TaskStore
from airflow_hpc_provider._core.engine.steps import orders
from airflow_hpc_provider.operators.local import LocalOperator
from tests.compatibility import stages
from tests.compatibility.record import VAULT
from tests.compatibility.record_sites import rename_host
from tests.compatibility.stages import COUNT
from tests.compatibility.task import POLICY, StateStore, context, first_event
from tests.environments.index import wheel
from tests.rigs.waiting import wait_for

SAMPLES = Path(__file__).with_name("features-1")
PYTHON = "/usr/bin/python3"


def enter(site, monkeypatch):
    """With the user's own files, which are not in the samples."""
    stages.enter(site, monkeypatch)
    extra = {"work_dir": str(site / "work"), "cpus": 4, "login_shell": False, "commands": {"python3": PYTHON}}
    monkeypatch.setenv("AIRFLOW_CONN_STORED", json.dumps({"conn_type": "local", "extra": extra | stages.QUICK}))
    monkeypatch.setenv("AIRFLOW_CONN_VAULT", json.dumps(VAULT))
    # uv builds an environment that holds no pip.
    monkeypatch.setenv("PATH", f"{os.defpath}:{Path(sys.executable).parent}")
    name, content = wheel("alpha", "1.0")
    (site / name).write_bytes(content)
    (site / "large.bin").write_bytes(bytes(3 * 1024**2))


def run(task_id, jobs, run_id="run", **arguments):
    operator = LocalOperator(task_id=task_id, conn_id="stored", jobs=jobs, policy=POLICY, deferrable=False, **arguments)
    return operator.execute(stages.context_in(run_id, operator, StateStore()))


def delivering(site, text="first", setting=("download_to", "publish_to")):
    return {
        "name": "delivering",
        "command": f"{COUNT}; echo said; echo {text} $(wc -c <large.bin) >out.txt; rm large.bin",
        "inputs": [str(site / "large.bin")],
        "outputs": [{"path": "out.txt", **{each: str(site / each) for each in setting}}],
        "secrets": {"TOKEN": "conn:vault.password"},
    }


def packaged(site):
    requirements = ["--no-index", str(next(site.glob("alpha-*.whl")))]
    command = "ls $VIRTUAL_ENV; cat $VIRTUAL_ENV/lib/*/site-packages/alpha/__init__.py"
    return {"name": "packaged", "command": command, "requirements": requirements, "python": PYTHON}


def thirds():
    import fractions

    return {(1, 2): fractions.Fraction(1, 3)}


def propose(progress):
    """Prunes one job of three, and then gathers from the only one that has completed."""
    resources = {"walltime": "1m"}
    if not progress.params:
        commands = {
            "part_good": "echo 21 >value",
            "part_bad": "exit 3",
            "part_slow": """echo '{"loss": 9}' >>"$HPC_REPORTS"; sleep 50""",
        }
        return [
            {"name": name, "command": f"{COUNT}; {each}", "resources": resources} for name, each in commands.items()
        ]
    Path("reported").write_text(json.dumps(progress.reports))
    if progress.live or "joint" in progress.params:
        return [Prune(name) for name in progress.live if name == "part_slow" and name in progress.reports]
    command = f"""{COUNT}; echo '{{"step": 1}}' >>"$HPC_REPORTS"; sleep 1; cat */value >"$HPC_OBJECTIVES" """
    inputs = {"jobs": "part_*", "source": "value", "min_success_ratio": 0.3}
    return [
        {"name": "joint", "command": command, "inputs": inputs, "resources": resources},
        {"name": "unwanted", "command": COUNT, "after": "joint", "resources": resources},
    ]


def search(**arguments):
    policy = POLICY | {"max_core_hours": 1, "stall_timeout": 40, "min_success_ratio": 0.5}
    return LocalOperator(task_id="search", conn_id="stored", propose=propose, policy=policy, **arguments)


def square(x):
    return x * x


def packed(**arguments):
    jobs = [{"name": f"call_{x}", "function": square, "params": {"x": x}, "python": PYTHON} for x in range(3)]
    report = """echo '{"step": 1}' >>"$HPC_REPORTS\""""
    command = (
        f'{COUNT}; {report}; echo "said $HPC_ATTEMPT"; [ $HPC_ATTEMPT = 2 ]; echo 21 | tee half >"$HPC_OBJECTIVES"'
    )
    jobs.append({"name": "flaky", "command": command, "outputs": ["half"], "scratch": True})
    policy = POLICY | {"pack": {"cpus": 2}, "idle_timeout": 0, "poll_interval": 3}
    return LocalOperator(task_id="packed", conn_id="stored", jobs=jobs, policy=policy, **arguments)


def _ended(site):
    pickled = {"name": "pickled", "function": thirds, "serializer": "pickle", "python": PYTHON}
    return {"result": run("maker", [delivering(site), packaged(site), pickled], reuse_completed="any_task")}


def _deferred_until(make, is_ripe):
    store, event = StateStore(), None
    while True:
        operator = make()
        given = context(operator, store)
        with pytest.raises(TaskDeferred) as raised:
            operator.execute_complete(given, event) if event else operator.execute(given)
        if is_ripe(store["hpc.ledger"]):
            return store
        event = first_event(dict(zip(("classpath", "kwargs"), raised.value.trigger.serialize(), strict=True)))


def _packed(site):
    """Deferred, with a retry that was to avoid its node, and has ended unseen."""
    store = _deferred_until(packed, lambda ledger: any(each.get("avoid") for each in ledger["submissions"]))
    wait_for(lambda: list(site.glob(f"work/*/tokens/{store['hpc.ledger']['submissions'][-1]['token']}/ends/1")))
    return {"state_store": store}


def _searching(site):
    """Deferred, with a job that has ended unseen, and an order to stop the one after it."""
    store = _deferred_until(search, lambda ledger: ledger.get("quorums"))
    ledger = store["hpc.ledger"]
    wait_for(lambda: list(site.glob(f"work/*/tokens/{ledger['submissions'][-1]['token']}/ends/1")))
    order = orders.Order(id="1", action="stop", names=["unwanted"], stage_id=ledger["stage_id"], try_number=1)
    orders.give(TaskStore(store, get_fernet), order)
    (site / "reported").unlink()
    return {"state_store": store}


if __name__ == "__main__":
    rename_host()
    target = Path(sys.argv[1]).absolute()
    for name, kind in {"ended": _ended, "searching": _searching, "packed": _packed}.items():
        with tempfile.TemporaryDirectory() as parent, pytest.MonkeyPatch.context() as patch:
            enter(place := Path(parent, "site"), patch)
            stored = kind(place)
            # The local queue writes its last lines a moment after its jobs.
            time.sleep(2)
            for own in (place / "large.bin", *place.glob("*.whl")):
                own.unlink()
            shutil.rmtree(place / ".cache", ignore_errors=True)
            stages.save(place, target / name, **stored)
