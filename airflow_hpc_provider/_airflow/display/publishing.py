"""The private XCom keys behind the HPC tab. Everything here blocks.

``_hpc_stage`` is written only by a worker: it says whose turn it is and, in the end, holds the last view.
``_hpc_live_<try>`` holds the view until then. XCom has no compare-and-set, so it is by these separate keys that a
trigger which has outlived its try cannot spoil a later try's view, or the last one.
The HPC page reads only a stage's brief, which is beside the live view and, in the end, alone in ``_hpc_brief``.

The keys bypass a custom XCom backend, as Airflow's extra links do, because the REST API cannot read one.
"""

import base64
import functools
import json
import os
import zlib
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from airflow.sdk import BaseXCom

from airflow_hpc_provider._airflow.compat import supervisor
from airflow_hpc_provider._airflow.display import early_results
from airflow_hpc_provider._airflow.display.brief import Brief
from airflow_hpc_provider._airflow.display.xcom import STAGE_STATUS

FORMAT = 1
HEAD, LIVE, BRIEF = "_hpc_stage", "_hpc_live_", "_hpc_brief"
_LEDGER = "_hpc_ledger"


@dataclass(frozen=True)
class ViewSnapshot:
    """The stage at one moment."""

    task: dict[str, Any]
    try_number: int
    #: When a worker last worked on the stage.
    turn: float
    status: dict[str, Any]
    view: dict[str, Any]
    brief: Brief
    #: The board's results have changed since they were last pushed.
    with_results: bool = False


class _AtOnce(Executor):
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(fn(*args, **kwargs))
        return future


def xcom_executor() -> Executor:
    """The one thread for all of this: writes keep their order, and a thousand tasks cannot swamp the triggerer."""
    # Under dag.test(), two calls that overlap break every later one.
    return _AtOnce() if supervisor.runs_in_process() else _executor(os.getpid())


@functools.cache
def _executor(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="airflow-hpc-xcom")


def read_head(task: dict[str, Any]) -> dict[str, Any] | None:
    return _read(task, HEAD)


def read_view(task: dict[str, Any], try_number: int) -> dict[str, Any] | None:
    live = _read(task, _live_key(try_number))
    return live and _unpacked(live["view"])


def leave_results(task: dict[str, Any], try_number: int, text: str) -> None:
    """For the worker that the trigger is about to wake."""
    _write(task, f"_hpc_results_{try_number}", {"files": text})


def take_results(task: dict[str, Any], try_number: int) -> str | None:
    left = _read(task, key := f"_hpc_results_{try_number}")
    supervisor.delete_plain_xcom(task, key)
    return str(left["files"]) if left else None


def leave_ledger(task: dict[str, Any], ledger: dict[str, Any]) -> None:
    _write(task, _LEDGER, {"ledger": _packed(ledger)})


def read_ledger(task: dict[str, Any]) -> dict[str, Any] | None:
    left = _read(task, _LEDGER)
    return left and _unpacked(left["ledger"])


def delete_ledger(task: dict[str, Any]) -> None:
    supervisor.delete_plain_xcom(task, _LEDGER)


def write_as_worker(snapshot: ViewSnapshot, link: str | None, *, last: bool) -> None:
    task, live = snapshot.task, _live_key(snapshot.try_number)
    head = {"try": snapshot.try_number, "turn": snapshot.turn, "status": snapshot.status, "link": link}
    if last:
        _write(task, HEAD, {**head, "view": _packed(snapshot.view)})
        _write(task, BRIEF, _brief_of(snapshot))
    else:
        _write(task, live, {"view": _live_view(snapshot), **_brief_of(snapshot)})
        _write(task, HEAD, {**head, "live": live})
        _push_results(snapshot, lambda: True)
    supervisor.push_xcom(task, STAGE_STATUS, snapshot.status)
    if last:
        supervisor.delete_plain_xcom(task, live)


def write_as_watcher(snapshot: ViewSnapshot, *, with_status: bool) -> int:
    """Returns the size of what it wrote: 0 if the stage has passed into other hands."""
    task = snapshot.task
    if not _is_current(read_head(task), snapshot):
        return 0
    packed = _live_view(snapshot)
    _push_results(snapshot, lambda: _is_current(read_head(task), snapshot))
    if with_status:
        supervisor.push_xcom(task, STAGE_STATUS, snapshot.status)
        # This key is shared with the worker, which may have come between the check and the write.
        head = read_head(task)
        if head and not _is_current(head, snapshot):
            supervisor.push_xcom(task, STAGE_STATUS, head["status"])
    # Last, since a trigger that takes over believes that what the view says has been pushed.
    _write(task, _live_key(snapshot.try_number), {"view": packed, **_brief_of(snapshot)})
    return len(packed) * (2 if snapshot.with_results else 1)


def brief_in(text: str) -> Brief | None:
    """None if it is damaged."""
    try:
        return Brief.model_validate(_unpacked(text))
    except (ValueError, TypeError, zlib.error):
        return None


def _brief_of(snapshot: ViewSnapshot) -> dict[str, str]:
    return {"brief": _packed(snapshot.brief.model_dump(exclude_defaults=True))}


def _live_view(snapshot: ViewSnapshot) -> str:
    return _packed({**snapshot.view, "early": early_results.details(snapshot.view["board"]["results"])})


def _push_results(snapshot: ViewSnapshot, is_current: Callable[[], bool]) -> None:
    """These keys are the worker's too, and a part of the results must not replace the whole."""
    for key, value in (
        early_results.xcom_values(snapshot.view["board"]["results"]).items() if snapshot.with_results else ()
    ):
        if is_current():
            supervisor.push_xcom(snapshot.task, key, value)


def _is_current(head: dict[str, Any] | None, snapshot: ViewSnapshot) -> bool:
    return head is not None and "live" in head and head["try"] == snapshot.try_number and head["turn"] <= snapshot.turn


def _live_key(try_number: int) -> str:
    return f"{LIVE}{try_number}"


def _packed(view: dict[str, Any]) -> str:
    # As one string it is small, is not walked by Airflow's serializer, and can hold any text on any database.
    return base64.b64encode(zlib.compress(json.dumps(view, separators=(",", ":")).encode(), 4)).decode()


def _unpacked(text: str) -> dict[str, Any]:
    return dict(json.loads(zlib.decompress(base64.b64decode(text))))


def _read(task: dict[str, Any], key: str) -> dict[str, Any] | None:
    value = BaseXCom.get_one(key=key, **supervisor.coordinates(task))
    return value if isinstance(value, dict) and value.get("version") == FORMAT else None


def _write(task: dict[str, Any], key: str, value: dict[str, Any]) -> None:
    BaseXCom.set(key=key, value={"version": FORMAT, **value}, **supervisor.coordinates(task))
