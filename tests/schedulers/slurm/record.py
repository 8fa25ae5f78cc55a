"""`python -m tests.schedulers.slurm.record RELEASE...` saves what each real Slurm says, for test_replies.py."""

import getpass
import json
import socket
import subprocess
import sys
from pathlib import Path

from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.batch.terms import Ticket
from airflow_hpc_provider._core.schedulers.slurm.dialect import SlurmDialect
from tests.rigs.slurm import SlurmRig
from tests.rigs.waiting import wait_for

FOLDER = Path(__file__).with_name("replies")
DIALECT = SlurmDialect(Endpoint())
# In the order of their tokens: the script, and sbatch's options.
JOBS = [
    ("true", "--job-name=a|b"),
    ("exit 3", "--comment=mine"),
    ("kill -SEGV $$", "--time=5"),
    ("true", "--partition=down"),
    ("sleep 600", "--array=1-4%1"),
    ("sleep 600", "--job-name=doomed"),
]


def ticket(token, native_id):
    return Ticket(
        Submission(token=token, slots={0}, attempt=1, try_number=1, submitted_at=0, native_id=native_id), "", ""
    )


def record(rig):
    def ask(command):
        done = subprocess.run(["bash", "-c", command], env=rig.env, cwd=rig.folder, capture_output=True, text=True)
        return {"code": done.returncode, "out": done.stdout, "err": done.stderr}

    ids = {}
    for number, (text, option) in enumerate(JOBS):
        script = rig.folder / f"tokens/{number:016}/launch.sh"
        script.parent.mkdir(parents=True)
        script.write_text(f"#!/bin/sh\n{text}\n")
        ids[f"{number:016}"] = rig.run("sbatch", "--parsable", option, script).strip()
    wait_for(lambda: [job.state for job in rig.live_jobs()].count("RUNNING") == 2 and len(rig.live_jobs()) == 6)
    rig.run("scancel", "--name=doomed")
    wait_for(lambda: len(rig.live_jobs()) == 5 and "CANCELLED" in rig.run("sacct", "-nXPoState"))
    tickets = [ticket(*each) for each in ids.items()]
    said = {"ids": ids, "squeue": ask(DIALECT.queue(tickets).command), "sacct": ask(DIALECT.history(tickets).command)}
    for name, options in {"partition": "-p nowhere", "array": "-a 0-5000", "time": "-t 9-0"}.items():
        said[name] = ask(f"sbatch {options} --wrap=true")
    for on in ("association", "qos", "group"):
        rig.cap_submissions(7, on)
        said[on], said[f"caps of {on}"] = (
            ask("sbatch -a 1-3 --wrap=true"),
            ask(DIALECT.site.caps(tickets[0], "").command),
        )
        rig.lift_cap()
    text = json.dumps(said, indent=1).replace(str(rig.folder), "/work_dir").replace(socket.gethostname(), "login")
    return text.replace(getpass.getuser(), "user") + "\n"


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for release in sys.argv[1:]:
        with SlurmRig(release=release, accounting=True) as cluster:
            (FOLDER / f"{release}.json").write_text(record(cluster))
