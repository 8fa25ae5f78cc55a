"""Cancels the jobs of tasks that Airflow ended while none of our code was running for them.

A thread in each scheduler and triggerer compares the ledgers' copies with their tasks. It only reads the database. For
what must be cancelled it runs this module as a process, so that no login happens in a server that forks workers.
"""

import logging
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from airflow.sdk import conf

from airflow_hpc_provider._airflow import ledger_backup
from airflow_hpc_provider._airflow.compat import cli_process, database, listeners, teams, variables
from airflow_hpc_provider._airflow.compat.database import TaskKey, TaskRow
from airflow_hpc_provider._airflow.compat.supervisor import ENDED_STATES, coordinates
from airflow_hpc_provider._airflow.sweep import deployment
from airflow_hpc_provider._core.engine.decide.progress import live_ids, live_slots
from airflow_hpc_provider._core.model.faults import UnknownFormat
from airflow_hpc_provider._core.model.ledger import Ledger

_INTERVAL = 15
# How many passes each lets go by. The task's own trigger comes first, and a triggerer acts where the scheduler cannot.
_PASSES_TO_WAIT = {listeners.SCHEDULER: 1, listeners.TRIGGERER: 3}
# Sites ban those who keep trying a login that fails.
_FIRST_PAUSE, _PAUSE, _PAUSE_AFTER_A_DAY = 120, 600, 3600
_DAY = 86_400
_MODULE = "airflow_hpc_provider._airflow.sweep.sweeper"

_logger = logging.getLogger(_MODULE)


class _Copy(NamedTuple):
    row: variables.Row
    ledger: Ledger

    @property
    def task(self) -> TaskKey:
        return TaskKey(**coordinates(self.ledger.origin))

    @property
    def dag_version(self) -> str:
        return str(self.ledger.origin.get("dag_version"))


@dataclass
class _Orphan:
    #: The copy as it was found. One that changes is a new orphan.
    text: str
    found_at: float
    due_at: float
    process: subprocess.Popen[bytes] | None = None


class Sweeper:
    def __init__(self, component: object) -> None:
        self._component, self._started_at = component, time.time()
        self._interval = max(conf.getfloat("hpc", "sweep_interval", fallback=_INTERVAL), 0)
        #: By the copy's name, which is a digest of it. None for a copy that cannot be read.
        self._tasks: dict[str, TaskKey | None] = {}
        #: The DAG versions that the database has had. They go when their DAG is deleted.
        self._versions: set[str] = set()
        self._orphans: dict[str, _Orphan] = {}
        self._processes: list[subprocess.Popen[bytes]] = []

    def run(self, stopping: threading.Event) -> None:
        now, trouble = self._started_at, None
        while not stopping.wait(self._interval or _INTERVAL):
            if (passes := _PASSES_TO_WAIT.get(str(listeners.kind_of(self._component)))) is None:
                return
            try:
                # Also when it is turned off, since the other sweeps go by this.
                since = deployment.register(now)
                if self._interval:
                    self._sweep(since, passes * self._interval)
                trouble = None
            except Exception as error:
                if trouble != (trouble := str(error)):
                    _logger.warning("Could not look for HPC jobs whose task has ended: %s", error)
            now = time.time()

    def _sweep(self, since: float, delay: float) -> None:
        self._processes = [process for process in self._processes if process.poll() is None]
        found, now = self._find(), time.time()
        self._orphans = {name: each for name, each in self._orphans.items() if name in found}
        due = defaultdict(list)
        for name, copy in found.items():
            if (orphan := self._orphans.get(name)) is None or orphan.text != copy.row.text:
                orphan = self._orphans[name] = _Orphan(copy.row.text, now, now + delay)
                # Variables can also be imported from another Airflow, with the same DAGs in other versions.
                self._versions.update(database.dag_versions([copy.dag_version]))
                if ledger_backup.began_at(copy.ledger) < since or copy.dag_version not in self._versions:
                    orphan.due_at = float("inf")
                    _logger.warning(
                        "%s has ended, but %s may still run. Nothing shows that this Airflow submitted them, and not "
                        "one whose database it has a copy of. If it did, run `airflow hpc sweep --inherited`.",
                        ledger_backup.title(copy.ledger),
                        live_ids(copy.ledger),
                    )
            if now >= orphan.due_at and orphan.process not in self._processes:
                due[copy.row.team].append(name)
        for names in due.values():
            self._start_cancel({name: self._orphans[name] for name in names}, now)

    def _find(self) -> dict[str, _Copy]:
        """A copy is read once while its task is alive, and an idle Airflow has none."""
        names = variables.names(ledger_backup.PREFIX)
        fresh = _read([name for name in names if name not in self._tasks])
        self._tasks = {name: self._tasks[name] for name in names if name in self._tasks}
        self._tasks |= {name: copy and copy.task for name, copy in fresh.items()}
        self._versions.update(database.dag_versions({copy.dag_version for copy in fresh.values() if copy}))
        rows = database.task_rows([task for task in self._tasks.values() if task])
        ended = ENDED_STATES | {None}
        return _orphans_among(
            [name for name, task in self._tasks.items() if not task or task not in rows or rows[task].state in ended]
        )

    def _start_cancel(self, orphans: Mapping[str, _Orphan], now: float) -> None:
        process = subprocess.Popen([sys.executable, "-P", "-m", _MODULE, *orphans], stdin=subprocess.DEVNULL)
        self._processes.append(process)
        for orphan in orphans.values():
            later = _PAUSE if now < orphan.found_at + _DAY else _PAUSE_AFTER_A_DAY
            orphan.due_at, orphan.process = now + (later if orphan.process else _FIRST_PAUSE), process


def _read(names: Collection[str]) -> dict[str, _Copy | None]:
    """None for a copy that cannot be read."""
    copies: dict[str, _Copy | None] = {}
    for name, row in variables.read(names).items():
        try:
            copies[name] = _Copy(row, ledger_backup.parsed(row.text))
        except UnknownFormat:
            copies[name] = None
    return copies


def _orphans_among(names: Collection[str]) -> dict[str, _Copy]:
    """The copies are read before the states, so that a clear cannot put a new try's jobs in one."""
    copies = {name: copy for name, copy in _read(names).items() if copy and not ledger_backup.is_spared(copy.row.text)}
    rows = database.task_rows([copy.task for copy in copies.values()])
    return {name: copy for name, copy in copies.items() if _is_over(copy.ledger, rows.get(copy.task))}


def _is_over(ledger: Ledger, row: TaskRow | None) -> bool:
    """Airflow also takes the state from a task whose scheduler has died, but only a clear raises ``max_tries``."""
    return row is None or row.state in ENDED_STATES or (row.state is None and row.max_tries != ledger.current.max_tries)


def _cancel(names: Collection[str]) -> None:
    """They are of one team."""
    from airflow_hpc_provider._airflow.sweep import orphans

    since = deployment.register(time.time())
    copies = {
        name: copy for name, copy in _orphans_among(names).items() if ledger_backup.began_at(copy.ledger) >= since
    }
    with teams.acting_for(next((copy.row.team for copy in copies.values()), None)):
        troubles = orphans.cancel({name: copy.ledger for name, copy in copies.items()})
    for name, copy in copies.items():
        if live_slots(copy.ledger):
            _logger.warning("These HPC jobs may still run, and the cancel will be tried again: %s", troubles[name])
        else:
            variables.remove_unless_changed(name, copy.row.text)


if __name__ == "__main__":
    with cli_process.as_server():
        _cancel(sys.argv[1:])
