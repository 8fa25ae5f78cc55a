"""Reads users' scripts, and running jobs' logs, on a cluster."""

from collections.abc import Sequence
from typing import NamedTuple

from airflow_hpc_provider._core.model.observations import LogPiece, LogRequest
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.files import Read, RemoteFiles
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.shell import join, quote, quote_path
from airflow_hpc_provider.exceptions import ClusterUnreachable, InvalidStage

MAX_SCRIPT = 4 * 1024**2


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


class RemoteInput(NamedTuple):
    #: Absolute.
    path: str
    #: Changes with the size or time of any file in it.
    stamp: str


async def find_inputs(transport: Transport, paths: Sequence[str]) -> dict[str, RemoteInput]:
    """Relative ones start from the home folder. One that cannot be read has no stamp."""
    reply = await transport.run(
        f"cd ~; for path in {' '.join(map(quote_path, paths))}; do\n"
        "    [[ $path = /* ]] || path=$PWD/$path\n"
        '    [ ! -r "$path" ] || find -L "$path" -type f -printf \'%P %s %T@\\n\' | LC_ALL=C sort | cksum\n'
        "    printf '\\0%s\\0' \"$path\"\n"
        "done"
    )
    fields = reply.out.decode(errors="surrogateescape").split("\0")
    if len(fields) != 2 * len(paths) + 1:
        raise ClusterUnreachable(f"{transport.where} could not be asked for the remote inputs: {reply.complaint}")
    found = [RemoteInput(path.rstrip("/"), stamp) for stamp, path in zip(fields[::2], fields[1::2], strict=False)]
    return dict(zip(paths, found, strict=True))


async def read_logs(
    transport: Transport, requests: Sequence[tuple[str, LogRequest]], encoding: str | None
) -> list[LogPiece | None]:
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
            pieces[at] = LogPiece(data, end, encoding) if data else None
    return pieces
