"""Threads for work that mostly waits for a file server, and that no job need wait for."""

import queue
import threading
from typing import Callable

THREADS, BACKLOG = 4, 32


class Chores:
    def __init__(self) -> None:
        self._queue: "queue.Queue[Callable[[], None]]" = queue.Queue(BACKLOG)
        for _ in range(THREADS):
            threading.Thread(target=self._serve, daemon=True).start()

    def add(self, chore: Callable[[], None]) -> None:
        self._queue.put(chore)

    def finish(self) -> None:
        self._queue.join()

    def _serve(self) -> None:
        while True:
            try:
                self._queue.get()()
            finally:
                self._queue.task_done()
