"""Keeps sandboxes in PanDA's cache, which drops a file that has not been touched for seven days."""

import contextlib
import time

from airflow_hpc_provider._core.model.references import StageRef
from airflow_hpc_provider._core.schedulers.panda import sandbox
from airflow_hpc_provider._core.schedulers.panda.notes import GridNotes, WorkNotes
from airflow_hpc_provider._core.schedulers.panda.server import Server
from airflow_hpc_provider.exceptions import ClusterUnreachable

_DAY = 24 * 3600
_RENEW_EVERY = _DAY / 4
_KEPT_FOR = 7 * _DAY


class Cache:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._renewed: dict[str, float] = {}

    async def renew(self, stage: StageRef) -> None:
        """The sandboxes of the jobs that wait on the grid, and of those that may yet be sent."""
        notes, now = GridNotes.of(stage), time.time()
        self._renewed = {name: at for name, at in self._renewed.items() if now < at + _RENEW_EVERY}
        works = [(WorkNotes.of(sub), sub.submitted_at) for sub in stage.watched()]
        since = {work.sandbox: (work.cache, at) for work, at in reversed(works)}
        for name, (cache, at) in (since | {_first(stage): (notes.cache, notes.uploaded_at)}).items():
            if name and name not in self._renewed and now > at + _RENEW_EVERY:
                self._renewed[name] = now
                # There are many more chances before the week is over.
                with contextlib.suppress(ClusterUnreachable):
                    await self._server.touch_sandbox(name, cache)

    async def has_dropped(self, stage: StageRef) -> bool:
        """Whether the sandbox of the declared jobs is known to be gone, as after a week unwatched."""
        notes = GridNotes.of(stage)
        with contextlib.suppress(ClusterUnreachable):
            if time.time() > notes.uploaded_at + _KEPT_FOR:
                return not await self._server.touch_sandbox(_first(stage), notes.cache)
        return False


def _first(stage: StageRef) -> str:
    return sandbox.name(stage.stage_id, stage.revision) if stage.revision else ""
