"""A job whose digest changes is cancelled and run again at its task's next try, so these values are for good."""

import json

from airflow_hpc_provider.operators.local import LocalOperator
from tests.compatibility.task import StateStore, context


def scaled(x: float = 1, *, by=2) -> float:
    """Annotations and comments are not sent."""
    import math

    total: float = math.prod([x, by])  # a comment
    return f"{total:.1f}"


JOBS = {
    "command": {"command": "echo é"},
    "windows": {"command": "true\r\ntrue\r\n"},
    "script": {"script": "run.sh"},
    "function": {"function": scaled},
    "imported": {"function": "lib:main", "source_dir": "src", "python": "python3"},
    "python": {"function": scaled, "python": "/usr/bin/python3"},
    "inputs": {"command": "true", "inputs": ["run.sh", "src", {"text": "kept", "path": "in/a.txt"}]},
    "outputs": {"command": "touch a", "outputs": ["a", {"path": "*.json", "format": "json", "required": False}]},
    "env": {"command": "true", "env": {"B": 2, "A": "it's", "UNSET": None}},
    "setup": {"command": "true", "setup": ["export A=1", "true"]},
    "params": {"command": "true", "params": {"b": [1, 2.5, None], "a": {"é": True}}},
    "working_dir": {"command": "true", "working_dir": "own/folder"},
    "index": {"command": "echo $HPC_JOB_INDEX"},
    "index_in_setup": {"command": "true", "setup": "echo $HPC_JOB_INDEX"},
    "resources": {"command": "true", "resources": {"memory": "1GB", "walltime": "1h"}},
}
DIGESTS = {
    "command": "dc1231027009c122dbb9d1ba",
    "windows": "c9549d49f20c4a0aa443d212",
    "script": "8124bf0f11eb4e7192005471",
    "function": "6f61797bdf431612c50416bf",
    "imported": "07417886c56616ce3743b961",
    "python": "9065e365c80e70aa594e0eb7",
    "inputs": "fd326f2d92aa2a4b4fce61e8",
    "outputs": "2d23be4926e4ac05501355b1",
    "env": "eebd0b3ac5a14f42b572942b",
    "setup": "8dfd74b5f321fd39ddca1352",
    "params": "659405e741f0f1eec39388bd",
    "working_dir": "f0d2d9fa8bf95a1590dcfa36",
    "index": "24cd3b40319e66be27ea14d3",
    "index_in_setup": "ddd2d23a94c4cd30dda88cab",
    "resources": "9a31770f062721d09ad1a5ae",
}


def test_digests_are_those_of_the_first_release(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AIRFLOW_CONN_HERE", json.dumps({"conn_type": "local", "extra": {"work_dir": f"{tmp_path}/w"}}))
    (tmp_path / "run.sh").write_text("#!/bin/sh\n#SBATCH --time=5\ntrue\n")
    (tmp_path / "src").mkdir()
    (tmp_path / "src/lib.py").write_text("def main():\n    pass\n")
    jobs = [{"name": name, **job} for name, job in JOBS.items()]
    operator, store = LocalOperator(task_id="t", conn_id="here", jobs=jobs, deferrable=False), StateStore()
    operator.execute(context(operator, store))
    assert {job["name"]: job["digest"] for job in store.manifest()} == DIGESTS
