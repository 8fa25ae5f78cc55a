import asyncio
import threading

import pytest
from airflow.secrets.environment_variables import EnvironmentVariablesBackend

from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider.triggers.local import LocalTrigger


def test_a_cancel_while_the_connection_is_read_keeps_the_message_by_which_airflow_calls_on_kill(monkeypatch):
    asked, answer = threading.Event(), threading.Event()

    def slow_backend(*args, **kwargs):
        asked.set()
        answer.wait(60)
        return '{"conn_type": "local"}'

    monkeypatch.setattr(EnvironmentVariablesBackend, "get_conn_value", slow_backend)
    trigger = LocalTrigger(ledger=Ledger(stage_name="s", scheduler="local", conn_id="here").dump())

    async def run_trigger():
        with pytest.raises(asyncio.CancelledError, match="marked failed"):
            await anext(trigger.run())

    async def mark():
        running = asyncio.create_task(run_trigger())
        assert await asyncio.to_thread(asked.wait, 60)
        running.cancel("marked failed")
        try:
            await running
        finally:
            answer.set()

    asyncio.run(mark())
