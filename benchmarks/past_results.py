"""`airflow hpc results` over 1,000 stages, as a user runs it."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from airflow_hpc_provider.hooks.slurm import SlurmHook
from benchmarks.arena import ToolFailed, arena
from benchmarks.tables import judged, table

_STAGES, _JOBS = 1000, 10


def results():
    with arena() as place, tempfile.TemporaryDirectory() as home:
        os.environ["AIRFLOW_CONN_PAST"] = json.dumps(place.sites["loopback"])
        jobs = [{"command": f'echo {n} | tee out >"$HPC_OBJECTIVES"', "outputs": "out"} for n in range(_JOBS)]
        root = Path(SlurmHook("past", home).run_stage("past", jobs).results_location).parents[1]
        for number in range(1, _STAGES):
            shutil.copytree(root, f"{root}-{number}", symlinks=True, ignore=shutil.ignore_patterns("jobs", "revisions"))

        def seconds(site, work_dir, count):
            connection = {**site, "extra": {**site["extra"], "work_dir": str(work_dir)}}
            env = {**os.environ, "AIRFLOW_HOME": home, "AIRFLOW_CONN_PAST": json.dumps(connection)}
            command, began = [sys.executable, "-m", "airflow", "hpc", "results", "past"], time.monotonic()
            done = subprocess.run(command, env=env, capture_output=True, text=True)
            if done.returncode or done.stdout.count(" completed ") != count:
                raise ToolFailed(done.stdout[-1000:] + done.stderr[-3000:])
            return time.monotonic() - began

        cases = ((root / "none", 0), (root.parent, _STAGES * _JOBS))
        times = [
            [statistics.median(seconds(site, *case) for _ in range(3)) for case in cases]
            for site in place.sites.values()
        ]
    return table(
        ["Seconds for `airflow hpc results`", *place.sites],
        ["With no stages", *(f"{none:.2f}" for none, _ in times)],
        [f"With {_STAGES:,} stages of {_JOBS} jobs", *(f"{many:.2f}" for _, many in times)],
        ["**Beyond the command's start**, at most 3", *(judged(many - none, most=3) for none, many in times)],
    )
