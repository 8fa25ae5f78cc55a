"""Runs the example stage through a real Airflow, in a home of its own, and prints the results."""

import argparse
import sys
from importlib import resources
from typing import Any

from tabulate import tabulate

from airflow_hpc_provider.demo.site import demo_site
from airflow_hpc_provider.testing._airflow import ThrowawayAirflow

_DAG = "example_stage"
_COLUMNS = {"name": "job", "native_id": "id", "status": "status", "attempts": "attempts", "objectives": "objective"}


def main() -> int:
    argparse.ArgumentParser(prog="python -m airflow_hpc_provider.demo", description=__doc__).parse_args()
    source = (resources.files("airflow_hpc_provider.demo") / f"{_DAG}.py.txt").read_text()
    with demo_site() as site:
        print(f"Scheduler: {site.description}\nStarting Airflow on SQLite...", flush=True)
        with ThrowawayAirflow(connections={"cluster": site.connection}, busy=False) as airflow:
            (airflow.dags_folder / f"{_DAG}.py").write_text(site.adapt(source))
            run = airflow.trigger(_DAG)
            print(f"Running {_DAG}: prepare, a stage of 20 jobs of which one fails once, reduce...", flush=True)
            if airflow.wait_for_run(run) != "success":
                print(airflow.failures(run), file=sys.stderr)
                return 1
            _show(airflow.xcom(run, "sweep"), airflow.xcom(run, "reduce"))
    return 0


def _show(result: dict[str, Any], reduced: dict[str, Any]) -> None:
    rows = [[job[key] for key in _COLUMNS] for job in result["job_statuses"]]
    print(f"\n{tabulate(rows, list(_COLUMNS.values()), disable_numparse=True)}")
    print(f"\nThe best job is {reduced['best']}, with the objective {reduced['value']}.")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
