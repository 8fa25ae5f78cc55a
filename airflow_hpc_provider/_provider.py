"""What Airflow discovers about this provider. It is read at every start of Airflow, so it imports little."""

from typing import Any

from pydantic.fields import FieldInfo

from airflow_hpc_provider._core.model.site import Settings, Site, kind_of
from airflow_hpc_provider._core.model.units import show_size
from airflow_hpc_provider._core.registry import SCHEDULERS

_PACKAGE = "airflow_hpc_provider"
_EVERY_TYPE: tuple[type[Settings]] = (Site,)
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
    """Airflow's boxes for numbers and for JSON drop what they cannot read, and its check box saves false if left alone.

    So all is text but a switch that is off. A box with two types keeps valid JSON as that, and the rest as typed.
    """
    schema: dict[str, Any] = dict(info.json_schema_extra) if isinstance(info.json_schema_extra, dict) else {}
    kind, unit, default, types = kind_of(info), schema.pop("kind", None), info.default, ["string"]
    sentences = [info.description]
    if unit == "size":
        default = show_size(default)
    elif kind is float and unit is None:
        sentences.append("In seconds, or such as 10m, 2h or 1:30:00")
    elif default is True:
        default = "true"
    elif kind is bool:
        types = ["boolean"]
    elif kind is dict:
        types = ["object", "string"]
    elif schema.get("format") == "multiline":
        types = ["string", "array"]
    description = ". ".join(filter(None, [*sentences, default and f"Default {default}"]))
    name = schema.pop("name", None) or getattr(info.validation_alias, "choices", [key])[-1]
    return name, {"label": info.title, "description": description, "schema": {"type": [*types, "null"], **schema}}
