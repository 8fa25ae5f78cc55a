"""python -m tests.pipelines --seeds 1-200 [--scheduler slurm] [--show] [--keep]"""

import argparse
import contextlib
import os
import pprint
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.pipelines.generator import generate
from tests.pipelines.pipeline import CACHE_LIMITS, LIMITS

# One wrong value spreads to all that follows from it.
_SHOWN = 6


def seeds(text):
    """Such as 1-20,31."""
    ranges = [each.split("-") for each in text.split(",")]
    return [seed for ends in ranges for seed in range(int(ends[0]), int(ends[-1]) + 1)]


def slurm(stack):
    """The system's own, which any user may run."""
    from airflow_hpc_provider.testing import SlurmCluster

    cluster = stack.enter_context(SlurmCluster())
    cluster._folder.chmod(0o755)
    os.environ["SLURM_CONF"] = str(cluster._folder / "slurm.conf")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--seeds", type=seeds, default="1-20")
    parser.add_argument("--scheduler", choices=["local", "slurm"], default="local")
    parser.add_argument("--show", action="store_true", help="print each pipeline")
    parser.add_argument("--keep", action="store_true", help="leave the folders, with the product's log")
    arguments, failed, total = parser.parse_args(), [], Counter()
    with contextlib.ExitStack() as stack:
        # Not under TMPDIR, which the jobs' user may be unable to enter.
        place = {"prefix": "pipelines-", "dir": "/tmp"}
        folder = Path(
            tempfile.mkdtemp(**place) if arguments.keep else stack.enter_context(tempfile.TemporaryDirectory(**place))
        )
        # Importing Airflow reads these, and makes it log to the standard output.
        os.environ["AIRFLOW_HOME"] = str(folder / "airflow")
        os.environ["AIRFLOW__CORE__LOAD_EXAMPLES"] = "False"
        os.environ["AIRFLOW__CORE__DAGS_FOLDER"] = str(Path(__file__).with_name("dags.py"))
        report = stack.enter_context(os.fdopen(os.dup(1), "w", buffering=1))
        os.dup2(stack.enter_context((folder / "log").open("w")).fileno(), 1)
        from airflow_hpc_provider._core.model import fingerprint, links
        from tests.pipelines import trial, user

        for module, limits in ((links, LIMITS), (fingerprint, CACHE_LIMITS)):
            for name, value in limits.items():
                assert hasattr(module, name), name
                setattr(module, name, value)
        if arguments.scheduler == "slurm":
            slurm(stack)
        os.umask(0o022)
        python = user.become(folder)
        for seed in arguments.seeds:
            pipeline = generate(seed)
            if arguments.show:
                pprint.pprint([run.jobs for run in pipeline.runs], report, width=120)
            faults, tally = trial.play(pipeline, folder / str(seed), arguments.scheduler, python)
            how = ["paged" if pipeline.paged else "packed" if pipeline.packed else "plain", pipeline.way]
            print(f"Seed {seed} ({', '.join(how)}): {dict(tally)}", *faults[:_SHOWN], sep="\n  ", file=report)
            total += tally
            failed += [seed] * bool(faults)
        print(f"In all: {dict(total)}. Seeds with faults: {failed or 'none'}", file=report)
        if arguments.keep:
            print(f"The folders are in {folder}", file=report)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
