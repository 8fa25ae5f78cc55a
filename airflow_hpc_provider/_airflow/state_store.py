"""Keeps a stage's texts in Airflow's task state store, whose values must be small."""

import base64
import json
import secrets
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from cryptography.fernet import InvalidToken

from airflow_hpc_provider._core.engine.state.store import JOBS, LEDGER, PACK_OPTIONS
from airflow_hpc_provider._core.model.faults import UnknownFormat

PREFIX = "hpc."

_CHUNK = 48_000
# Airflow's default of 30 days is shorter than some jobs' wait and run.
_RETENTION = timedelta(days=365)


class TaskStore:
    """A small ledger is stored as readable JSON. All else is packed into chunks that a last write names.

    A secret that a template has put into the jobs may be in the job log or the pack's options, which are encrypted.
    """

    def __init__(self, accessor: Any, get_fernet: Callable[[], Any]) -> None:
        self._accessor, self._get_fernet = accessor, get_fernet
        self._heads: dict[str, Any] = {}
        self._texts: dict[str, str] = {}
        self._has_secrets = False

    def read(self, key: str) -> str | None:
        head = self._heads[key] = self._accessor.get(PREFIX + key)
        if head is None:
            return None
        if not isinstance(head, dict) or "packed" not in head:
            return json.dumps(head)
        try:
            packed = head["packed"] + "".join(map(self._accessor.get, head["more"]))
            data = base64.b64decode(packed)
            return zlib.decompress(self._get_fernet().decrypt(data) if head.get("encrypted") else data).decode()
        except (TypeError, ValueError, zlib.error, InvalidToken):
            if head.get("encrypted"):
                raise UnknownFormat(
                    f"{PREFIX}{key} in the task's state store was encrypted with a key that is not in [core] "
                    "fernet_key here. No job was cancelled. Add that key, and run the task again."
                ) from None
            raise UnknownFormat(f"{PREFIX}{key} in the task's state store is damaged. No job was cancelled.") from None

    def write(self, key: str, text: str) -> None:
        if self._texts.get(key) == text:
            return
        if key == LEDGER:
            self._has_secrets = '"templated":' in text
        if key == LEDGER and len(text) <= _CHUNK:
            head = json.loads(text)
        else:
            data = zlib.compress(text.encode(), 3)
            is_secret = key == PACK_OPTIONS or (self._has_secrets and key.startswith(f"{JOBS}-"))
            encrypts = is_secret and self._get_fernet().is_encrypted
            packed = base64.b64encode(self._get_fernet().encrypt(data) if encrypts else data).decode()
            version = secrets.token_hex(3)
            more = {f"{PREFIX}{key}.{version}.{at // _CHUNK}": at for at in range(_CHUNK, len(packed), _CHUNK)}
            for name, at in more.items():
                self._accessor.set(name, packed[at : at + _CHUNK], retention=_RETENTION)
            head = {"packed": packed[:_CHUNK], "more": list(more)} | ({"encrypted": True} if encrypts else {})
        self._accessor.set(PREFIX + key, head, retention=_RETENTION)
        self._forget(self._heads.get(key))
        self._heads[key], self._texts[key] = head, text

    def delete(self, key: str) -> None:
        self._forget(self._heads.pop(key, None) or self._accessor.get(PREFIX + key))
        self._texts.pop(key, None)
        self._accessor.delete(PREFIX + key)

    def has_disowned_us(self) -> bool:
        """Once Airflow has moved on to another try, this one finds nothing stored and can store nothing."""
        try:
            if self._accessor.get(PREFIX + LEDGER) is not None:
                return False
        except Exception:
            return False
        try:
            self._accessor.delete(PREFIX + LEDGER)
        except Exception:
            return True
        # A user has deleted the ledger, which the next write puts back.
        self._texts.pop(LEDGER, None)
        return False

    def _forget(self, head: Any) -> None:
        for name in head.get("more", ()) if isinstance(head, dict) else ():
            self._accessor.delete(name)
