"""Where a stage's ledger, manifest and archived result are kept."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from airflow_hpc_provider._core.model.faults import UnknownFormat
from airflow_hpc_provider._core.model.ledger import Ledger

LEDGER = "ledger"
RESULT = "result"


class Store(Protocol):
    """JSON texts by key. A write is whole and lasting when it returns."""

    def read(self, key: str) -> str | None: ...
    def write(self, key: str, text: str) -> None: ...
    def delete(self, key: str) -> None: ...


def manifest_key(revision: str) -> str:
    return f"manifest-{revision}"


def load_ledger(store: Store) -> Ledger | None:
    text = store.read(LEDGER)
    return None if text is None else Ledger.load(json.loads(text))


def save_ledger(store: Store, ledger: Ledger) -> None:
    store.write(LEDGER, json.dumps(ledger.dump(), separators=(",", ":")))


class FolderStore:
    """One stage's files, which any process that can see the folder may take up."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, key: str) -> str | None:
        try:
            return (self._folder / f"{key}.json").read_text(encoding="utf-8")
        except FileNotFoundError:
            return None
        except UnicodeDecodeError:
            raise UnknownFormat(f"{self._folder / key}.json is damaged. No job was cancelled.") from None

    def write(self, key: str, text: str) -> None:
        draft = self._folder / f".{key}.{os.getpid()}"
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._folder / f"{key}.json")

    def delete(self, key: str) -> None:
        (self._folder / f"{key}.json").unlink(missing_ok=True)

    def discard(self) -> None:
        shutil.rmtree(self._folder)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
