"""One question of ``airflow hpc check`` to a login node."""

from collections.abc import Callable
from typing import NamedTuple

from airflow_hpc_provider._core.schedulers.inspection import Finding
from airflow_hpc_provider._core.transports.base import Reply


class Probe(NamedTuple):
    command: str
    read: Callable[[Reply], Finding]
