"""Starts the sweeper in each scheduler and triggerer. Every task's process imports this too, so it imports little."""

import threading
from typing import Any

from airflow_hpc_provider._airflow.compat.listeners import hookimpl, is_server

_stopping = threading.Event()


@hookimpl
def on_starting(component: Any) -> None:
    if is_server(component):
        # Here, and not in the thread: a worker that is forked during an import would inherit half a module.
        from airflow_hpc_provider._airflow.sweep.sweeper import Sweeper

        _stopping.clear()
        threading.Thread(
            target=Sweeper(component).run, args=[_stopping], name="airflow-hpc-sweeper", daemon=True
        ).start()


@hookimpl
def before_stopping(component: Any) -> None:
    if is_server(component):
        _stopping.set()
