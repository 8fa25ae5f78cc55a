"""Tells what a stage read and wrote: in its outlets' events, and to OpenLineage."""

import contextlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from airflow.sdk import Asset

from airflow_hpc_provider._airflow.compat.openlineage import Name, operator_lineage
from airflow_hpc_provider._core.engine.decide.progress import stage_status
from airflow_hpc_provider._core.model.defaults import job_specs
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.site import Endpoint, Site
from airflow_hpc_provider._core.staging.layout import root_of
from airflow_hpc_provider._core.staging.storage import is_url
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.models.results import StageExecutionResult

_MOST_FILES = 1000
_WORKER = "file"


@dataclass(frozen=True)
class Lineage:
    """Of a stage that has ended."""

    ledger: Ledger
    result: StageExecutionResult
    endpoint: Endpoint
    #: What relative paths on the worker start from.
    base: Path

    def describe_outlets(self, outlets: Iterable[object], events: Any) -> None:
        """What the task's own code has put in an event stays."""
        if assets := [each for each in outlets if isinstance(each, Asset)]:
            found = list(self._outputs())
            extra = {
                "stage_id": self.ledger.stage_id,
                "counts": stage_status(self.ledger).counts,
                "outputs": {key: location for key, location, _ in islice(found, _MOST_FILES)},
                "outputs_left_out": max(len(found) - _MOST_FILES, 0),
                "results_location": self.result.results_location,
            }
            for asset in assets:
                events[asset].extra = {**extra, **events[asset].extra}

    def for_openlineage(self, task: Any, jobs: object, job_defaults: object) -> Any:
        outputs = [self._name(location, remote=remote) for _, location, remote in self._outputs()]
        if self.result.results_location and self.result.job_statuses is None:
            outputs.append(self._name(self.result.results_location, remote=True))
        return operator_lineage(task, _few(self._inputs(jobs, job_defaults)), _few(outputs))

    def _outputs(self) -> Iterator[tuple[str, str, bool]]:
        """The completed jobs' files that last: their keys in ``artifacts``, their locations, and if on the cluster."""
        ledger, root = self.ledger, root_of(self.ledger)
        kept = ledger.rules.cleanup == "never" or ledger.pinned or not self.result.success
        for job in self.result.job_statuses or ():
            for path, value in job.outputs.items() if job.status == COMPLETED else ():
                if (file := job.files.get(path)) and file["conn_id"] and job.originals[path].get("lasts"):
                    yield f"{job.name}/{path}", file["location"], True
                    continue
                if isinstance(value, dict) and value.keys() == {"location", "size"}:
                    location = str(value["location"])
                elif job.work_dir and root and (kept or not job.work_dir.startswith(f"{root}/")):
                    location = f"{job.work_dir}/{path}"
                else:
                    continue
                near = (f"{posixpath.dirname(root)}/", f"{job.work_dir}/")
                yield f"{job.name}/{path}", location, bool(root) and location.startswith(near)

    def _inputs(self, jobs: object, job_defaults: object) -> Iterator[Name]:
        with contextlib.suppress(InvalidStage):
            for spec in job_specs(jobs, self.endpoint.settings(Site).job_defaults, job_defaults):
                for each in spec.inputs:
                    if location := each.remote or (not each.job and each.source):
                        # A glob stands for the folder that it searches.
                        yield self._name(re.sub(r"/?[^/]*[*?\[].*", "", location), remote=bool(each.remote))

    def _name(self, location: str, *, remote: bool) -> Name:
        if is_url(location):
            url = urlsplit(location)
            # Before the @ is the connection's id.
            place = url.netloc.rpartition("@")[2]
            if url.scheme == "file":
                return _WORKER, url.path
            return f"{url.scheme}://{place}", url.path.strip("/") or "/"
        if remote and self.endpoint.host:
            return f"file://{self.endpoint.host}", location
        return _WORKER, str((Path.home() if remote else self.base) / Path(location).expanduser())


def _few(names: Iterable[Name]) -> Iterator[Name]:
    """Too many in one namespace are given as the folder that holds them all."""
    spaces: dict[str, set[str]] = defaultdict(set)
    for space, name in names:
        spaces[space].add(name)
    for space, own in sorted(spaces.items()):
        if len(own) > _MOST_FILES:
            own = {posixpath.commonprefix(list(own)).rpartition("/")[0] or "/"}
        yield from ((space, name) for name in sorted(own))
