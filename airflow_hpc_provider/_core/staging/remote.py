"""A stage folder behind a transport: making it, following its logs, and removing it."""

from collections.abc import Sequence
from typing import NamedTuple

from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import InputFile
from airflow_hpc_provider._core.model.observations import LogPiece, LogRequest
from airflow_hpc_provider._core.staging import contents, layout
from airflow_hpc_provider._core.staging.contents import Entry
from airflow_hpc_provider._core.staging.files import Read, RemoteFiles
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider._core.staging.upload import archive, require_written, resuming, send_large
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.shell import join, quote, quote_path
from airflow_hpc_provider.exceptions import HpcError, InvalidStage

MAX_SCRIPT = 4 * 1024**2


class Filled(NamedTuple):
    root: str
    host: str
    said: str


class RemoteFolder:
    def __init__(self, transport: Transport, place: str) -> None:
        """``place`` is absolute, or starts from the home folder."""
        self._transport = transport
        self._place = place

    async def fill(
        self, ledger: Ledger, revision: str, entries: Sequence[Entry], storage: Storage, then: str = ":"
    ) -> Filled:
        """Make the folder if need be and add a revision, in one round trip that also runs ``then``."""
        here = layout.revision_dir(revision)
        small = [entry for entry in entries if entry.path.startswith(here)]
        origin = quote(contents.origin(ledger))
        script = f"""
            cd ~; hpc_root={quote_path(self._place)}
            mkdir -p -- "${{hpc_root%/*}}" &&
            {{ [ -d "$hpc_root" ] || mkdir -m 700 -- "$hpc_root"; }} &&
            CDPATH= cd -- "$hpc_root" && mkdir -p revisions incoming.$$ &&
            {{ [ -s {layout.ORIGIN} ] || printf %s {origin} >{layout.ORIGIN}; }} &&
            : >{layout.MARKER} || exit
            tar -xzmo -f - -C incoming.$$ && {{ [ -d {here} ] || mv incoming.$$/{here} {here}; }}
            hpc_code=$?; rm -rf incoming.$$; [ $hpc_code = 0 ] || exit $hpc_code
            pwd; uname -n
            ({then}
            ) </dev/null 2>&1; exit 0
        """
        async for attempt in resuming():
            with attempt:
                reply = await self._transport.run(script, archive(small, storage))
        require_written(reply, f"{self._transport.where}:{self._place}")
        filled = Filled(*reply.text.split("\n", 2))
        for entry in entries:
            if isinstance(entry.content, InputFile) and not entry.path.startswith(here):
                await send_large(self._transport, filled.root, entry, entry.content, storage)
        return filled

    async def remove(self, ledger: Ledger) -> None:
        """Only a folder that names this stage as its origin, since a ledger can be edited."""
        root = quote_path(self._place)
        reply = await self._transport.run(
            f"[ -e {root} ] || exit 0\n"
            f"grep -qF {quote(ledger.stage_id)} {root}/{layout.ORIGIN} || {{ echo not ours >&2; exit 1; }}\n"
            f"rm -rf -- {root} 2>/dev/null || {{ chmod -R u+rwX -- {root}; rm -rf -- {root}; }}"
        )
        if reply.code:
            raise HpcError(f"Could not remove {self._transport.where}:{self._place}: {reply.complaint}")


async def read_scripts(transport: Transport, patterns: Sequence[str]) -> dict[str, dict[str, bytes]]:
    """The files that each path or glob names, by absolute path. Relative ones start from the home folder."""
    reply = await transport.run(
        f"cd ~; shopt -s nullglob globstar 2>/dev/null; IFS=\n"
        f"for pattern in {' '.join(map(quote_path, patterns))}; do\n"
        "    [[ $pattern = /* ]] || pattern=$PWD/$pattern\n"
        '    if [ -e "$pattern" ]; then set -- "$pattern"; else set -- $pattern; fi\n'
        "    for path; do [ ! -f \"$path\" ] || printf '%s\\0' \"$path\"; done; printf '\\0'\n"
        "done"
    )
    matches: list[list[str]] = [[]]
    for path in reply.out.decode(errors="surrogateescape").split("\0"):
        if path:
            matches[-1].append(path)
        else:
            matches.append([])
    paths = {path for group in matches for path in group}
    found = await RemoteFiles(transport).read(Read(path, MAX_SCRIPT + 1) for path in paths)
    if unreadable := paths - found.keys():
        raise InvalidStage(f"The remote_script {min(unreadable)} on {transport.where} cannot be read. Check its mode.")
    return {pattern: {path: found[path] for path in group} for pattern, group in zip(patterns, matches, strict=False)}


async def read_logs(transport: Transport, requests: Sequence[tuple[str, LogRequest]]) -> list[LogPiece | None]:
    """For each stage folder and request. One command finds the logs that grew, and only those are read."""
    paths = [f"{root}/{layout.log(ask.slot, ask.submission.attempt, ask.stream)}" for root, ask in requests]
    if not paths:
        return []
    listing = await transport.run(f"printf '%s\\0' {join(paths)} | xargs -0 wc -c 2>/dev/null")
    rows = (line.strip().partition(" ") for line in listing.text.splitlines())
    sizes = {path: int(size) for size, _, path in rows if size.isdigit()}
    spans = {}
    for at, (path, (_, ask)) in enumerate(zip(paths, requests, strict=True)):
        if (size := sizes.get(path, 0)) != ask.offset and size:
            # A log that is shorter than it was has been started afresh.
            spans[at] = max(ask.offset if ask.offset < size else 0, size - ask.limit), size
    pieces: list[LogPiece | None] = [None] * len(paths)
    if spans:
        reply = await transport.run(
            "\n".join(
                f"tail -c +{start + 1} {quote(paths[at])} | head -c {end - start} | tr -d '\\0'; printf '\\0'"
                for at, (start, end) in spans.items()
            )
        )
        for (at, (_, end)), data in zip(spans.items(), reply.out.split(b"\0"), strict=False):
            pieces[at] = LogPiece(data, end) if data else None
    return pieces
