"""A stage folder's list of the secrets that its logs may hold. It outlasts the ledger, and only grows."""

import json
from collections.abc import Sequence

from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.shell import quote


def noting(references: Sequence[str]) -> str:
    """Shell text, for the stage folder. With no references it still makes the file, which then says so."""
    line = quote(json.dumps(list(references)))
    return f"{{ grep -qsxF {line} {layout.HIDDEN} || printf '%s\\n' {line} >>{layout.HIDDEN}; }}"


async def read(transport: Transport, root: str) -> list[str] | None:
    """None if the list is missing or damaged."""
    reply = await transport.run(f"cat {quote(f'{root}/{layout.HIDDEN}')}")
    try:
        found = {str(each) for line in reply.out.splitlines() for each in json.loads(line)}
    except (ValueError, TypeError):
        return None
    return sorted(found) if reply.out and not reply.code else None
