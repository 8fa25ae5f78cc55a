"""Tells whether a packed job still writes anything, as ``time_limits.sh`` does for a plain one."""

import contextlib
import os
import time
from typing import Iterable, Iterator, List, Optional, Tuple

_LOOKS = 5


class Silence:
    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._since = self._looked_at = time.time()
        self._logs: List[int] = []
        self._files: Optional[int] = None

    @property
    def is_due(self) -> bool:
        return time.time() >= self._looked_at + self._limit / _LOOKS

    def is_too_long(self, logs: List[int], folders: Iterable[str]) -> bool:
        """``logs`` are sizes. The folders are searched only while those stay as they were."""
        files = hash(frozenset(_files_in(folders))) if logs == self._logs else None
        self._looked_at = time.time()
        if files is None or files != self._files:
            self._since, self._logs, self._files = self._looked_at, logs, files
        return self._looked_at >= self._since + self._limit


def _files_in(folders: Iterable[str]) -> Iterator[Tuple[str, int, int]]:
    for folder in folders:
        for here, _, names in os.walk(folder):
            for path in (here, *(os.path.join(here, name) for name in names)):
                with contextlib.suppress(OSError):
                    status = os.lstat(path)
                    yield path, status.st_size, status.st_mtime_ns
