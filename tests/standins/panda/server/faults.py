"""Spoils calls to PanDA on a test's order."""

import socket
import threading
from dataclasses import dataclass

import flask

KINDS = {
    "lost": "takes effect; the connection closes with no reply",
    "garbled": "takes effect; the reply is HTTP 200 with a web page",
    "late": "the connection closes with no reply; takes effect when faults are lifted",
    "dropped": "no effect; the connection closes with no reply",
    "hangs": "no effect; silence until faults are lifted, and then the connection closes",
    "refused": "no effect; HTTP 200 with the command's own form of refusal",
    "fails": "no effect; HTTP 503",
    "forbidden": "no effect; HTTP 403, as for bad credentials",
    "garbage": "no effect; HTTP 200 with a web page",
}
PAGE = "<html><body>Maintenance 2041, back at 14:30</body></html>"


@dataclass
class Fault:
    command: str
    kind: str
    times: int | None
    after: int
    caller: str


class Faults:
    def __init__(self):
        self._lock = threading.Lock()
        self._armed, self._late = [], []
        self._lifted = threading.Event()

    def arm(self, **fields):
        if fields["kind"] not in KINDS:
            raise ValueError(f"No fault is called {fields['kind']!r}. Choose from: {KINDS}")
        with self._lock:
            self._armed.append(Fault(**fields))

    def clear(self):
        """Disarm everything, and return the calls that were being kept back."""
        with self._lock:
            late, self._armed, self._late = self._late, [], []
            self._lifted.set()
            self._lifted = threading.Event()
        return late

    def lift(self):
        for act in self.clear():
            act()

    def answer(self, command, caller, act, refusal):
        """Give the reply of `act()`, unless a fault is due."""
        with self._lock:
            kind, lifted = self._take(command, caller), self._lifted
            if kind == "late":
                self._late.append(act)
        if kind is None:
            return act()
        if kind in ("lost", "garbled"):
            act()
        if kind == "hangs":
            lifted.wait()
        if kind in ("lost", "late", "dropped", "hangs"):
            flask.request.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        return {
            "refused": refusal,
            "fails": ("Service Unavailable", 503),
            "forbidden": ("ERROR : Token authentication failed.", 403),
        }.get(kind, PAGE)

    def _take(self, command, caller):
        for fault in self._armed:
            if fault.command not in (command, "*") or fault.caller != caller or fault.times == 0:
                continue
            if fault.after:
                fault.after -= 1
                continue
            if fault.times is not None:
                fault.times -= 1
            return fault.kind
        return None
