"""What Airflow discovers about this provider. It is read at every start of Airflow, so it imports little."""

import importlib
import pkgutil
from typing import Any

_PACKAGE = "airflow_hpc_provider"


def get_provider_info() -> dict[str, Any]:
    # Each scheduler has a module here, with its connection's form.
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    forms = [module.FORM for module in modules if hasattr(module, "FORM")]
    return {
        "package-name": "airflow-hpc-provider",
        "name": "HPC",
        "description": "Jobs, and stages of thousands of jobs, on HPC schedulers",
        "connection-types": [
            {
                "connection-type": form.conn_type,
                "hook-name": form.title,
                "hook-class-name": f"{_PACKAGE}.hooks.{form.conn_type}.{form.prefix}Hook",
                "conn-fields": form.fields,
                "ui-field-behaviour": form.behaviour,
            }
            for form in forms
        ],
        "cli": [f"{_PACKAGE}.cli.definition.commands"],
        "task-decorators": [
            {
                "name": form.conn_type,
                "class-name": f"{_PACKAGE}.decorators.{form.conn_type}.{form.conn_type}_task",
            }
            for form in forms
        ],
    }
