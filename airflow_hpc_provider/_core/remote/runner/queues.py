"""A queue of like jobs, from which all of a stage's runners take. Each job goes to one of them."""

import array
import collections
import functools
import json
import os
import time
from typing import Any, Deque, Dict, List, Optional, Set

from .journal import Journal
from .shares import Need

# Short jobs are claimed for this many seconds ahead, since each claim costs the file server a few calls.
AHEAD = 0.5


class Queue:
    def __init__(self, root: str, folder: str) -> None:
        with open(folder + "/plan") as file:
            self.plan: Dict[str, Any] = dict({"scratch": None, "tasks": 1, "nodes": 1, "avoid": []}, **json.load(file))
        #: What each of its jobs takes of each of its nodes.
        self.need = Need(self.plan["cpus"] * self.plan["tasks"], self.plan["memory"], self.plan["gpus"])
        #: The seconds before a time limit that its jobs need, to bring their files back from scratch.
        self.margin: int = self.plan["scratch"]["margin"] if self.plan["scratch"] else 0
        self.token = os.path.basename(folder)
        self.revision = root + "/revisions/" + self.plan["revision"]
        #: Claimed by this runner, and not started.
        self.held: Deque[int] = collections.deque()
        #: Where jobs come after others: those whose parents have all completed.
        self.ready: Deque[int] = collections.deque()
        #: By the GPUs that a job has, the shell text that sets its share's variables.
        self.exports: Dict[str, str] = {}
        self.cancelled: Set[int] = set()
        self._folder, self._marks_read = folder, 0
        self._slots = _numbers(self.plan["slots"])
        self._next = 0
        self._seconds: Optional[float] = None

    @property
    def has_work(self) -> bool:
        return bool(self.held or (self.ready if self.plan["parents"] else self._next < len(self._slots)))

    def took(self, seconds: float) -> None:
        self._seconds = seconds if self._seconds is None else 0.8 * self._seconds + 0.2 * seconds

    def claim(self, free: int, lanes: int, journal: Journal) -> None:
        """For ``free`` of the ``lanes`` in which its jobs can run here."""
        slots = self._claim_ready(free) if self.plan["parents"] else self._claim_next(free, lanes)
        if slots:
            # Whatever happens to this node, a job that is in no claim on record has then never been started.
            journal.tell(["claim", self.token, *slots])
            journal.sync(now=True)
            self.held.extend(slots)
            # After the claim: whoever marks a job and then finds it unclaimed knows that it will not start.
            self.read_marks()

    def read_marks(self) -> None:
        with open(self._folder + "/cancelled", "rb", 0) as file:
            file.seek(self._marks_read)
            lines = file.read().rpartition(b"\n")[0]
        if lines:
            self._marks_read += len(lines) + 1
            self.cancelled.update(_numbers(lines.decode().replace("\n", ",")))
            if len(self.cancelled) >= len(self._slots):
                self._next = len(self._slots)
                self.ready.clear()

    def definition(self, slot: int) -> Dict[str, Any]:
        lines = _definitions("%s/packed/%d" % (self.revision, slot // self.plan["per_file"]))
        found: Dict[str, Any] = json.loads(lines[slot].decode())
        return found

    def _claim_next(self, free: int, lanes: int) -> List[int]:
        """One file is named for the position of the next job. Of all who try to rename it, one succeeds."""
        name = self._folder + "/claims/next-%d"
        while self._next < len(self._slots):
            ahead = 0 if self._seconds is None else int(lanes * AHEAD / max(self._seconds, 0.001))
            until = min(self._next + max(free, min(ahead, (len(self._slots) - self._next) // 8)), len(self._slots))
            try:
                os.rename(name % self._next, name % until)
            except FileNotFoundError:
                names = os.listdir(self._folder + "/claims")
                found = max([int(each[5:]) for each in names if each.startswith("next-")] + [self._next])
                if found == self._next:
                    time.sleep(0.1)
                    return []
                self._next = found
            else:
                first, self._next = self._next, until
                return list(self._slots[first:until])
        return []

    def _claim_ready(self, free: int) -> List[int]:
        """They become ready in any order, so each has a claim of its own."""
        slots: List[int] = []
        while self.ready and len(slots) < free:
            slot = self.ready.popleft()
            try:
                os.symlink("claimed", "%s/claims/%d" % (self._folder, slot))
            except FileExistsError:
                continue
            slots.append(slot)
        return slots


def _numbers(ranges: str) -> "array.array[int]":
    numbers = array.array("L")
    for part in filter(None, ranges.split(",")):
        first, _, last = part.partition("-")
        numbers.extend(range(int(first), int(last or first) + 1))
    return numbers


@functools.lru_cache(maxsize=8)
def _definitions(path: str) -> Dict[int, bytes]:
    with open(path, "rb") as file:
        return {int(slot): text for slot, _, text in (line.partition(b" ") for line in file)}
