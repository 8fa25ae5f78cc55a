"""Reads users' scripts, and running jobs' logs, on a cluster."""

import itertools
from collections.abc import Container, Sequence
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


class RemoteMember(NamedTuple):
    path: str
    is_folder: bool
    size_and_time: str


class RemoteInput(NamedTuple):
    #: Absolute. For a glob, its last fixed folder.
    path: str
    #: Changes with the size or time of any file in it.
    stamp: str
    #: Below ``path``: what a glob names; and, where it was asked for, that and all in it.
    matches: Sequence[str] = ()
    members: Sequence[RemoteMember] = ()


# For each input: its path, its stamp, its matches and an empty field, its members and an empty field.
_FIND = r"""
cd ~; shopt -s nullglob globstar 2>/dev/null; IFS=
hpc_each() { printf '%s\0' "${hpc_matches[@]}" | xargs -0 sh -c 'find -L "$@" '"$1"' -printf "$0"' "$2"; }
hpc_find() {
    local hpc_path=$1 hpc_top=${1%%[*?[]*} hpc_matches=()
    [[ $1 = /* ]] || hpc_path=$PWD/$1 hpc_top=$PWD/$hpc_top
    if [ -r "$hpc_path" ]; then
        printf '%s\0' "$hpc_path"
        find -L "$hpc_path" -type f -printf '%P %s %T@\n' | LC_ALL=C sort | cksum
        printf '\0\0'
        [ -z "$2" ] || find -L "$hpc_path" -mindepth 1 -printf '%y %s %T@ ./%P\0'
    elif hpc_top=${hpc_top%/*}/ && [ ! -e "$hpc_path" ] && cd "$hpc_top" 2>/dev/null &&
        for hpc_match in ./${hpc_path#"$hpc_top"}; do [ ! -r "$hpc_match" ] || hpc_matches+=("${hpc_match%/}"); done &&
        [ "${#hpc_matches[@]}" != 0 ]; then
        printf '%s\0' "$hpc_top"
        hpc_each '-type f' '%p %s %T@\n' | LC_ALL=C sort | cksum
        printf '\0%s' "${hpc_matches[@]}" ''; printf '\0'
        [ -z "$2" ] || hpc_each '' '%y %s %T@ %p\0'
    else
        printf '%s\0' "$hpc_path" '' ''
    fi
    printf '\0'; cd ~
}
"""


async def find_inputs(transport: Transport, paths: Sequence[str], listed: Container[str]) -> dict[str, RemoteInput]:
    """Paths or globs, of which relative ones start from the home folder. One that names nothing has no stamp."""
    calls = "".join(f"hpc_find {quote_path(path)} {'1' * (path in listed)}\n" for path in paths)
    reply = await transport.run(f"{_FIND}{calls}printf end")
    if not reply.out.endswith(b"\0end"):
        raise ClusterUnreachable(f"{transport.where} could not be asked for the remote inputs: {reply.complaint}")
    fields = iter(reply.out.decode(errors="surrogateescape").split("\0"))

    def following() -> RemoteInput:
        path, stamp = next(fields).rstrip("/"), next(fields)
        matches = [each.removeprefix("./") for each in itertools.takewhile(bool, fields) if each != "."]
        rows = (each.split(" ", 3) for each in itertools.takewhile(bool, fields))
        members = [RemoteMember(name[2:], kind == "d", f"{size} {time}") for kind, size, time, name in rows if name[2:]]
        return RemoteInput(path, stamp, matches, members)

    return {path: following() for path in paths}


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
