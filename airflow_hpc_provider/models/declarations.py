"""What users write in a DAG.

These are dicts, because Airflow finds upstream outputs and renders Jinja only inside plain containers.
They are validated after rendering, by the models in ``specs``.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack


# Any field may hold a template or an upstream output, so these tell an editor the names but not the types.
class _JobFields(TypedDict, total=False):
    name: Any
    job_id: Any
    job_context: Any
    command: Any
    script: Any
    remote_script: Any
    args: Any
    function: Any
    params: Any
    serializer: Any
    env: Any
    secrets: Any
    setup: Any
    inputs: Any
    outputs: Any
    working_dir: Any
    scratch: Any
    python: Any
    requirements: Any
    conda: Any
    source_dir: Any
    per_task: Any
    resources: Any
    after: Any


class _ResourcesFields(TypedDict, total=False):
    nodes: Any
    tasks_per_node: Any
    cpus: Any
    gpus: Any
    memory: Any
    walltime: Any
    queue: Any
    account: Any
    image: Any
    options: Any


class _PolicyFields(TypedDict, total=False):
    max_concurrent: Any
    retry_max: Any
    retry_on: Any
    max_memory: Any
    max_walltime: Any
    timeout_sec: Any
    stall_timeout: Any
    max_core_hours: Any
    poll_interval: Any
    min_success_ratio: Any
    fail_fast: Any
    cleanup: Any
    continue_on: Any
    max_slices: Any
    warn_before: Any
    pack: Any
    max_allocations: Any
    idle_timeout: Any


class Job(dict[str, Any]):
    """One job: a ``command``, ``script``, ``remote_script`` or ``function``, and what it needs to run."""

    def __init__(self, base: Mapping[str, Any] | None = None, /, **fields: Unpack[_JobFields]) -> None:
        super().__init__(base or {}, **fields)


class Resources(dict[str, Any]):
    """What a job asks of the scheduler. Whatever is unset is left to the site's default."""

    def __init__(self, base: Mapping[str, Any] | None = None, /, **fields: Unpack[_ResourcesFields]) -> None:
        super().__init__(base or {}, **fields)


class Policy(dict[str, Any]):
    """How a stage is run: its concurrency, its retries, and how many jobs must complete."""

    def __init__(self, base: Mapping[str, Any] | None = None, /, **fields: Unpack[_PolicyFields]) -> None:
        super().__init__(base or {}, **fields)


@dataclass(frozen=True)
class Prune:
    """For ``propose`` to return among its jobs: stop the job of this name, which is no failure."""

    name: str
