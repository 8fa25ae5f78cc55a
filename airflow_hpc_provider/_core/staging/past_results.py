"""Brings the newest list of results from each of many stage folders, in one round trip."""

import gzip
import json
import math
import tarfile
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.shell import join
from airflow_hpc_provider.exceptions import ClusterUnreachable

#: What reading a list's jobs may raise. Any job of the account could have written to it.
DAMAGED = (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError, AttributeError)
_NEWEST = f"""
shopt -s nullglob
for hpc_root; do
    hpc_newest=
    for hpc_file in "$hpc_root"/{layout.all_results("*")}; do
        [[ ! $hpc_file -nt $hpc_newest ]] || hpc_newest=$hpc_file
    done
    [ ! -r "$hpc_newest" ] || printf '%s\\0' "$hpc_newest"
done"""


async def fetch(transport: Transport, roots: Sequence[str], since: float | None) -> IO[bytes]:
    """An archive for ``lists_in``, which the caller closes. It may leave out lists from before ``since``."""
    # By their age, so that the cluster's clock does not matter.
    minutes = None if since is None else math.ceil((time.time() - since) / 60) + 60
    recent = f""" | xargs -0 -r sh -c 'find "$@" -mmin -{minutes} -print0' sh""" if minutes else ""
    archive = tempfile.TemporaryFile()  # noqa: SIM115

    async def take(chunk: bytes) -> None:
        archive.write(chunk)

    reply = await transport.run(f"set -- {join(roots)}{_NEWEST}{recent} | tar -cPf - --null -T -", sink=take)
    if not archive.tell():
        archive.close()
        raise ClusterUnreachable(f"The results on {transport.where} could not be read: {reply.complaint}")
    archive.seek(0)
    return archive


def lists_in(archive: IO[bytes]) -> Iterator[tuple[str, float, Iterator[dict[str, Any]]]]:
    """Each stage's folder, the time at which its list was written, and its jobs."""
    with tarfile.open(fileobj=archive, mode="r:") as members:
        for member in members:
            if member.isfile() and (file := members.extractfile(member)):
                yield member.name.rsplit("/", 2)[0], member.mtime, map(json.loads, gzip.GzipFile(fileobj=file))
