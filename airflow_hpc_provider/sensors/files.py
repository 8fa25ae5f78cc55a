"""The sensor for files on a cluster."""

import os
from collections.abc import Sequence
from typing import Any

from airflow_hpc_provider._airflow.connections import endpoint_of
from airflow_hpc_provider._core.registry import SCHEDULERS
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.base import BaseHpcHook
from airflow_hpc_provider.sensors.base import BaseHpcSensor


class ClusterFileSensor(BaseHpcSensor):
    """Waits until a file or folder exists on a connection's login node, and returns the list of matches.

    :param path: a path or a glob. A relative one starts from the home folder.
    """

    template_fields: Sequence[str] = ("conn_id", "path")
    _kind = "file"

    def __init__(self, *, conn_id: str, path: str | os.PathLike[str], **kwargs: Any) -> None:
        super().__init__(conn_id=conn_id, **kwargs)
        self.path = path

    def _make_hook(self) -> BaseHpcHook:
        endpoint_of(BaseHpcHook, str(self.conn_id))  # For its error, if there is none.
        kind = BaseHpcHook.get_connection(str(self.conn_id)).conn_type
        if kind != "ssh" and kind not in SCHEDULERS:
            raise InvalidStage(f"Connection {self.conn_id!r} is of type {kind!r}. Use a cluster's, or one of type ssh.")
        return BaseHpcHook._class_for("slurm" if kind == "ssh" else kind)(self.conn_id)

    def _subject(self) -> str:
        if not isinstance(self.path, str | os.PathLike):
            raise InvalidStage(f"The path must be one path or glob, not {type(self.path).__name__}.")
        return os.fspath(self.path)
