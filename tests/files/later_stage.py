"""Runs a stage that takes an earlier one's files as a task would, but with no Airflow to start."""

import uuid
from pathlib import Path

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.connections import storage_at
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration


def one(path, job=None):
    """As `output_file(earlier, ...)` is rendered."""
    return {"upstream": {"task": "earlier", "path": path, "job": job}}


def some(pattern="**", jobs="*"):
    return {"upstream": {"task": "earlier", "pattern": pattern, "jobs": jobs}}


def submit_after(result, hook, jobs, policy):
    """`result` is as XCom would have it."""
    stage_id, declaration = uuid.uuid4().hex, Declaration(jobs, None, policy, results_of=lambda _: {-1: result})
    portal.run(hook._stages.submit(stage_id, "later", declaration, storage_at(Path.cwd()), None))
    return stage_id


def run_after(result, hook, jobs, policy):
    stage_id = submit_after(result.model_dump(), hook, jobs, policy)
    return portal.run(hook._stages.get(stage_id, storage_at(Path.cwd())).run())
