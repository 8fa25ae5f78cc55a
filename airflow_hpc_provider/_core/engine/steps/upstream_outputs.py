"""Finds, in an earlier task's results, the outputs that an ``output_file`` or ``output_files`` names."""

import fnmatch
import json
import posixpath
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from airflow_hpc_provider._core.engine.views import export
from airflow_hpc_provider._core.model import globs
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.site import Site
from airflow_hpc_provider._core.model.specs import UpstreamSpec
from airflow_hpc_provider._core.staging.destinations import job_folder
from airflow_hpc_provider._core.staging.relay import Relay
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, InvalidStage

#: Takes a task's id, and gives its results by map index.
ResultsOf = Callable[[str], Mapping[int, Mapping[str, Any]]]
_NAMED = 5


class Output(NamedTuple):
    """A file or, if it has no size, an empty folder."""

    #: Where it goes, and what it is called in messages.
    path: str
    title: str
    size: int | None
    #: Connections and locations, with the best first.
    places: tuple[tuple[str | None, str], ...] = ()
    mode: int | None = None
    mtime_ns: int | None = None
    #: Which run of which job wrote it.
    writer: object = None
    #: Its content, if it has no place and XCom has that.
    content: bytes | None = None
    #: The location to which it came back from its node, and where its time is not the job's.
    untimed: str | None = None
    #: Of its content, if that is known.
    digest: str | None = None


class UpstreamOutputs:
    def __init__(self, results_of: ResultsOf | None, relay: Relay) -> None:
        self._results_of, self._relay = results_of, relay
        #: By task, name and map index. Those of a stage that is too large for XCom stay JSON, which is smaller.
        self._jobs: dict[str, dict[str, dict[int, Mapping[str, Any] | bytes]]] = {}

    async def named_by(self, spec: UpstreamSpec, into: str | None) -> list[Output]:
        """``into`` is the input's own ``path``."""
        if spec.task not in self._jobs:
            self._jobs[spec.task] = await self._load(spec.task)
        return self._matches(spec, into or ".") if spec.path is None else self._one(spec, spec.path, into)

    def _matches(self, spec: UpstreamSpec, into: str) -> list[Output]:
        jobs = self._jobs[spec.task]
        names = [spec.jobs] if spec.jobs in jobs else [name for name in jobs if fnmatch.fnmatchcase(name, spec.jobs)]
        found = [
            _output(spec.task, job, path, into, "" if index < 0 else str(index), job_folder(job["name"]), path)
            for index, job in self._statuses(spec.task, names)
            if job["status"] == COMPLETED
            for path in _paths(job)
            if globs.covers(spec.pattern, path.rstrip("/"))
        ]
        if not found:
            raise InvalidStage(
                f"No completed job of task {spec.task!r} with a name like {spec.jobs!r} has an output that matches "
                f"{spec.pattern!r}. {self._hint(spec.task, names)}"
            )
        return found

    def _one(self, spec: UpstreamSpec, path: str, into: str | None) -> list[Output]:
        names = list(self._jobs[spec.task]) if spec.job is None else [spec.job]
        writers, failed = [], []
        for index, job in self._statuses(spec.task, names):
            if job["status"] != COMPLETED:
                failed.append(job)
            elif paths := [each for each in _paths(job) if path in (".", each) or each.startswith(f"{path}/")]:
                writers.append((index, job, paths))
        lead = f"The output {path!r} of task {spec.task!r} cannot be taken:"
        # Of several jobs, the one that failed may be the one that was meant.
        if failed:
            other = " If another job writes it, name that one with job=." if len(names) > 1 else ""
            raise InvalidStage(f"{lead} job {failed[0]['name']!r} did not complete.{other}")
        if not writers:
            which = "no job of it has that file" if spec.job is None else f"it has no job {spec.job!r} with that file"
            raise InvalidStage(f"{lead} {which}. {self._hint(spec.task, names)}")
        if writers[1:]:
            is_mapped = len({index for index, _, _ in writers}) > 1
            remedy = "Put both tasks in a mapped task group" if is_mapped else "Name one with job="
            raise InvalidStage(f"{lead} {len(writers):,} jobs have written one. {remedy}, or use output_files.")
        _, job, paths = writers[0]
        if into in (None, ".") and paths == [path]:
            into = posixpath.basename(path) if into else path
        return [_output(spec.task, job, each, into or path, posixpath.relpath(each, path)) for each in paths]

    def _statuses(self, task: str, names: list[str]) -> Iterator[tuple[int, Mapping[str, Any]]]:
        for name in names:
            for index, job in self._jobs[task].get(name, {}).items():
                yield index, json.loads(job) if isinstance(job, bytes) else job

    def _hint(self, task: str, names: list[str]) -> str:
        jobs = self._jobs[task]
        if not jobs.keys() & names:
            return f"Its jobs are: {_some(list(jobs))}."
        statuses = [job for _, job in self._statuses(task, names[:100])]
        if any(job["outputs"] and "files" not in job for job in statuses):
            return "It ran under an earlier release. Clear it, with reuse_completed=True to keep its jobs."
        paths = sorted({path for job in statuses if job["status"] == COMPLETED for path in job.get("files", ())})
        return f"Only outputs that are not temporary can be taken, which here is: {_some(paths)}."

    async def _load(self, task: str) -> dict[str, dict[int, Mapping[str, Any] | bytes]]:
        if self._results_of is None:
            raise InvalidStage("output_file and output_files are for a task's jobs. Give a hook's job a files entry.")
        if not (results := self._results_of(task)):
            raise InvalidStage(f"Task {task!r} has no result in this run to take files from. Let it run first.")
        jobs: dict[str, dict[int, Mapping[str, Any] | bytes]] = {}
        for index, result in results.items():
            for job in result.get("job_statuses") or ():
                jobs.setdefault(job["name"], {})[index] = job
            if result.get("job_statuses") is None:
                for line in await self._lines(task, result):
                    jobs.setdefault(json.loads(line)["name"], {})[index] = line
        return jobs

    async def _lines(self, task: str, result: Mapping[str, Any]) -> list[bytes]:
        if not (location := result.get("results_location")):
            raise InvalidStage(f"Task {task!r} was stopped before it had listed its results. Run it again.")
        with self._relay:
            folder = SharedFolder(await self._relay.transport(result.get("conn_id")), "", 0, Site())
            try:
                return [line async for some in export.stored(folder, location) for line in some]
            except ClusterUnreachable:
                raise
            except HpcError as error:
                raise InvalidStage(
                    f"The results of task {task!r} may have been purged; run it again. {error}"
                ) from None


def _paths(job: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of its files, and of its empty folders with a slash at the end."""
    paths: Mapping[str, Any] = job.get("originals", {})
    return paths


def _output(task: str, job: Mapping[str, Any], path: str, *target: str) -> Output:
    original, goes_to = job["originals"][path], posixpath.normpath(posixpath.join(*target))
    title = f"The output {path!r} of job {job['name']!r} in task {task!r}"
    if path.endswith("/"):
        return Output(goes_to, title, None)
    file, text = job["files"][path], job["outputs"].get(path)
    places = tuple((each["conn_id"], each["location"]) for each in (original, file) if each.get("location"))
    content = text.encode() if isinstance(text, str) and not places and not original.get("recoded") else None
    returned = original.get("location") or (None if original.get("lasts") else file["location"])
    return Output(
        goes_to,
        title,
        file["size"],
        places,
        original["mode"],
        original["mtime_ns"],
        (job["stage_id"], job["name"], job["attempts"], path),
        content if content is not None and len(content) == file["size"] else None,
        returned if original.get("travelled") else None,
    )


def _some(names: list[str]) -> str:
    return (", ".join(map(repr, names[:_NAMED])) or "none") + (" and more" if names[_NAMED:] else "")
