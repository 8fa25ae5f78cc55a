"""Merges the defaults of a connection and a stage into each job."""

import contextlib
import gc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from airflow_hpc_provider._core.model import text_limits
from airflow_hpc_provider._core.model.field_types import as_list
from airflow_hpc_provider._core.model.sizes import MOST_JOBS, MOST_PACKED
from airflow_hpc_provider._core.model.specs import PAYLOAD_FIELDS, JobSpec, ResourcesSpec
from airflow_hpc_provider._core.model.validation import validated
from airflow_hpc_provider.exceptions import InvalidStage

_LIST_FIELDS = ("setup", "inputs", "outputs", "after", "requirements")


def job_specs(jobs: object, *defaults: object, first: int = 0, limit: int = MOST_JOBS) -> list[JobSpec]:
    """Validate ``jobs`` on top of ``defaults``, of which the later outrank the earlier. ``first`` is an index."""
    if isinstance(jobs, str | bytes) or not isinstance(jobs, Sequence):
        raise InvalidStage(
            f"jobs must be a list of jobs, not {type(jobs).__name__}. Use job= for one job, and pass an "
            "upstream task's output itself, as a Jinja template would turn it into text."
        )
    require_stage_size(first + len(jobs), limit)
    base = merged_defaults(*defaults)
    shared = validated(ResourcesSpec, base.get("resources") or {}, "resources in job_defaults")
    specs, text = [], 0
    with without_collecting():
        for index, job in enumerate(jobs, first):
            fields = _layered(base, _mapping(job, f"Job {index}"))
            if "resources" not in job:
                fields["resources"] = shared
            title, params = f"Job {fields.get('name') or f'job_{index}'!r}", fields.get("params")
            # Validation would turn a number into text.
            if params and isinstance(params, Mapping) and not all(isinstance(key, str) for key in params):
                raise InvalidStage(f"{title} is invalid: params has a key that is not text. Name each one.")
            specs.append(validated(JobSpec, fields, title))
            text += text_limits.checked_size(specs[-1], title)
            text_limits.require_room(text)
    return specs


def merged_defaults(*defaults: object) -> dict[str, Any]:
    base: dict[str, Any] = {}
    for layer in defaults:
        base = _layered(base, _mapping({} if layer is None else layer, "job_defaults"))
    return base


def require_stage_size(count: int, limit: int = MOST_JOBS) -> None:
    if count > limit:
        packing = "" if limit > MOST_JOBS else f" With policy.pack and a shared folder, it can hold {MOST_PACKED:,}."
        raise InvalidStage(
            f"A stage holds at most {limit:,} jobs, and this one has {count:,} or more. Split it with .expand(), "
            f"or give each job more work.{packing}"
        )


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """So many new objects would set off a walk of all Airflow's, which takes longer than validating 10,000 jobs."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _mapping(value: object, what: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidStage(
            f'{what} must be a Job or a dict such as {{"command": "hostname"}}, not {type(value).__name__}.'
        )
    return value


def _layered(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    lists = {field: as_list(over[field]) for field in _LIST_FIELDS if field in over}
    merged = _merged(base, {**over, **lists})
    if any(over.get(field) is not None for field in PAYLOAD_FIELDS):
        for field in PAYLOAD_FIELDS:
            if field not in over:
                merged.pop(field, None)
    return merged


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        below = merged.get(key)
        if below is None:
            merged[key] = value
        elif isinstance(value, Mapping) and isinstance(below, Mapping):
            merged[key] = _merged(below, value)
        elif isinstance(value, list | tuple) and isinstance(below, list | tuple):
            merged[key] = [*below, *value]
        else:
            merged[key] = value
    return merged
