"""What a runner writes: three files that only grow, whatever the number of its jobs.

``<node>.log`` has the jobs' output, ``<node>.results`` their exit records and objectives, and ``<node>.events``::

    on HOST
    claim TOKEN SLOT...
    start TOKEN SLOT TIME
    end TOKEN SLOT OUTCOME CODE START END PEAK_BYTES, and the offset and size of: record, objectives, stdout, stderr
    note TEXT
    again         the scheduler has started the allocation a second time
    bye

The outcome ``cut`` means that the allocation was told to end, which only the scheduler can explain.
"""

import contextlib
import glob
import os
import tarfile
import time
from typing import Dict, Iterable, Iterator, Optional, Tuple

SYNC_EVERY = 1
# A runner that is killed says no goodbye, so a live one keeps the time of its events fresh.
TOUCH_EVERY, DEAD_AFTER = 15, 60


class Journal:
    def __init__(self, prefix: str, returned: Optional[str]) -> None:
        """Where no folder is shared, ``returned`` is an archive for all that must go home."""
        self.returned = tarfile.open(returned, "w:gz", dereference=True) if returned else None  # noqa: SIM115
        self.path = prefix + ".events"
        self._files = {kind: open(prefix + "." + kind, "ab") for kind in ("log", "results", "events")}  # noqa: SIM115
        self._synced_at, self._touched_at, self._dirty = 0.0, 0.0, False

    def keep(self, kind: str, data: bytes) -> str:
        """Returns its offset and size."""
        file = self._files[kind]
        place = "%d %d" % (file.tell(), len(data))
        file.write(data)
        return place

    def tell(self, words: Iterable[object]) -> None:
        """What it points to is written first."""
        self._files["events"].write(" ".join(map(str, words)).encode() + b"\n")
        for file in self._files.values():
            file.flush()
        self._dirty = True

    def send_home(self, path: str, name: str) -> None:
        with contextlib.suppress(OSError):
            if self.returned:
                self.returned.add(path, name)

    def close(self, root: str) -> None:
        self.tell(["bye"])
        self.sync(now=True)
        if self.returned:
            for file in self._files.values():
                self.send_home(file.name, os.path.relpath(file.name, root))
            self.returned.close()

    def sync(self, now: bool = False) -> None:
        """Until then, other machines may not see what was written, and it is lost with this one."""
        if self._dirty and (now or time.time() > self._synced_at + SYNC_EVERY):
            for file in self._files.values():
                os.fdatasync(file.fileno())
            self._synced_at, self._dirty = time.time(), False
        if time.time() > self._touched_at + TOUCH_EVERY:
            self._touched_at = time.time()
            os.utime(self._files["events"].fileno())


class Others:
    """Follows the stage's other runners, past and present."""

    def __init__(self, runs: str, own: str) -> None:
        self._pattern, self._own = glob.escape(runs) + "/*/*.events", own
        self._offsets: Dict[str, int] = {}

    def hosts(self) -> Iterator[str]:
        """Of those that are at work. Both times are the file server's."""
        since = os.path.getmtime(self._own) - DEAD_AFTER
        for path in glob.glob(self._pattern):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                kind, _, host = file.readline(512).decode(errors="replace").partition(" ")
                file.seek(-len(b"\nbye\n"), os.SEEK_END)
                if kind == "on" and file.read() != b"\nbye\n" and os.fstat(file.fileno()).st_mtime > since:
                    yield host.strip()

    def completed(self) -> Iterator[Tuple[str, int]]:
        """The token and slot of each job that they have completed since the last time."""
        for path in glob.glob(self._pattern):
            if path == self._own or self._offsets.setdefault(path, 0) < 0:
                continue
            with open(path, "rb") as file:
                file.seek(self._offsets[path])
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    self._offsets[path] = -1 if line == b"bye\n" else self._offsets[path] + len(line)
                    words = line.split()
                    if words[:1] == [b"end"] and words[3:4] == [b"completed"]:
                        yield words[1].decode(), int(words[2])
