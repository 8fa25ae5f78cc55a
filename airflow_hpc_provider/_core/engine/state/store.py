"""Where a stage's ledger, logs and archived result are kept."""

import json
import math
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import filelock
from pydantic_core import to_json

from airflow_hpc_provider._core.model.faults import UnknownFormat
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider.exceptions import HpcError

LEDGER = "ledger"
JOBS = "jobs"
RESULT = "result"
PACK_OPTIONS = "pack-options"


class Store(Protocol):
    """JSON texts by key. A write is whole and lasting when it returns."""

    def read(self, key: str) -> str | None: ...
    def write(self, key: str, text: str) -> None: ...
    def delete(self, key: str) -> None: ...


def read_required(store: Store, key: str) -> str:
    if (text := store.read(key)) is None:
        raise HpcError(f"{key} has been deleted from the stage's store. Clear the task to start afresh.")
    return text


def load_ledger(store: Store) -> Ledger | None:
    text = store.read(LEDGER)
    return None if text is None else Ledger.load(json.loads(text))


def ledger_text(ledger: Ledger) -> str:
    return json.dumps(ledger.dump(), separators=(",", ":"))


def save_ledger(store: Store, ledger: Ledger) -> None:
    if options := ledger.secret_options:
        store.write(PACK_OPTIONS, to_json(options).decode())
    store.write(LEDGER, ledger_text(ledger))


def restore_pack_options(store: Store, ledger: Ledger) -> None:
    """For whoever submits. A try that has yet to open gets them from its policy, should the store have been emptied."""
    rules = ledger.rules
    if rules.pack and rules.lacks_pack_options:
        text = store.read(PACK_OPTIONS) if ledger.current.opening else read_required(store, PACK_OPTIONS)
        if text:
            rules.pack, rules.lacks_pack_options = replace(rules.pack, options=json.loads(text)), False


class FolderStore:
    """One stage's files, which any process that can see the folder may take up."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, key: str) -> str | None:
        file = self._folder / f"{key}.json"
        try:
            text = file.read_text(encoding="utf-8")
            json.loads(text)
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise UnknownFormat(
                f"{file} is damaged: {error}. No job was cancelled. Restore it from a backup; or cancel the stage's "
                "jobs on the cluster, and submit it again."
            ) from None
        return text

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

    def lock(self) -> filelock.AsyncFileLock:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return filelock.AsyncFileLock(self._folder / "lock", timeout=math.inf, run_in_executor=False)
