"""Final verdicts from several stages, as they come."""

import asyncio
import time
from collections.abc import Callable, Iterable

from airflow_hpc_provider._core.engine.shared_stage import SharedStage
from airflow_hpc_provider._core.model.faults import StageGone
from airflow_hpc_provider.exceptions import StageTimeout
from airflow_hpc_provider.models.results import JobStatus


class AsCompleted:
    def __init__(self, stage: Callable[[str], SharedStage], stage_ids: Iterable[str], timeout: float | None) -> None:
        self._stage, self._timeout = stage, timeout
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._given = dict.fromkeys(stage_ids, 0)
        # They outlast a call, since stopping one could cut a submission short.
        self._waits: dict[str, asyncio.Task[list[JobStatus] | None]] = {}
        #: A stage's folder has been deleted. That is raised last, since the others must still be driven or cancelled.
        self._gone: BaseException | None = None

    async def next(self) -> list[JobStatus]:
        """Empty when all have ended. Each call asks every stage again, as the caller may have added jobs to it."""
        for stage_id, count in self._given.items():
            wait = self._waits.get(stage_id)
            if wait is None or (wait.done() and not wait.exception() and not wait.result()):
                self._waits[stage_id] = asyncio.create_task(self._stage(stage_id).ended_since(count))
        while self._waits:
            patience = None if self._deadline is None else max(self._deadline - time.monotonic(), 0.05)
            await asyncio.wait(self._waits.values(), timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            done = [stage_id for stage_id, wait in self._waits.items() if wait.done()]
            if not done:
                raise self._gone or StageTimeout(
                    f"{len(self._waits)} stage(s) had not ended after {self._timeout:g} s. No job was cancelled."
                )
            for stage_id in done:
                wait = self._waits.pop(stage_id)
                if (error := wait.exception()) and isinstance(error.__cause__, StageGone):
                    self._gone = self._gone or error
                    del self._given[stage_id]
                elif ended := wait.result():
                    self._given[stage_id] += len(ended)
                    return ended
        if self._gone:
            raise self._gone
        return []

    async def close(self) -> None:
        for wait in self._waits.values():
            wait.cancel()
        await asyncio.gather(*self._waits.values(), return_exceptions=True)
