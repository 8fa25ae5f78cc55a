"""What an environment that is already built adds to a task."""

import json
import os
import statistics
import subprocess
import sys
import time
from importlib import metadata

from airflow_hpc_provider.hooks.slurm import SlurmHook
from benchmarks.tables import judged, table
from tests.rigs.slurm import SlurmRig


def environment():
    """Slurm starts a job at any time within a second or so, which would hide it. So the two parts are timed apart."""
    wanted, parts = f"pandas=={metadata.version('pandas')}", {"with": [], "without": []}
    with SlurmRig(wrapped=False) as cluster:
        wheels = cluster.folder / "wheels"
        subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", "--dest", wheels, wanted], check=True)
        os.environ["AIRFLOW_CONN_BENCHMARK"] = json.dumps(cluster.connection())
        asked = {
            "with": {"requirements": ["--no-index", f"-f {wheels}", wanted], "python": sys.executable},
            "without": {},
        }
        for name in [*parts] * 6:
            hook, began = SlurmHook("benchmark", cluster.folder / "ledgers"), time.perf_counter()
            stage = hook.submit_stage("environment", [{"command": "true", **asked[name]}])
            submitting = time.perf_counter() - began
            (job,) = hook.as_completed(stage)
            if job.status != "completed":
                raise RuntimeError(job)
            parts[name].append((submitting, job.metrics["run_seconds"]))
            hook._close()
    own, plain = ([statistics.median(each) for each in zip(*runs[1:], strict=True)] for runs in parts.values())
    return table(
        ["Seconds, median of five", "With it", "With none", "Difference, at most 1"],
        ["To submit", f"{own[0]:.2f}", f"{plain[0]:.2f}", ""],
        ["In the job", f"{own[1]:.2f}", f"{plain[1]:.2f}", ""],
        ["**Together**", f"{sum(own):.2f}", f"{sum(plain):.2f}", judged(sum(own) - sum(plain), most=1)],
    )
