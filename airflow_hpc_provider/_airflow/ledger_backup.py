"""From Airflow 3.4 a clear empties the task's state store. So a ledger with live jobs has a copy in a Variable."""

import hashlib
import json
import logging
from typing import Any

from airflow.sdk import Variable

from airflow_hpc_provider._airflow.compat.supervisor import coordinates
from airflow_hpc_provider._airflow.compat.version import SINCE_3_4
from airflow_hpc_provider._airflow.state import TaskStore
from airflow_hpc_provider._core.engine.store import LEDGER, load_ledger, manifest_key
from airflow_hpc_provider._core.model.ledger import Ledger

_logger = logging.getLogger(__name__)


class BackedUpStore(TaskStore):
    """The copy serves only to cancel, so it is written only when the live submissions change."""

    _backed_up: tuple[tuple[str, str | None], ...] = ()

    def read(self, key: str) -> str | None:
        text = super().read(key)
        if SINCE_3_4 and key == LEDGER and text:
            self._backed_up = _live(Ledger.load(json.loads(text)))
        return text

    def write(self, key: str, text: str) -> None:
        super().write(key, text)
        if SINCE_3_4 and key == LEDGER and (live := _live(ledger := Ledger.load(json.loads(text)))) != self._backed_up:
            try:
                if live:
                    Variable.set(_name(ledger.origin), text, "Lets a cleared HPC task cancel its old jobs.")
                else:
                    discard(ledger.origin)
                self._backed_up = live
            except Exception as error:
                _logger.warning(
                    "The ledger's copy was not updated. Clear this task only with its state kept: %s", error
                )

    def earlier_ledger(self, task: dict[str, Any], try_number: int) -> Ledger | None:
        """What earlier tries left. If its manifest has gone, the new try cancels its jobs and reuses none."""
        ledger = load_ledger(self)
        if not SINCE_3_4 or try_number == 1:
            return ledger
        if ledger is None and (text := Variable.get(_name(task), default=None)):
            ledger = Ledger.load(json.loads(text))
            self._backed_up = _live(ledger)
        if ledger and ledger.revision and self.read(manifest_key(ledger.revision)) is None:
            ledger.revision = ledger.growth = None
        return ledger


def discard(task: dict[str, Any]) -> None:
    """Blocks."""
    if SINCE_3_4:
        Variable.delete(_name(task))


def _name(task: dict[str, Any]) -> str:
    return "hpc_ledger_" + hashlib.sha256(json.dumps(coordinates(task)).encode()).hexdigest()[:24]


def _live(ledger: Ledger) -> tuple[tuple[str, str | None], ...]:
    return tuple((each.token, each.native_id) for each in ledger.submissions if each.is_live)
