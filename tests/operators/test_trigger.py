import asyncio

import pytest

from airflow_hpc_provider.models.ledger import Ledger
from airflow_hpc_provider.triggers.local import LocalTrigger


def test_a_cancel_while_the_connection_is_read_keeps_the_message_by_which_airflow_calls_on_kill(monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_HERE", '{"conn_type": "local"}')
    trigger = LocalTrigger(ledger=Ledger(stage_name="s", scheduler="local", conn_id="here").dump())

    async def as_airflow():
        with pytest.raises(asyncio.CancelledError, match="marked failed"):
            await anext(trigger.run())

    async def cancel_at_once():
        running = asyncio.create_task(as_airflow())
        await asyncio.sleep(0)
        running.cancel("marked failed")
        await running

    asyncio.run(cancel_at_once())
