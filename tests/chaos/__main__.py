"""Runs stages on a real Slurm under a real Airflow, with random faults, and counts what went wrong."""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

import airflow_hpc_provider
from tests.chaos.campaign import run_campaign
from tests.rigs.busy_airflow import BusyAirflow
from tests.rigs.slurm import SlurmRig

_GUARD = '[ "$hpc_owner" = "$hpc_id" ] || exit 0\n'


def unguarded_copy(folder):
    """A folder for PYTHONPATH, with a copy of the package whose jobs run whoever owns their token."""
    package = Path(airflow_hpc_provider.__file__).parent
    wrapper = shutil.copytree(package, folder / package.name) / "_core" / "remote" / "wrapper.sh"
    if _GUARD not in wrapper.read_text():
        sys.exit(f"The guard is no longer this line of wrapper.sh: {_GUARD}")
    wrapper.write_text(wrapper.read_text().replace(_GUARD, ""))
    return str(folder)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--jobs", type=int, default=500, help="run at least this many (default: 500)")
    parser.add_argument("--faults", type=int, default=50, help="inject at least this many (default: 50)")
    parser.add_argument("--seed", type=int, default=1, help="decides the jobs and the faults (default: 1)")
    parser.add_argument("--without-guard", action="store_true", help="let twins run, to see duplicates counted")
    options = parser.parse_args()

    began, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"Working in {folder}, which is kept if anything goes wrong.", flush=True)
    env = {"PYTHONPATH": unguarded_copy(folder / "unguarded")} if options.without_guard else {}
    with SlurmRig() as slurm, BusyAirflow(folder, env=env, sweeps=True) as airflow:
        tally = run_campaign(
            airflow,
            slurm,
            folder,
            jobs=options.jobs,
            faults=options.faults,
            seed=options.seed,
            report=lambda so_far: print(so_far, flush=True),
        )
    print("", tally.table(), *tally.findings, sep="\n")
    print(f"\nSlurm {slurm.release}, seed {options.seed}, {time.monotonic() - began:.0f} s. {tally}")
    if not tally.findings:
        shutil.rmtree(folder)
    return 1 if tally.findings else 0


if __name__ == "__main__":
    sys.exit(main())
