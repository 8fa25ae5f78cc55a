"""Picks the stages that ``airflow hpc results`` and ``logs`` are about."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from airflow_hpc_provider._core.staging.listing import StageFolder

ORIGIN = ("dag_id", "run_id", "task_id", "map_index", "stage_name")


def is_wanted(origin: Mapping[str, Any], args: Namespace) -> bool:
    is_named = args.stage in (None, origin.get("stage_name"), origin.get("stage_id"))
    return is_named and is_of_a_wanted_task(origin, args)


def is_of_a_wanted_task(origin: Mapping[str, Any], args: Namespace) -> bool:
    return all(getattr(args, key) in (None, origin.get(key)) for key in ORIGIN[:4])


def chosen(folders: list[StageFolder], args: Namespace) -> list[StageFolder]:
    """The newest first."""
    found = [each for each in folders if each.readable and is_wanted(each.origin, args)]
    return sorted(found, key=lambda each: -(each.changed_at or 0))
