"""A triggerer may lack the key, the host key or the route that the workers have. Then a worker must watch.

A trigger cannot tell that from an outage, so it hands its stage back, and the worker tries for itself.
"""

import time
from typing import Any
from weakref import WeakKeyDictionary

from airflow_hpc_provider._core.engine.watch.tracker import Log, Observer, Tracker, sentence
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.model.faults import AccessDenied, UnknownHost, UnreadableReply
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

#: After so many crashes or hand-backs in a row, the worker watches.
MOST_TRIGGER_FAILURES = 3
# A worker that has just deferred could reach the cluster so recently that an outage is the less likely cause.
_RECENT, _PATIENCE_AFTER_WORKER = 300, 30
_PATIENCE = 600
# In a true outage, every stage's worker would try to log in. So a cluster's stages are handed back one by one, and
# more slowly once a worker has failed too.
_GAP = 120

_next_turn: WeakKeyDictionary[Watcher, float] = WeakKeyDictionary()


class CutOff(Exception):
    def __init__(self, error: HpcError, since: float) -> None:
        #: The part of the trigger's event that says so.
        self.word = {"why": str(error), "since": since, "kind": _kind_of(error)}


class TriggerTracker(Tracker):
    """Raises ``CutOff`` when it is time to hand the stage back."""

    def __init__(self, watcher: Watcher, ledger: Ledger, log: Log, observer: Observer | None) -> None:
        super().__init__(watcher, ledger, log, observer)
        self._began = time.time()
        if ledger.current.stalled_since is not None:
            _next_turn[watcher] = max(_next_turn.get(watcher, 0), ledger.current.worked_at + _PATIENCE)

    async def look(self, *, by: float | None = None) -> None:
        await super().look(by=by)
        self.ledger.current.stalled_since = None

    def record_outage(self, error: ClusterUnreachable) -> None:
        super().record_outage(error)
        if isinstance(error, UnreadableReply):
            return
        now, current, since = time.time(), self.ledger.current, self._outage_since
        assert since is not None
        if current.stalled_since is None and self.ledger.looked_at < self._began < current.worked_at + _RECENT:
            if _kind_of(error) == "denied" or now >= since + _PATIENCE_AFTER_WORKER:
                raise CutOff(error, since)
        elif now >= max(since + _PATIENCE, _next_turn.get(self.watcher, 0)):
            _next_turn[self.watcher] = now + _GAP
            raise CutOff(error, since)


async def take_back(tracker: Tracker, word: dict[str, Any]) -> bool:
    """On the worker. False if it is an outage after all, which a trigger can wait out."""
    ledger, current = tracker.ledger, tracker.ledger.current
    # The trigger has waited out the grace for a folder that does not show.
    ledger.gone_since = word["since"] - tracker.watcher.scheduler.site.grace_period
    try:
        await tracker.look(by=time.time())
    except ClusterUnreachable as error:
        ledger.gone_since = None
        current.stalled_since, current.worked_at = current.stalled_since or word["since"], time.time()
        current.trigger_crashes = MOST_TRIGGER_FAILURES if word["kind"] == "error" else 0
        tracker.record_outage(error)
        return bool(current.trigger_crashes)
    # A short outage may have passed meanwhile, so the triggerer gets one more chance.
    current.trigger_crashes += MOST_TRIGGER_FAILURES - (word["kind"] == "outage")
    if current.trigger_crashes >= MOST_TRIGGER_FAILURES:
        tracker.log.warning(
            "This worker can follow the jobs, but the triggerer cannot: %s So the task keeps its worker until they "
            "end. To avoid that, give the triggerers the keys, files and network that the workers have.",
            sentence(word["why"]),
        )
    return True


def _kind_of(error: HpcError) -> str:
    if isinstance(error, AccessDenied | UnknownHost):
        return "denied"
    return "outage" if isinstance(error, ClusterUnreachable) else "error"
