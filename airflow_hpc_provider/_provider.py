"""What Airflow discovers about this provider. It is read at every start of Airflow, so it imports little."""

import typing
from typing import Any

from pydantic.fields import FieldInfo

from airflow_hpc_provider._core.model.site import Settings, Site
from airflow_hpc_provider._core.model.units import show_size
from airflow_hpc_provider._core.registry import SCHEDULERS

_PACKAGE = "airflow_hpc_provider"
_EVERY_TYPE: tuple[type[Settings]] = (Site,)
_KINDS = {bool: "boolean", int: "integer", float: "number", dict: "object"}
_SWEEP_INTERVAL = {
    "description": "Seconds between searches for jobs whose task has ended. 0 turns that off.",
    "version_added": None,
    "type": "float",
    "example": None,
    "default": "15",
}


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-hpc-provider",
        "name": "HPC",
        "description": "Jobs, and stages of thousands of jobs, on HPC schedulers",
        "connection-types": [
            {
                "connection-type": name,
                "hook-name": each.title,
                "hook-class-name": f"{_PACKAGE}.hooks.{name}.{each.prefix}Hook",
                "conn-fields": dict(
                    _form_field(key, info)
                    for model in (*each.settings, *_EVERY_TYPE)
                    for key, info in model.model_fields.items()
                    if info.title
                ),
                "ui-field-behaviour": each.behaviour,
            }
            for name, each in SCHEDULERS.items()
        ],
        "executors": [f"{_PACKAGE}.executors.local.LocalExecutor"],
        "cli": [f"{_PACKAGE}._airflow.cli.definition.commands"],
        "config": {"hpc": {"description": "Jobs on HPC schedulers.", "options": {"sweep_interval": _SWEEP_INTERVAL}}},
        "task-decorators": [
            {"name": name, "class-name": f"{_PACKAGE}.decorators.{name}.{name}_task"} for name in SCHEDULERS
        ],
    }


def _form_field(key: str, info: FieldInfo) -> tuple[str, dict[str, Any]]:
    schema: dict[str, Any] = dict(info.json_schema_extra) if isinstance(info.json_schema_extra, dict) else {}
    kind, default = _kind(info.annotation), info.default
    if schema.pop("kind", None) == "size":
        kind, default = "string", show_size(default)
    elif kind == "number":
        # A time. The form's box for numbers would drop the unit of "2h", and save two seconds.
        kind = "string"
    elif default is True:
        # Text, since a check box that is left alone would be saved as false.
        kind, default = "string", "true"
    description = f"{info.description}. Default {default}" if default else info.description
    name = getattr(info.validation_alias, "choices", [key])[-1]
    return name, {"label": info.title, "description": description, "schema": {"type": [kind, "null"], **schema}}


def _kind(annotation: Any) -> str:
    origin, inner = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    return _KINDS.get(origin) or (_kind(inner[0]) if inner else "string")
