"""Tries what a stage does in its folder."""

import re

from airflow_hpc_provider._core.model.findings import Finding
from airflow_hpc_provider._core.model.units import show_size
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.shell import quote_path

_NO_TAR = 90
_LITTLE_SPACE = 100 * 1024**2

# All that a stage does in its folder: unpack an archive, rename, and claim a token with a link.
_TRY_FOLDER = f"""
cd ~; mkdir -p -- "$hpc_work" && CDPATH= cd -- "$hpc_work" && hpc_try=$(mktemp -d "$PWD/.check-XXXXXX") || exit
trap 'rm -rf -- "$hpc_try"' EXIT
pwd; df -Pk . 2>/dev/null | tail -n 1
cd "$hpc_try" && echo text >draft && mv draft file && ln -sn 1 owner && mkdir out || exit
tar -czf - file | tar -xzmo -f - -C out && [ -s out/file ] || exit {_NO_TAR}
"""


async def try_work_folder(transport: Transport, work_dir: str) -> Finding:
    name = "work folder"
    elsewhere = "Set the connection's work_dir to a folder that you can write, with space, which the nodes share."
    reply = await transport.run(f"hpc_work={quote_path(work_dir)}{_TRY_FOLDER}")
    if reply.code == _NO_TAR:
        remedy = "Ask the site for tar and gzip on the login node's default PATH."
        return Finding(name, "failed", f"An archive cannot be unpacked: {reply.complaint}", remedy)
    if reply.code:
        return Finding(name, "failed", f"{work_dir} cannot be written: {reply.complaint}", elsewhere)
    path, _, usage = reply.text.partition("\n")
    space = re.search(r"\s(\d+)\s+\d+%", usage)
    if not space:
        return Finding(name, "ok", f"{path} is writable")
    free = int(space[1]) * 1024
    detail = f"{path} is writable, with {show_size(free)} free"
    return Finding(name, "warning", detail, elsewhere) if free < _LITTLE_SPACE else Finding(name, "ok", detail)
