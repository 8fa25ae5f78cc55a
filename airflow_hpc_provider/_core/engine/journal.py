"""A list in a store, to which adding costs the same however long it is."""

import json
from collections.abc import Sequence
from typing import Any

from airflow_hpc_provider._core.engine.store import Store
from airflow_hpc_provider.exceptions import HpcError

_PAGE = 64


class Journal:
    """The ledger holds its length. So an entry counts from the ledger's next write, and a crash loses it whole."""

    def __init__(self, store: Store, name: str, length: int) -> None:
        self._store, self._name, self._length = store, name, length

    def read(self) -> list[Any]:
        return [entry for page in range(0, self._length, _PAGE) for entry in self._page(page)]

    def append(self, entries: Sequence[Any]) -> None:
        start = self._length - self._length % _PAGE
        tail = [*(self._page(start) if start < self._length else ()), *entries]
        for at in range(0, len(tail), _PAGE):
            self._store.write(self._key(start + at), json.dumps(tail[at : at + _PAGE], separators=(",", ":")))

    def delete(self) -> None:
        for start in range(0, self._length, _PAGE):
            self._store.delete(self._key(start))

    def _page(self, start: int) -> list[Any]:
        if (text := self._store.read(self._key(start))) is None:
            raise HpcError(
                f"{self._key(start)} has been deleted from the stage's store. Clear the task to start afresh."
            )
        return list(json.loads(text)[: self._length - start])

    def _key(self, start: int) -> str:
        return f"{self._name}-{start // _PAGE}"
