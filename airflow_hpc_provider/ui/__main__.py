"""Starts a throwaway Airflow on loopback, with example DAGs and a cluster to run them on."""

import argparse
import contextlib
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from airflow_hpc_provider.demo.site import demo_site
from airflow_hpc_provider.testing._airflow import ThrowawayAirflow

_CHECKOUT_EXAMPLES = Path(__file__).parents[2] / "dags_examples"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m airflow_hpc_provider.ui", description=__doc__)
    parser.add_argument(
        "--dags",
        type=Path,
        default=_CHECKOUT_EXAMPLES,
        metavar="FOLDER",
        help="DAGs to copy in (default: the examples)",
    )
    parser.add_argument("--port", type=int, help="default: a free one")
    options = parser.parse_args()
    if not options.dags.is_dir():
        parser.error(f"{options.dags} is not a folder. Name one that holds DAG files with --dags.")
    if options.port is not None and not 0 < options.port < 65536:
        parser.error("--port must be from 1 to 65535.")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            _serve(options.dags, options.port)
    except RuntimeError as error:
        sys.exit(str(error))


def _serve(source: Path, port: int | None) -> None:
    print("Starting a cluster and Airflow...", flush=True)
    with demo_site() as site, tempfile.TemporaryDirectory(prefix="dags-") as dags:
        _copy(source, Path(dags), site.adapt)
        with ThrowawayAirflow(dags, connections={"cluster": site.connection}, port=port) as airflow:
            print(
                f"\n  Address:  {airflow.url}/\n  Login:    {airflow.username}\n  Password: {airflow.password}\n"
                f'  Cluster:  {site.description}, as connection "cluster"\n\n'
                "Trigger a DAG, select its HPC task, and open the HPC tab. Ctrl-C stops and removes everything.",
                flush=True,
            )
            while True:
                airflow.check()
                time.sleep(1)


def _copy(source: Path, target: Path, adapt: Callable[[str], str]) -> None:
    shutil.copytree(source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__", ".git", ".venv"))
    for file in target.rglob("*.py"):
        with contextlib.suppress(UnicodeDecodeError):
            file.write_text(adapt(file.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
