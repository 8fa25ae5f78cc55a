"""The kinds of stage in `stages-1.0`, and how such a sample is saved and put back.

A site is one folder, which is also the jobs' home. Each job adds its name to the file `runs` there.
"""

import base64
import gzip
import io
import json
import re
import socket
import subprocess
import tarfile
import zlib
from pathlib import Path

from airflow_hpc_provider._core.model import sizes
from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.operators.local import LocalOperator
from airflow_hpc_provider.operators.slurm import SlurmOperator
from tests.compatibility.task import POLICY, context
from tests.rigs import apptainer

SAMPLES = Path(__file__).with_name("stages-1.0")
QUICK = {"min_poll_interval": 0.2, "grace_period": 4}
COUNT = 'echo "$HPC_JOB_NAME" >> ~/runs'
PACKED = {**POLICY, "pack": {"cpus": 2}}
LARGE = 30


def enter(site, monkeypatch, slurm=None):
    site.mkdir(exist_ok=True)
    extra = {"work_dir": str(site / "work"), **QUICK}
    connection = {"conn_type": "local", "extra": {"cpus": 4, **extra}}
    if slurm:
        connection = slurm.connection(login_setup=f"PATH={apptainer.BIN}:$PATH", **extra)
    monkeypatch.setenv("AIRFLOW_CONN_STORED", json.dumps(connection))
    monkeypatch.setenv("HOME", str(site))
    monkeypatch.chdir(site)
    monkeypatch.setattr(sizes, "MOST_LISTED", 20)


def runs(site):
    return sorted((site / "runs").read_text().split())


def context_in(run_id, operator, store, try_number=1):
    made = context(operator, store, try_number)
    made["ti"].run_id = run_id
    return made


def squares():
    """The first attempt at the job of 7 fails."""
    for x in range(LARGE):
        command = f'{COUNT}; [ {x}$HPC_ATTEMPT != 71 ]; echo {x * x} > "$HPC_OBJECTIVES"; echo "said {x}" | tee out.txt'
        yield {"name": f"x{x}", "command": command, "outputs": ["out.txt"]}


def large(**arguments):
    return LocalOperator(task_id="stage", conn_id="stored", jobs_from=squares, policy=PACKED, **arguments)


def reusing(*, with_child, **arguments):
    """The child takes a file that its parent has not listed, and its first attempt fails."""
    jobs = [
        {"name": "alone", "command": f'{COUNT}; echo 1 > "$HPC_OBJECTIVES"; echo "[2]" > out.json; echo said',
         "outputs": [{"path": "out.json", "format": "json"}]},
        {"name": "parent", "command": f"{COUNT}; echo 21 > half"},
        {"name": "child", "command": f'{COUNT}; [ $HPC_ATTEMPT = 2 ]; echo $((2 * $(cat half))) > "$HPC_OBJECTIVES"',
         "inputs": [{"job": "parent", "source": "half"}]},
    ]  # fmt: skip
    return LocalOperator(
        task_id="stage",
        conn_id="stored",
        jobs=jobs[: 2 + with_child],
        policy=POLICY,
        reuse_completed="any_run",
        **arguments,
    )


def contained(site, **arguments):
    """The second job waits in a partition that is down."""
    jobs = [
        {
            "name": name,
            "command": f'ls /in-container; echo {value} > "$HPC_OBJECTIVES"',
            "env": apptainer.ENV,
            "resources": {"image": str(site / "tiny.sif"), "queue": queue},
        }
        for name, value, queue in (("done", 1, "batch"), ("live", 2, "down"))
    ]
    return SlurmOperator(task_id="stage", conn_id="stored", jobs=jobs, policy=POLICY, **arguments)


def hook_at(site):
    return LocalHook("stored", site / "ledgers")


def save(site, target, **stored):
    """Output files keep their times to the nanosecond, which reuse goes by."""
    places = {str(site): "/SITE", f'"{socket.gethostname()}"': '"localhost"'}
    target.mkdir(parents=True)
    (target / "stored.json").write_bytes(_replaced(json.dumps(stored, indent=1).encode(), places) + b"\n")
    with tarfile.open(target / "files.tar.gz", "w:gz") as archive:
        for path in sorted(site.rglob("*")):
            if "__pycache__" in path.parts:
                continue
            member = archive.gettarinfo(path, path.relative_to(site).as_posix())
            content = _replaced(path.read_bytes(), places) if member.isfile() else b""
            member.uname, member.gname, member.size = "", "", len(content)
            member.linkname = _replaced(member.linkname.encode(), places).decode()
            member.pax_headers = {"mtime": "{}.{:09}".format(*divmod(path.lstat().st_mtime_ns, 10**9))}
            archive.addfile(member, io.BytesIO(content))


def put_back(site, name, samples=SAMPLES):
    places = {"/SITE": str(site), '"localhost"': f'"{socket.gethostname()}"'}
    unpack = ["tar", "--no-same-owner", "--warning=no-timestamp", "-xzf", samples / name / "files.tar.gz"]
    subprocess.run(unpack, cwd=site, check=True)
    for path in list(site.rglob("*")):
        if path.is_symlink():
            target = _replaced(bytes(path.readlink()), places).decode()
            path.unlink()
            path.symlink_to(target)
        elif path.is_file() and (content := _replaced(path.read_bytes(), places)) != path.read_bytes():
            path.write_bytes(content)
    return json.loads(_replaced((samples / name / "stored.json").read_bytes(), places))


def _replaced(content, places):
    """Also inside a gzip file, and in the packed values of a state store."""

    def repacked(match):
        text = _replaced(zlib.decompress(base64.b64decode(match[0])), places)
        return base64.b64encode(zlib.compress(text))

    if content.startswith(b"\x1f\x8b"):
        return gzip.compress(_replaced(gzip.decompress(content), places))
    for old, new in places.items():
        content = content.replace(old.encode(), new.encode())
    return re.sub(rb'(?<="packed": ")[^"]+', repacked, content)
