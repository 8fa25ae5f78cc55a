"""Makes the process of an ``airflow hpc`` command like that of Airflow's own commands."""

import argparse
import contextlib
import os
from collections.abc import Callable, Iterator

from airflow.configuration import conf
from airflow.providers_manager import ProvidersManager
from airflow.utils.cli import action_cli

_CONTEXT = "_AIRFLOW_PROCESS_CONTEXT"


@contextlib.contextmanager
def as_server() -> Iterator[None]:
    """Otherwise a hook would not see the connections in the database."""
    ProvidersManager().initialize_providers_configuration()
    before = os.environ.get(_CONTEXT)
    os.environ[_CONTEXT] = "server"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_CONTEXT]
        else:
            os.environ[_CONTEXT] = before


def audited(command: Callable[[argparse.Namespace], None]) -> Callable[[argparse.Namespace], None]:
    """Enters each call in Airflow's audit log."""
    logged: Callable[[argparse.Namespace], None] = action_cli(check_db=False)(command)
    return logged


def base_url() -> str:
    return conf.get("api", "base_url", fallback="")
