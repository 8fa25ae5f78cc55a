"""Takes a ledger to a trigger: in its arguments, or through XCom if it is too large for those."""

import asyncio
import contextlib
import contextvars
from collections.abc import Mapping
from typing import Any

from airflow_hpc_provider._airflow.compat import supervisor
from airflow_hpc_provider._airflow.display import publishing
from airflow_hpc_provider._core.engine.state.store import ledger_text
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider.exceptions import HpcError

# MySQL holds 65,535 bytes of a trigger's arguments, which Airflow first wraps and encrypts.
_MOST_CHARACTERS = 20_000


def arguments(ledger: Ledger) -> dict[str, Any]:
    if len(ledger_text(ledger)) <= _MOST_CHARACTERS:
        return {"ledger": ledger.dump()}
    publishing.leave_ledger(ledger.origin, ledger.dump())
    return {
        "ledger_of": supervisor.coordinates(ledger.origin),
        "stage_id": ledger.stage_id,
        "try_number": ledger.current.number,
    }


async def load(arguments: Mapping[str, Any]) -> Ledger:
    if "ledger_of" not in arguments:
        return Ledger.load(arguments.get("ledger"))
    reading = publishing.xcom_executor().submit(
        contextvars.copy_context().run, publishing.read_ledger, arguments["ledger_of"]
    )
    ledger = Ledger.load(stored) if (stored := await asyncio.wrap_future(reading)) else None
    # A trigger that has outlived its try must not take the next one's jobs for its own.
    if ledger is None or (ledger.stage_id, ledger.current.number) != (arguments["stage_id"], arguments["try_number"]):
        raise HpcError("The copy of the stage's ledger has gone from XCom. A worker will make another.")
    return ledger


def discard(ledger: Ledger) -> None:
    """When the stage has ended."""
    if len(ledger_text(ledger)) > _MOST_CHARACTERS:
        with contextlib.suppress(Exception):
            publishing.delete_ledger(ledger.origin)
