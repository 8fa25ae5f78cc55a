"""The script by which a job takes files that are on its cluster already. ``remote/upstream.sh`` has its functions."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

from airflow_hpc_provider._core.model.manifest import Bundle
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.transports.shell import join

_AT_ONCE = 200
_Item = TypeVar("_Item")


def script(bundle: Bundle) -> bytes:
    """With a process for each folder, or for each file that gets another name."""
    linked, copies, modes = set(bundle.linked), defaultdict[str, list[str]](list), defaultdict[int, list[str]](list)
    links = []
    for file in bundle.files:
        source, (folder, name) = str(file.source), posixpath.split(f"./{file.path}")
        if file.path in linked:
            links.append(["hpc_borrow", file.path, source, str(int(layout.is_stage_file(source)))])
        else:
            copies[f"{folder}/" if name == posixpath.basename(source) else file.path].append(source)
            modes[file.mode or 0o644].append(f"./{file.path}")
    folders = {posixpath.dirname(f"./{file.path}") for file in bundle.files}
    calls = [
        *(["hpc_folders", *some] for some in _pieces(sorted(folders - {"."}))),
        *(["hpc_fetch", path, *some] for path, sources in copies.items() for some in _pieces(sources)),
        *(["hpc_modes", f"{mode:o}", *some] for mode, paths in modes.items() for some in _pieces(paths)),
        *links,
    ]
    for files in _pieces(bundle.files):
        facts = " ".join(f"{file.size} {(file.mtime_ns or 0) // 10**9}" for file in files)
        calls.append(["hpc_expect", facts, *(str(file.source) for file in files)])
    return "\n".join(["hpc_uncopied=", *map(join, calls), '[ -z "$hpc_uncopied" ]\n']).encode()


def _pieces(items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    return (items[start : start + _AT_ONCE] for start in range(0, len(items), _AT_ONCE))
