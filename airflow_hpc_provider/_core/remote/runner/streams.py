"""What a packed job prints."""

import contextlib
import os
from typing import Optional

from . import processes
from .journal import Journal

# Output is held in memory up to this size. A log that grows larger than the second keeps its file.
BUFFERED, FOLDED = 256 * 1024, 16 * 1024**2


class Stream:
    """Standard output or error. While a job runs on, it has the file that it would have without packing."""

    def __init__(self, pipe: int, path: str) -> None:
        self.pipe, self.size, self._path = pipe, 0, path
        self._buffer, self._written = bytearray(), False
        #: None until the job is warned. Then, whether a shell or a launcher has said that this killed a program.
        self.tells_of_kill: Optional[bool] = None

    def pull(self) -> bool:
        """False at its end."""
        data = os.read(self.pipe, 65536)
        self._buffer += data
        self.size += len(data)
        if self.tells_of_kill is False:
            self.tells_of_kill = bool(processes.KILLED_BY_USR1.search(self._buffer[-len(data) - 50 :]))
        if len(self._buffer) > BUFFERED:
            self.write_out()
        return bool(data)

    def say(self, text: str) -> None:
        self._buffer += ("airflow-hpc: %s\n" % text).encode(errors="replace")
        self.size += 1

    def write_out(self) -> None:
        if self._buffer:
            # The job may have deleted its folder, or filled the disk, which must not stop the others.
            with contextlib.suppress(OSError), open(self._path, "ab" if self._written else "wb") as file:
                file.write(self._buffer)
            self._buffer, self._written = bytearray(), True

    def fold(self, journal: Journal, title: str, keep_file: bool) -> str:
        """Returns its place in the runner's log; a size of -1 if it is in its own file."""
        if self.size > FOLDED or (keep_file and self.size):
            self.write_out()
            journal.send_home(self._path, "/".join(self._path.split("/")[-3:]))
            return "0 -1"
        if self._written:
            with contextlib.suppress(OSError), open(self._path, "rb", opener=at_once) as file:
                self._buffer[:0] = file.read(FOLDED)
                os.unlink(self._path)
        if self._buffer:
            journal.keep("log", ("\n==> %s <==\n" % title).encode(errors="replace"))
        return journal.keep("log", bytes(self._buffer))


def at_once(path: str, flags: int) -> int:
    """A job may have put a pipe there."""
    return os.open(path, flags | os.O_NONBLOCK)
