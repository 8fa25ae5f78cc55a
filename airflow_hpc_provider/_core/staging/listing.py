"""Finds the stage folders on a cluster, and changes nothing there."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.shell import join, quote_path
from airflow_hpc_provider.exceptions import ClusterUnreachable

# Five fields a folder, each ended by a NUL; then when its parts last changed, from GNU's stat or BSD's.
_LIST = f"""
hpc_parts=()
for hpc_root; do
    [ ! -L "$hpc_root" ] && [ -O "$hpc_root" ] && [ -f "$hpc_root/{layout.ORIGIN}" ] || continue
    cd -- "$hpc_root" 2>/dev/null || continue
    hpc_origin=; read -r -n 8192 hpc_origin <{layout.ORIGIN}
    hpc_markers=({layout.ANY_MARKER}) hpc_tokens=({layout.token_dir("*")})
    hpc_records=({layout.record("*", 1)})
    printf '%s\\0' "$hpc_root" "$hpc_origin" "${{hpc_markers[*]}}" "${{hpc_tokens[*]}}" "${{hpc_records[*]}}"
    hpc_parts+=("$hpc_root" "$hpc_root"/{layout.ends_dir("*")})
done
[ ${{#hpc_parts[@]}} != 0 ] || exit 0
if stat -c %Y / >/dev/null 2>&1; then set -- -c '%Y %n'; else set -- -f '%m %N'; fi
printf '%s\\0' "${{hpc_parts[@]}}" | xargs -0 stat "$@"
exit 0
"""
_TOKEN = re.compile(r"\b[0-9a-f]{16}\b")
_CHANGE = re.compile(rf"^(\d+) (.*?)(?:/{layout.ends_dir('[^/]+')})?$", re.MULTILINE)


@dataclass(frozen=True)
class StageFolder:
    path: str
    #: What it says of its stage and task. Anybody who shares the account may have written that.
    origin: dict[str, Any]
    #: This release knows its layout.
    readable: bool
    tokens: frozenset[str]
    #: Those of the tokens whose first job has left an exit record.
    recorded: frozenset[str]
    #: When a job last ended in it, or else when it was made. None if that could not be had.
    changed_at: float | None


async def list_folders(transport: Transport, work_dir: str, others: Iterable[str]) -> list[StageFolder]:
    """The account's own stage folders in ``work_dir``, and those of the absolute paths ``others`` that exist."""
    reply = await transport.run(
        f"shopt -s nullglob; cd ~; set -- {join(others)}\n"
        f'if CDPATH= cd -- {quote_path(work_dir)} 2>/dev/null; then set -- "$@" "${{PWD%/}}"/*; fi{_LIST}'
    )
    *fields, changes = reply.out.decode(errors="surrogateescape").split("\0")
    if reply.code or len(fields) % 5:
        raise ClusterUnreachable(f"The folders in {transport.where}:{work_dir} could not be listed: {reply.complaint}")
    changed: dict[str, float] = {}
    for moment, path in _CHANGE.findall(changes):
        changed[path] = max(changed.get(path, 0), float(moment))
    folders = {
        path: StageFolder(
            path=path,
            origin=_mapping(origin),
            readable=markers == layout.MARKER,
            tokens=frozenset(_TOKEN.findall(tokens)),
            recorded=frozenset(_TOKEN.findall(records)),
            changed_at=changed.get(path),
        )
        for path, origin, markers, tokens, records in zip(*[iter(fields)] * 5, strict=True)
        if markers
    }
    return list(folders.values())


def _mapping(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
