"""What a job has left, and its outputs, for those who may read the task's XComs."""

import glob
import posixpath
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Response

from airflow_hpc_provider._airflow.compat.web import may_read_xcoms
from airflow_hpc_provider._airflow.display import summary
from airflow_hpc_provider._core.engine.backends import collecting
from airflow_hpc_provider._core.engine.views import report
from airflow_hpc_provider._core.model import hosts, whereabouts
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import JobFiles
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.model.specs import OutputSpec
from airflow_hpc_provider._core.model.units import show_size
from airflow_hpc_provider._core.staging.files import Read, RemoteFiles
from airflow_hpc_provider._core.staging.text import Unusable, as_log, as_text
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.models.results import JobStatus
from airflow_hpc_provider.ui.parameters import Name, Slot
from airflow_hpc_provider.ui.stage_reader import StageReader
from airflow_hpc_provider.ui.task_address import PREFIX, Task

LARGEST, _MOST_LISTED = 10 * 1024**2, 1000
_IMAGES = {
    ".gif": "image/gif",
    ".jpeg": "image/jpeg",
    ".jpg": "image/jpeg",
    ".png": "image/png",
    ".svg": "image/svg+xml",
    ".webp": "image/webp",
}
# In an <img> no script of an SVG runs. These two keep it so for whoever opens its address.
_INERT = {"Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"}
_SAVED = "attachment; filename*=UTF-8''"

router = APIRouter(prefix=PREFIX, dependencies=[may_read_xcoms])


@router.get("/job")
def job_details(task: Task, stage_id: str, slot: Slot, name: Name) -> dict[str, Any]:
    stage = StageReader(task, stage_id)
    with stage.or_by(stage.command("results", f"--name={glob.escape(name)}", "-o", "json")):
        stage.require(slot)
        result = stage.result_in(slot)
        status = result.status if result else _from_record(stage, _job_in(stage, slot))
        (details,) = summary.details_of([status])
        files = [
            {
                "path": path,
                "size": each["size"],
                "location": each["location"],
                "is_image": _image_type(path) is not None,
                "is_small": each["size"] <= LARGEST,
            }
            for path, each in list(status.files.items())[:_MOST_LISTED]
        ]
        whole = {"nodes": status.nodes, "native_id": status.native_id}
        return {"details": details | whole, "files": files, "file_count": len(status.files), "largest": LARGEST}


@router.get("/output")
def job_output(task: Task, stage_id: str, slot: Slot, name: Name, path: str) -> Response:
    """``path`` is only ever looked up among the job's outputs."""
    stage = StageReader(task, stage_id)
    with stage.or_by(stage.command("results", f"--name={glob.escape(name)}", "-o", "json")):
        stage.require(slot)
        job = _job_in(stage, slot)
        data, hidden = _content(stage, job, path)
        masked = _masked(stage, job, data, stage.mask(hidden)) if hidden else None
    saved_as = "masked-" * (masked is not None) + posixpath.basename(path)
    headers = {**_INERT, "Content-Disposition": _SAVED + quote(saved_as, safe=""), "Cache-Control": "no-store"}
    return Response(data if masked is None else masked, 200, headers, _image_type(path) or "application/octet-stream")


def _image_type(path: str) -> str | None:
    return _IMAGES.get(posixpath.splitext(path)[1].lower())


def _job_in(stage: StageReader, slot: int) -> FrozenJob:
    if (job := stage.run(stage.logs.job_in(slot))) is None:
        raise HTTPException(404, "The stage has no such job. Reload the page.")
    return job


def _from_record(stage: StageReader, job: FrozenJob) -> JobStatus:
    """What its latest attempt has recorded on the cluster, which a worker may not have read yet."""
    ledger, left, _ = stage.ledger, JobFiles(), stage.folder
    plain = tuple(OutputSpec.model_construct(path=each.path, temporary=each.temporary) for each in job.outputs)
    attempts = report.latest_attempts(ledger, {job.slot: replace(job, outputs=plain)})
    if attempts:
        mask = stage.mask_or_blindfold(ledger.hidden)
        left = stage.run(collecting.preview(stage.scheduler, ledger, attempts, mask)).get(job.slot) or left
    written = {path: each for path, each in left.written.items() if not path.endswith("/")}
    files, originals = whereabouts.described(written, ledger.conn_id, has_travelled=False)
    ran = {"run_seconds": left.ended_at - left.started_at} if left.started_at and left.ended_at else {}
    return JobStatus(
        job_id=report.job_id(ledger, job),
        status="unknown",
        return_code=left.return_code,
        stdout=left.stdout,
        stderr=left.stderr,
        objectives=left.objectives,
        work_dir=left.work_dir,
        nodes=list(hosts.expanded(left.nodes)),
        metrics=ran,
        files=files,
        originals=originals,
    )


def _content(stage: StageReader, job: FrozenJob, path: str) -> tuple[bytes, list[str]]:
    """With references to the secrets that it may hold.

    Airflow's copy of a result can be edited, so a file outside the stage folder must be in the job's own record.
    """
    result = stage.result_in(job.slot)
    status = result.status if result else _from_record(stage, job)
    if path not in status.files:
        raise HTTPException(404, f"Job {job.name!r} has no output {path!r}.")
    size, location = status.files[path]["size"], status.files[path]["location"]
    if size > LARGEST:
        raise HpcError(
            f"{path} has {show_size(size)}, and the limit here is {show_size(LARGEST)}. It is at {location}."
        )
    text, is_recoded = status.outputs.get(path), status.originals.get(path, {}).get("recoded")
    if isinstance(text, str) and not is_recoded and len(data := text.encode(errors="replace")) == size:
        return data, stage.ledger.hidden
    home = stage.home_of(job.slot)
    inside = f"{home.root}/"
    places = [each for each in _places(status, path) if not result or posixpath.normpath(each).startswith(inside)]
    if result and not places:
        places = _places(_from_record(stage, job), path)
    if not places:
        raise HpcError(
            f"{path} is not in the stage folder. " + (f"It is at {location}." if location else "It is gone.")
        )
    files, mtime_ns = RemoteFiles(stage.folder.transport), status.originals.get(path, {}).get("mtime_ns")
    for place, now in stage.run(files.stat(places)).items():
        if now.size == size and (mtime_ns is None or now.mtime_ns // 10**9 == mtime_ns // 10**9):
            found = stage.run(files.read([Read(place, size + 1)])).get(place)
            if found is not None and len(found) == size:
                return found, stage.hidden_in(home)
    elsewhere = f" Its copy is at {location}." if location and location not in places else ""
    raise HpcError(f"{path} has been changed or removed where the job wrote it.{elsewhere}")


def _places(status: JobStatus, path: str) -> list[str]:
    entries = (status.originals.get(path, {}), status.files.get(path, {}))
    return [each["location"] for each in entries if str(each.get("location")).startswith("/")]


def _masked(stage: StageReader, job: FrozenJob, data: bytes, mask: Mask) -> bytes | None:
    """None if it holds no secret."""
    for encoding in dict.fromkeys([*(each.encoding for each in job.outputs), stage.scheduler.site.encoding, None]):
        try:
            text = as_text(data, encoding)
        except Unusable:
            text = as_log(data, encoding)
        if mask.is_in(text):
            return str(mask.text(text)).encode(errors="replace")
    return None
