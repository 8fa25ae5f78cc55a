"""Takes one of the engine's guards out, to show that the stories miss it."""

import contextlib
import inspect
import textwrap

from airflow_hpc_provider._core.engine import progress, sending, tracker, try_setup
from airflow_hpc_provider._core.engine.packing import news

#: The function that has each, its words there, and what takes their place.
GUARDS = {
    "a token is stored before it is sent": (sending.Sender._submit, "workspace.save(*submissions)", "pass"),
    "a lost reply is looked up": (
        tracker.Tracker.find,
        "await looking.find(self.watcher.scheduler, self.ledger, submission, abandon=abandon)",
        "None",
    ),
    "old jobs end before new ones start": (try_setup.retire, "live_slots(ledger) - keep", "Slots()"),
    "late evidence is waited for": (progress.note_look, "elif seen.provisional and", "elif False and"),
    "a dead node's claims may have started": (news.release, "held if is_blind else held &", "held &"),
}


@contextlib.contextmanager
def without(guard):
    function, words, instead = GUARDS[guard]
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(words) == 1, f"The guard is no longer these words of {function.__qualname__}: {words}"
    made = {}
    exec(source.replace(words, instead), function.__globals__, made)
    whole, function.__code__ = function.__code__, made[function.__name__].__code__
    try:
        yield
    finally:
        function.__code__ = whole
