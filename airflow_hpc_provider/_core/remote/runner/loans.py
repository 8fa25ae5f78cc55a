"""Gets a packed job its share of other nodes.

Jobs of N nodes start on every Nth, whose runner borrows from the next N - 1. It asks them one by one and upwards, so no
two runners can wait for each other. Each appends lines of JSON to its ``<node>.loans``, which the others read::

    ["ask", LOAN, LENDER, SHARE]    with the same GPUs on each node, since some mpirun copy its variables to all
    ["lend", LOAN, GPU_VARIABLES]
    ["return", LOAN]
    ["bye"]
"""

import collections
import contextlib
import itertools
import json
import time
from typing import Any, Dict, Iterator, List, Optional, Set

from .queues import Queue
from .shares import Need, Pool, Share

LOAN_EVERY = 0.1


class Loan:
    def __init__(self, name: str, queue: Queue, share: Share, gpus: Dict[int, Dict[str, str]]) -> None:
        self.name, self.queue, self.share = name, queue, share
        #: For each node that it has so far, the variables for its GPUs there.
        self.gpus = gpus


class Loans:
    def __init__(self, run: str, number: int, nodes: int, pool: Pool) -> None:
        self._run, self._number, self._nodes, self._pool = run, number, nodes, pool
        self._names = ("%d.%d" % (number, each) for each in itertools.count())
        self._offsets: Dict[int, int] = collections.defaultdict(int)
        self._exchange_at = 0.0
        self._gone: Set[int] = set()
        #: The runners that may ask this one.
        self._borrowers: Set[int] = set()
        self._asked: "collections.OrderedDict[str, Share]" = collections.OrderedDict()
        self._lent: Dict[str, Share] = {}
        #: The one that it is gathering.
        self.open: Optional[Loan] = None

    @property
    def is_asked(self) -> bool:
        """Then it starts no job of its own, or there might never be room."""
        return bool(self._asked)

    @property
    def may_be_asked(self) -> bool:
        return bool(self._borrowers - self._gone)

    def leads(self, width: int) -> bool:
        """Whether jobs of so many nodes start here. Otherwise it may be asked for them from now on."""
        first = self._number - self._number % width
        if first != self._number and first + width <= self._nodes:
            self._borrowers.add(first)
        return first == self._number and first + width <= self._nodes

    def can_lead(self, width: int) -> bool:
        return not self.open and self._gone.isdisjoint(range(self._number + 1, self._number + width))

    def begin(self, queue: Queue) -> None:
        share = self._pool.take(queue.need)
        self.open = Loan(next(self._names), queue, share, {self._number: self._pool.gpu_variables(share)})
        self._say("ask", self.open.name, self._number + 1, share)

    def exchange(self) -> Optional[Loan]:
        """Answer the others, and return the open loan once it is whole."""
        if not (self.open or self._borrowers) or time.time() < self._exchange_at:
            return None
        loan, self._exchange_at = self.open, time.time() + LOAN_EVERY
        lender = max(loan.gpus) + 1 if loan else None
        for number in sorted(self._borrowers.union([lender] if lender else ()) - self._gone):
            for word, *rest in self._read(number):
                if word == "bye":
                    self._gone.add(number)
                elif word == "ask" and rest[1] == self._number:
                    self._asked[rest[0]] = Share(Need(*rest[2][0]), rest[2][1])
                elif word == "return":
                    self._asked.pop(rest[0], None)
                    if rest[0] in self._lent:
                        self._pool.give(self._lent.pop(rest[0]))
                elif word == "lend" and loan and rest[0] == loan.name:
                    loan.gpus[number] = rest[1]
                    if len(loan.gpus) < loan.queue.plan["nodes"]:
                        self._say("ask", loan.name, number + 1, loan.share)
        for name, share in list(self._asked.items()):
            if self._pool.take_exactly(share):
                self._lent[name] = self._asked.pop(name)
                self._say("lend", name, self._pool.gpu_variables(self._lent[name]))
        if loan and len(loan.gpus) == loan.queue.plan["nodes"]:
            self.open = None
            return loan
        if loan and lender in self._gone:
            self.give_back(loan)
        return None

    def give_back(self, loan: Loan) -> None:
        self.open = None if loan is self.open else self.open
        self._pool.give(loan.share)
        self._say("return", loan.name)

    def close(self) -> None:
        if self._nodes > 1:
            self._say("bye")

    def _say(self, *words: object) -> None:
        # Other machines see what a file had when it was last closed.
        with open("%s/%d.loans" % (self._run, self._number), "a") as file:
            file.write(json.dumps(words) + "\n")

    def _read(self, number: int) -> Iterator[List[Any]]:
        with contextlib.suppress(FileNotFoundError), open("%s/%d.loans" % (self._run, number), "rb") as file:
            file.seek(self._offsets[number])
            for line in file:
                if line.endswith(b"\n") and b"\0" not in line:
                    self._offsets[number] += len(line)
                    yield json.loads(line.decode())
                else:
                    return
