"""Switches one of the engine's guards off, to show that the stories miss it."""

from unittest import mock

from airflow_hpc_provider._core.engine.backends import base, polling
from airflow_hpc_provider._core.engine.decide import progress, runner_events
from airflow_hpc_provider._core.engine.steps import try_setup
from airflow_hpc_provider._core.model.slots import Slots

#: The function that is each, and what takes its place.
GUARDS = {
    "a token is stored before it is sent": (base, "store_tokens", lambda *_: None),
    "a lost reply is looked up": (polling, "find", mock.AsyncMock(return_value=None)),
    "old jobs end before new ones start": (try_setup, "_obsolete", lambda *_: Slots()),
    "late evidence is waited for": (progress, "_may_get_evidence", lambda *_: False),
    "a dead node's claims may have started": (
        runner_events,
        "_may_have_started",
        lambda held, queue, _: held & queue.running,
    ),
}


def without(guard):
    return mock.patch.object(*GUARDS[guard])
