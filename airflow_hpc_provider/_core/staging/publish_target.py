"""A ``publish_to``: a folder on the cluster. Files are copied there by ``remote/publish.sh``, on the login node."""

import posixpath
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from airflow_hpc_provider._core.staging.contents import remote_file
from airflow_hpc_provider._core.staging.delivery import Changes, Key, Stamp
from airflow_hpc_provider._core.staging.destinations import LONGEST_NAME, RECORDS, shortened
from airflow_hpc_provider._core.staging.files import nanoseconds
from airflow_hpc_provider._core.transports.base import Reply, Transport
from airflow_hpc_provider._core.transports.shell import join, quote, quote_path
from airflow_hpc_provider.exceptions import HpcError, InvalidStage

_RECORDS = f"./{RECORDS}"


class Source(NamedTuple):
    #: Absolute, or below the stage folder.
    path: str
    #: Tells apart the copies of one file.
    number: int
    mode: int | None
    #: The time to give the copy, if the file has lost its own on the way from its node.
    mtime_ns: int | None = None


class PublishTarget:
    setting = "publish_to"

    def __init__(self, transport: Transport, folder: str, stage_id: str) -> None:
        self._transport, self._folder = transport, folder
        self._drafts = f"{_RECORDS}/.drafts-{stage_id[:12]}-{secrets.token_hex(4)}"
        self._has_drafts = False

    async def open(self) -> None:
        """Make the folder, and learn its absolute path."""
        folder = quote_path(self._folder)
        reply = await self._transport.run(f"cd ~; mkdir -p -- {folder} && CDPATH= cd -- {folder} && pwd")
        self._folder = _required(reply).text.removesuffix("\n")

    def locate(self, path: str) -> str:
        return posixpath.join(self._folder, path)

    def draft_of(self, source: Source) -> str:
        return posixpath.join(f"{self._drafts}/{source.number}", source.path.lstrip("/"))

    async def copy(self, root: str, sources: Collection[Source]) -> None:
        """Make their drafts. ``root`` is the stage folder."""
        copies, modes, times = defaultdict[tuple[str, int], list[str]](list), defaultdict[int, list[str]](list), []
        for each in sources:
            copies["/" if each.path.startswith("/") else root, each.number].append(f"./{each.path.lstrip('/')}")
            if each.mode is not None:
                modes[each.mode].append(self.draft_of(each))
            if each.mtime_ns is not None:
                times.append(f"touch -d @{_seconds(each.mtime_ns)} {quote(self.draft_of(each))}")
        lines = [
            "hpc_keep_talking; hpc_begin",
            _for_each("mkdir -p", {posixpath.dirname(self.draft_of(each)) for each in sources}),
            *(f"hpc_copy {join([base, f'{self._drafts}/{n}', *paths])}" for (base, n), paths in copies.items()),
            *times,
            *(_for_each(f"chmod {mode:o}", drafts) for mode, drafts in modes.items()),
        ]
        self._has_drafts = True
        await self._run(" || exit\n".join(lines))

    async def discard(self) -> None:
        if self._has_drafts:
            await self._run("rm -rf $hpc_drafts")

    async def read(self, anchors: Collection[str]) -> Mapping[Key, bytes]:
        fields = iter((await self._run(f"hpc_read {join(anchors)}")).out.split(b"\0"))
        rows = zip(fields, fields, fields, strict=False)
        return {(anchor.decode(), name.decode(errors="replace")): text for anchor, name, text in rows}

    async def write(self, records: Mapping[Key, bytes | None]) -> None:
        texts = {f"{_RECORDS}/{anchor}/{name}": text for (anchor, name), text in records.items()}
        lines = [
            _for_each("mkdir -p", {posixpath.dirname(path) for path, text in texts.items() if text}) + " || exit",
            *(f"hpc_write {quote(path)} {quote(text)}" for path, text in texts.items() if text),
            _for_each("rm -f", (path for path, text in texts.items() if not text)),
        ]
        await self._run("\n".join(["hpc_keep_talking", *lines]))

    async def stamps(self, paths: Collection[str]) -> Mapping[str, Stamp]:
        """Also of absolute paths."""
        reply = await self._run(f"hpc_stamps {join(posixpath.join('.', path) for path in paths)}")
        fields = iter(reply.out.decode(errors="surrogateescape").split("\0"))
        rows = zip(fields, fields, fields, strict=False)
        return {path.removeprefix("./"): (int(size), nanoseconds(time)) for path, size, time in rows}

    async def apply(self, changes: Sequence[Changes]) -> Sequence[str | None]:
        # Not one list of &&, by which a long one would overflow bash's stack.
        steps = ("".join(f"{command} || return\n" for command in _commands(each)) for each in changes)
        lines = (f'hpc_deliver() {{ {each}}}; hpc_deliver 2>&1 || printf !; printf "\\0"' for each in steps)
        reply = await self._run("\n".join(["hpc_keep_talking", *lines]))
        said = [" ".join(each.split()) for each in reply.out.decode(errors="replace").split("\0")]
        return [(each[-300:-1] or "it could not be moved") if each.endswith("!") else None for each in said[:-1]]

    async def _run(self, script: str) -> Reply:
        head = f"cd {quote(self._folder)} || exit; hpc_records={_RECORDS} hpc_drafts={quote(self._drafts)}"
        return _required(await self._transport.run(f"{head}\n{remote_file('publish.sh').decode()}{script}"))


async def require_writable(transport: Transport, folders: Sequence[str]) -> None:
    """Fails before the jobs run. A folder with our records passes, since all may have been published already."""
    reply = await transport.run(
        f"cd ~; for folder in {' '.join(map(quote_path, folders))}; do\n"
        '    [[ $folder = /* ]] || folder=$PWD/$folder; above=$folder; until [ -e "$above/" ] || [ -e "$above" ]; do\n'
        "        above=${above%/*}\n"
        "    done\n"
        f"    [[ -d $folder/{RECORDS} || (-d $above/ && -w $above/) ]] ||\n"
        '        { printf "%s\\n" "$folder" "${above:-/}"; exit; }\n'
        "done"
    )
    if reply.text:
        folder, above, *_ = reply.text.split("\n")
        raise InvalidStage(
            f"Nothing can be published to {folder}: {above} is not a folder that you may write to on "
            f"{transport.where}. Correct publish_to, which the login node must see."
        )


def _commands(changes: Changes) -> Iterator[str]:
    yield _for_each("rm -f", (f"./{path}" for path in changes.removed))
    if changes.emptied:
        yield f"{{ {_for_each('rmdir', (f'./{path}' for path in changes.emptied))} 2>/dev/null || :; }}"
    folders = defaultdict[str, dict[str, str]](dict)
    for path, draft in changes.drafts.items():
        folder, name = posixpath.split(f"./{path}")
        folders[folder][name] = draft
        if path in changes.backed_up:
            yield f"hpc_back_up {join([f'./{path}', f'{folder}/{shortened(name, LONGEST_NAME - 10)}', draft])}"
    for folder, drafts in folders.items():
        yield f"hpc_make_folder {quote(folder)}"
        alike = {name: draft for name, draft in drafts.items() if posixpath.basename(draft) == name}
        yield from (f"hpc_move_as {join([folder, name, drafts[name]])}" for name in drafts.keys() - alike)
        yield from [f"hpc_move {join([folder, *alike.values()])}"] if alike else ()
    for each in changes.folders:
        yield f"hpc_settle {quote(f'./{each.place.path}')} {each.mode | 0o700:o} {_seconds(each.mtime_ns)}"


def _for_each(command: str, paths: Iterable[str]) -> str:
    return f"hpc_each {words} | xargs -0 {command}" if (words := join(paths)) else ":"


def _seconds(mtime_ns: int) -> str:
    return f"{mtime_ns // 10**9}.{mtime_ns % 10**9:09}"


def _required(reply: Reply) -> Reply:
    if reply.code:
        raise HpcError(reply.complaint)
    return reply
