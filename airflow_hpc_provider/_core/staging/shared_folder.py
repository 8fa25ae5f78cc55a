"""Staging through a folder that the login node and the compute nodes both see."""

import asyncio
import itertools
import json
import tarfile
from collections.abc import AsyncIterator, Container, Iterable, Mapping, Sequence

from airflow_hpc_provider._core.model.faults import StageGone, UnknownFormat, require_format
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles, LogPiece, LogRequest
from airflow_hpc_provider._core.model.references import StageRef
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.model.site import Site
from airflow_hpc_provider._core.staging import input_cache, job_index, layout, reading, records, secret_references
from airflow_hpc_provider._core.staging.base import Staging, Workspace
from airflow_hpc_provider._core.staging.bundles import Entry
from airflow_hpc_provider._core.staging.collect import collect
from airflow_hpc_provider._core.staging.completion_hints import CompletionHints
from airflow_hpc_provider._core.staging.layout import FolderNotes, folder_name, root_of
from airflow_hpc_provider._core.staging.listing import StageFolder, list_folders
from airflow_hpc_provider._core.staging.packs.files import EndIndex, PackedFiles
from airflow_hpc_provider._core.staging.packs.queues import PackQueues
from airflow_hpc_provider._core.staging.reading import RemoteInput
from airflow_hpc_provider._core.staging.records import Record
from airflow_hpc_provider._core.staging.reports import Reports
from airflow_hpc_provider._core.staging.storage import CHUNK, NO_STORAGE
from airflow_hpc_provider._core.staging.upload import archive, require_written, resuming
from airflow_hpc_provider._core.transports.base import Reply, Transport
from airflow_hpc_provider._core.transports.shell import join, quote, quote_path
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

VOID = "void"
_MADE_ROOM, _GONE, _ELSEWHERE = 95, 96, 97

# One line: the host, then a word for each folder. A folder whose work_dir's parent is missing too has not
# been deleted: its file system is away.
_CHECK = f"""
printf '%s' "$(uname -n)"
for hpc_root; do
    if [ -e "$hpc_root/{layout.MARKER}" ]; then printf ' here'
    elif hpc_marker=$(cd "$hpc_root" 2>/dev/null && compgen -G '{layout.ANY_MARKER}'); then
        hpc_marker=${{hpc_marker##*-}}; printf ' %s' "${{hpc_marker//[!0-9A-Za-z]/_}}"
    elif [ -d "${{hpc_root%/*/*}}/" ]; then printf ' gone'
    else printf ' away'
    fi
done
echo
"""


class SharedFolder(Staging):
    keeps_payloads = shares_files = True

    def __init__(self, transport: Transport, work_dir: str, grace: float, site: Site) -> None:
        self.transport, self.work_dir, self.grace = transport, work_dir, grace
        self.encoding, self.cache_days = site.encoding, site.cache_days
        self.packs = PackQueues(transport, self.write_in)
        self.reports = Reports(transport, self.encoding)
        self._hints = CompletionHints(transport)

    async def fill(
        self, workspace: Workspace, revision: str, entries: Iterable[Entry], *, bind: bool = False, then: str = ":"
    ) -> str:
        """Make the folder if need be and add a revision. Returns what ``then`` printed in it.

        With ``bind``, only this host may look after the stage.
        """
        stage, here = workspace.stage, layout.revision_dir(revision)
        place = FolderNotes.of(stage).folder or f"{self.work_dir}/{folder_name(stage.stage_name, stage.stage_id)}"
        upload = await asyncio.to_thread(input_cache.Upload, revision, entries, self.cache_days)
        script = f"""{input_cache.functions(self.cache_days)}
            cd ~; hpc_root={quote_path(place)}; [[ $hpc_root = /* ]] || hpc_root=$PWD/$hpc_root
            hpc_work_dir=${{hpc_root%/*}}
            mkdir -p -- "$hpc_work_dir" &&
            {{ [ -d "$hpc_root" ] || mkdir -m 700 -- "$hpc_root"; }} &&
            cd -- "$hpc_root" && mkdir -p revisions incoming.$$/{here} &&
            {{ [ -s {layout.ORIGIN} ] || printf %s {quote(json.dumps(stage.identity))} >{layout.ORIGIN}; }} &&
            {secret_references.noting(stage.templated)} &&
            : >{layout.MARKER} &&
            tar -xzmo -f - -C incoming.$$ && {{ [ -d {here} ] || mv incoming.$$/{here} {here}; }}
            hpc_code=$?; rm -rf "$hpc_root/incoming.$$"
            [ $hpc_code = 0 ] || {{ hpc_make_room && exit {_MADE_ROOM}; exit $hpc_code; }}
            {job_index.merging(revision)}
            pwd; uname -n
            {upload.first_look}
            printf '\\0'
            ({then}
            ) </dev/null 2>&1; exit 0
        """
        for _ in range(2):
            async for attempt in resuming():
                with attempt:
                    reply = await self.transport.run(script, archive(upload.inline, workspace.storage))
            if reply.code != _MADE_ROOM:
                break
        require_written(reply, f"{self.transport.where}:{place}")
        root, host, rest = reply.text.split("\n", 2)
        seen, _, said = rest.partition("\0")
        with FolderNotes.editing(stage) as notes:
            notes.folder, notes.host = root, host if bind else notes.host
        if upload.is_in_steps:
            workspace.save()
            await upload.finish(self.transport, root, workspace.storage, seen)
        return said

    async def foresee(self, stage: StageRef) -> None:
        """For a dry run: note where the folder would be."""
        place = quote_path(f"{self.work_dir}/{folder_name(stage.stage_name, stage.stage_id)}")
        reply = await self.transport.run(f'cd ~; place={place}; [[ $place = /* ]] || place=$PWD/$place; echo "$place"')
        with FolderNotes.editing(stage) as notes:
            notes.folder = reply.text.removesuffix("\n")

    async def run_in(self, stage: StageRef, script: str) -> Reply:
        notes = FolderNotes.of(stage)
        guard = f'[ "$(uname -n)" = {quote(notes.host)} ] || exit {_ELSEWHERE}\n' if notes.host else ""
        enter = f"cd {quote(notes.folder)} && [ -e {layout.MARKER} ] || exit {_GONE}\n"
        reply = await self.transport.run(guard + enter + script)
        if reply.code == _GONE:
            (trouble,) = self.troubles([stage], await self.transport.run(self.check([stage])))
            if isinstance(trouble, UnknownFormat):
                raise trouble
        if reply.code in (_GONE, _ELSEWHERE):
            raise self._gone(notes) if reply.code == _GONE else elsewhere(notes)
        return reply

    async def write_in(self, stage: StageRef, script: str) -> str:
        reply = await self.run_in(stage, script)
        require_written(reply, f"{self.transport.where}:{root_of(stage)}")
        return reply.text

    async def claim(self, stage: StageRef, token: str, claimant: str | None) -> str | None:
        """Offer a token to ``claimant``, and return whoever has it then. Without the folder, no job can start."""
        link = layout.owner(token)
        offer = f"mkdir -p {layout.token_dir(token)} && ln -sn {quote(claimant)} {link}\n" if claimant else ""
        try:
            return (await self.write_in(stage, f"{offer}readlink {link}{'' if claimant else '; :'}")).strip() or None
        except StageGone:
            return claimant

    async def put(self, stage: StageRef, path: str, data: bytes) -> None:
        """A small file, which appears whole."""

        async def chunks() -> AsyncIterator[bytes]:
            yield data

        script = (
            f'file={quote(f"{root_of(stage)}/{path}")}; {{ [ -d "${{file%/*}}" ] || mkdir "${{file%/*}}"; }} && '
            f'cat >"$file.$$" && [ $(wc -c <"$file.$$") = {len(data)} ] && mv -f "$file.$$" "$file"'
        )
        async for attempt in resuming():
            with attempt:
                reply = await self.transport.run(script, chunks())
        require_written(reply, f"{self.transport.where}:{root_of(stage)}")

    async def link(self, stage: StageRef, targets: Mapping[str, str]) -> None:
        """Symbolic links at these paths, as an archive, since ``ln`` would take a process for each."""

        def header(path: str, target: str) -> bytes:
            member = tarfile.TarInfo(path)
            member.type, member.linkname = tarfile.SYMTYPE, target
            return member.tobuf(tarfile.GNU_FORMAT)

        async def chunks() -> AsyncIterator[bytes]:
            yield b"".join(itertools.starmap(header, targets.items())) + bytes(2 * tarfile.BLOCKSIZE)

        if targets:
            reply = await self.transport.run(f"tar -xmoP -f - -C {quote(root_of(stage))}", chunks())
            require_written(reply, f"{self.transport.where}:{root_of(stage)}")

    async def empty(self, stage: StageRef) -> None:
        """Remove all but the stage's results and pickled values."""
        parts = "blobs environments jobs reports revisions tokens packs/queues packs/runs"
        await self.write_in(stage, f"rm -rf {parts} 2>/dev/null || {{ chmod -R u+rwX .; rm -rf {parts}; }}")

    async def pieces_of(self, path: str, size: int = 16 * CHUNK) -> AsyncIterator[bytes]:
        """A whole file, however large."""
        for offset in itertools.count(1, size):
            async for attempt in resuming():
                with attempt:
                    reply = await self.transport.run(
                        f"exec <{quote_path(path)} || exit; tail -c +{offset} | head -c {size}"
                    )
            if reply.code:
                raise StageGone(f"{self.transport.where}:{path} cannot be read: {reply.complaint}.")
            yield reply.out
            if len(reply.out) < size:
                return

    def check(self, stages: Sequence[StageRef]) -> str:
        """Prints the line that ``troubles`` reads."""
        return f"set -- {join(filter(None, map(root_of, stages)))}{_CHECK}"

    def troubles(self, stages: Sequence[StageRef], reply: Reply) -> list[HpcError | None]:
        """For each stage, why its folder cannot be used."""
        host, *places = reply.out.partition(b"\n")[0].decode(errors="replace").split(" ")
        notes = [FolderNotes.of(stage) for stage in stages]
        if len(places) != sum(bool(each.folder) for each in notes):
            raise ClusterUnreachable(f"{self.transport.where} could not be asked: {reply.complaint}")
        found = iter(places)
        return [
            self._trouble(stage, own, host, next(found)) if own.folder else None
            for stage, own in zip(stages, notes, strict=True)
        ]

    async def read_scripts(self, patterns: Sequence[str]) -> Mapping[str, Mapping[str, bytes]]:
        return await reading.read_scripts(self.transport, patterns)

    async def find_inputs(self, paths: Sequence[str], listed: Container[str]) -> Mapping[str, RemoteInput]:
        return await reading.find_inputs(self.transport, paths, listed)

    async def preview(
        self, stage: StageRef, attempts: Sequence[Attempt], mask: Mask | None = None
    ) -> Mapping[int, JobFiles]:
        return await collect(await self._files(stage, attempts), attempts, NO_STORAGE, 0, self.encoding, mask)

    async def read_records(
        self, stage: StageRef, attempts: Sequence[Attempt], index: EndIndex | None = None, *, limit: int = records.HEAD
    ) -> Mapping[tuple[str, int], Record]:
        reads = (
            records.request(layout.token_dir(each.submission.token), each.element, len(each.submission.slots), limit)
            for each in attempts
        )
        return records.parse_all(await (await self._files(stage, attempts, index)).read(reads))

    async def read_logs(self, requests: Sequence[tuple[StageRef, LogRequest]]) -> Sequence[LogPiece | None]:
        return await reading.read_logs(
            self.transport, [(root_of(stage), request) for stage, request in requests], self.encoding
        )

    async def hints_at_ending(self, stages: Sequence[StageRef]) -> bool:
        return await self._hints.wait(stages)

    async def collect(
        self, workspace: Workspace, attempts: Sequence[Attempt], index: EndIndex | None = None
    ) -> dict[int, JobFiles]:
        """``index`` spares a search of the packed jobs' events for each of many calls."""
        files = await self._files(workspace.stage, attempts, index)
        left = await collect(
            files, attempts, workspace.storage, self.grace, self.encoding, workspace.mask, self.transport
        )
        files.add_usage(left)
        return left

    async def folders(self, stages: Sequence[StageRef]) -> list[StageFolder]:
        return await list_folders(self.transport, self.work_dir, filter(None, map(root_of, stages)))

    async def evict(self) -> None:
        """Remove what has been in the input cache for too long. Stages do so too, once an hour."""
        enter = f"cd ~; CDPATH= cd -- {quote_path(self.work_dir)} 2>/dev/null || exit 0; hpc_work_dir=$PWD"
        reply = await self.transport.run(f"{input_cache.functions(self.cache_days)}\n{enter}; hpc_busy hpc_evict")
        if reply.code:
            raise HpcError(f"Could not tidy the input cache in {self.work_dir}: {reply.complaint}")

    async def remove(self, stage: StageRef) -> None:
        """Only a folder that names this stage as its origin, since a ledger can be edited."""
        if place := root_of(stage):
            root = quote_path(place)
            reply = await self.transport.run(
                f"[ -e {root} ] || exit 0\n"
                f"grep -qF {quote(stage.stage_id)} {root}/{layout.ORIGIN} || {{ echo not ours >&2; exit 1; }}\n"
                f"rm -rf -- {root} 2>/dev/null || {{ chmod -R u+rwX -- {root}; rm -rf -- {root}; }}"
            )
            if reply.code:
                raise HpcError(f"Could not remove {self.transport.where}:{place}: {reply.complaint}")

    async def _files(self, stage: StageRef, attempts: Sequence[Attempt], index: EndIndex | None = None) -> PackedFiles:
        if index is None:
            index = EndIndex(self.transport, root_of(stage))
            if packed := [each for each in attempts if each.submission.is_queue]:
                await index.load(packed)
        return PackedFiles(index, attempts)

    def _trouble(self, stage: StageRef, notes: FolderNotes, host: str, place: str) -> HpcError | None:
        if notes.host not in (None, host):
            return elsewhere(notes)
        if place == "gone":
            # Jobs outlive their folder, and cancelling them needs looks to confirm it.
            return None if any(sub.cancelling for sub in stage.watched()) else self._gone(notes)
        if place == "away":
            return ClusterUnreachable(f"The file system of {notes.folder} is not there on {host}.")
        try:
            if place != "here":
                require_format("The stage folder", int(place) if place.isdigit() else place, layout.FORMAT)
        except UnknownFormat as error:
            return error
        return None

    def _gone(self, notes: FolderNotes) -> StageGone:
        return StageGone(f"The stage folder {self.transport.where}:{notes.folder} has been deleted.")


def elsewhere(notes: FolderNotes) -> HpcError:
    return HpcError(
        f"The jobs were started on {notes.host}, and no other host can tell how they are. Use "
        "a connection that reaches that one host over SSH from every worker and triggerer."
    )
