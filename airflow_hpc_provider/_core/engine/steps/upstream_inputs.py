"""Makes inputs of the files that other stages have written: a job copies them itself, or the worker relays them."""

import asyncio
import contextlib
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from airflow_hpc_provider._core.engine.steps.upstream_outputs import Output, ResultsOf, UpstreamOutputs
from airflow_hpc_provider._core.model.manifest import Bundle, InputFile, InputFolder, digest_of
from airflow_hpc_provider._core.model.specs import InputSpec, JobSpec
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.sources.inputs import bundle_of
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.files import nanoseconds
from airflow_hpc_provider._core.staging.relay import Relay, is_relayed, url_of
from airflow_hpc_provider._core.staging.storage import Storage, is_url, time_of_object
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.shell import join
from airflow_hpc_provider.exceptions import InvalidStage

_AT_ONCE = 20_000
_SECOND = 10**9

_Place = tuple[str | None, str]


class _Found(NamedTuple):
    size: int
    #: An object store keeps no mode, and has a time of its own.
    mode: int | None
    mtime_ns: int | None


class UpstreamInputs:
    """For all the jobs of one declaration, which share the bundles."""

    def __init__(self, scheduler: Scheduler, storage: Storage, results_of: ResultsOf | None) -> None:
        self._scheduler, self._storage, self._results_of = scheduler, storage, results_of
        self._outputs: UpstreamOutputs | None = None
        self._found: dict[_Place, _Found] = {}
        self._is_here: dict[str | None, bool] = {}
        self._bundles: dict[InputSpec, tuple[Bundle, ...]] = {}

    async def of(self, specs: Sequence[JobSpec]) -> Mapping[InputSpec, tuple[Bundle, ...]]:
        """For at least those of the jobs' inputs that have an ``upstream`` or a ``file``."""
        new = (each for spec in specs for each in spec.inputs if each.is_from_a_stage and each not in self._bundles)
        wanted = {each: await self._named_by(each) for each in dict.fromkeys(new)}
        await self.look_for([output for outputs in wanted.values() for output in outputs])
        for spec, outputs in wanted.items():
            self._bundles[spec] = self.bundles(outputs, spec.mode)
        return self._bundles

    def add(self, spec: InputSpec, bundles: tuple[Bundle, ...]) -> None:
        self._bundles[spec] = bundles

    def require_there(self, outputs: Iterable[Output]) -> None:
        for each in outputs:
            self._file(each, each.size or 0)

    async def run_on(self, conn_id: str | None, script: str) -> Reply:
        folder = self._scheduler.shared_folder if conn_id == self._scheduler.endpoint.conn_id else None
        return await (folder.transport.run(script) if folder else self.relay.run(conn_id, script))

    @property
    def relay(self) -> Relay:
        assert self._storage.relay
        return self._storage.relay

    async def _named_by(self, spec: InputSpec) -> list[Output]:
        if file := spec.file:
            path = posixpath.basename(file.location) if spec.path in (None, ".") else str(spec.path)
            return [Output(path, f"The input {path!r}", file.size, ((file.conn_id, file.location),), writer=file)]
        assert spec.upstream
        self._outputs = self._outputs or UpstreamOutputs(self._results_of, self.relay)
        return await self._outputs.named_by(spec.upstream, spec.path)

    async def look_for(self, outputs: Sequence[Output]) -> None:
        """A file's second place is looked at only if the first has failed."""
        for rank in range(2):
            asked: dict[str | None, set[str]] = defaultdict(set)
            for each in outputs:
                if each.places[rank:] and not self._intact_place(each):
                    asked[each.places[rank][0]].add(each.places[rank][1])
            for conn_id, locations in asked.items():
                is_same = await self.relay.is_same_cluster(conn_id, self._scheduler.endpoint)
                self._is_here[conn_id] = is_same and self._scheduler.staging.shares_files
                if conn_id is None:
                    await asyncio.to_thread(self._look_on_worker, locations)
                else:
                    await self._look_on_cluster(conn_id, sorted(locations))

    def bundles(self, outputs: Sequence[Output], mode: str | None) -> tuple[Bundle, ...]:
        """Of outputs that have been looked for: those that are sent, and those that the job takes itself."""
        sent, taken, unprotected = list[InputFile](), list[InputFile](), list[InputFile]()
        for each in outputs:
            if each.size is not None:
                file, is_here = self._file(each, each.size)
                (sent if not is_here else taken if layout.is_stage_file(str(file.source)) else unprotected).append(file)
        self.relay.expect(each for each in sorted(sent, key=lambda e: e.path) if is_relayed(each.source))
        folders = [InputFolder(each.path) for each in outputs if each.size is None]
        found = [bundle_of(sent, folders, mode)] if sent or folders else []
        # A file outside the stage folders is the user's, and cannot be made read-only for a link.
        for files, how in ((taken, mode), (unprotected, mode or "copy")):
            if files:
                variant = digest_of([each.source for each in files])[:8]
                found.append(replace(bundle_of(files, (), how), variant=variant, is_on_cluster=True))
        return tuple(found)

    def _file(self, output: Output, size: int) -> tuple[InputFile, bool]:
        """The output as an input, and whether the jobs can read it where it lies."""
        file = InputFile(output.path, "", size, content=output.content, mode=output.mode, mtime_ns=output.mtime_ns)
        is_here = False
        if place := self._intact_place(output):
            (conn_id, location), found = place, self._found[place]
            is_here = self._is_here[conn_id] and not is_url(location)
            source = location if is_here or conn_id is None else url_of(conn_id, location)
            file = replace(file, source=source, mode=file.mode or found.mode, mtime_ns=found.mtime_ns)
        elif output.content is None:
            raise InvalidStage(f"{output.title} {self._loss(output)}")
        digest = digest_of(output.digest or (output.writer, size, output.mtime_ns or file.mtime_ns))
        return replace(file, digest=digest, executable=bool((file.mode or 0) & 0o100)), is_here

    def _intact_place(self, output: Output) -> _Place | None:
        for place in output.places:
            if (found := self._found.get(place)) and found.size == output.size:
                times = found.mtime_ns, None if place[1] == output.untimed or is_url(place[1]) else output.mtime_ns
                # Some file systems, and nodes without GNU find, give only the seconds.
                unit = 1 if all(each and each % _SECOND for each in times) else _SECOND
                if None in times or len({each // unit for each in times if each is not None}) == 1:
                    return place
        return None

    def _loss(self, output: Output) -> str:
        if not output.places:
            return (
                "went with its node or its stage folder, and XCom does not have its bytes. Give it a download_to, "
                "and run that task again."
            )
        conn_id, location = next((each for each in output.places if each in self._found), output.places[-1])
        where = f"{location} on {'this worker' if conn_id is None else f'connection {conn_id!r}'}"
        if (conn_id, location) in self._found:
            return f"has changed since its job ended: {where}. Run the task that made it again."
        shared = " If that ran on another worker, give the output a download_to that all workers see."
        return f"is not at {where}, and may have been purged. Run the task that made it again.{shared * (not conn_id)}"

    def _look_on_worker(self, locations: Iterable[str]) -> None:
        for location in locations:
            with contextlib.suppress(OSError):
                path = self._storage.path(location)
                status = path.stat()
                facts = (
                    (status.st_mode & 0o777, status.st_mtime_ns)
                    if isinstance(path, Path)
                    else (None, time_of_object(status))
                )
                self._found[None, location] = _Found(int(status.st_size), *facts)

    async def _look_on_cluster(self, conn_id: str, locations: Sequence[str]) -> None:
        for start in range(0, len(locations), _AT_ONCE):
            script = (
                f"printf '%s\\0' {join(locations[start : start + _AT_ONCE])} |\n"
                r"""xargs -0 sh -c 'find -L "$@" -prune -type f -printf "%p\\0%s\\0%m\\0%T@\\0"' sh"""
            )
            reply = await self.run_on(conn_id, script)
            fields = [iter(reply.out.decode(errors="surrogateescape").split("\0"))] * 4
            for location, size, mode, time in zip(*fields, strict=False):
                self._found[conn_id, location] = _Found(int(size), int(mode, 8) & 0o777, nanoseconds(time))
