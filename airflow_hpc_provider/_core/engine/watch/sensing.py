"""Waits for a job that is not a stage's, or for a file. All who wait on one cluster share each query."""

import asyncio
import contextlib
import contextvars
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from airflow_hpc_provider._core.engine.watch.backoff import Backoff
from airflow_hpc_provider._core.engine.watch.tracker import Log
from airflow_hpc_provider._core.model.faults import AccessDenied
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.outcomes import COMPLETED, REASONS
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging.matching import MOST_MATCHES, match_paths
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, InvalidStage

_LONGEST_PATH = 4096
_LONGEST_ID = 100

_Answer = TypeVar("_Answer")
_Query = Callable[[Sequence[str]], Awaitable[Mapping[str, _Answer]]]


class _Rounds(Generic[_Answer]):
    """One query answers all who wait, at the earliest of their times, as the site's floor and a backoff allow."""

    def __init__(self, floor: float) -> None:
        self._floor = floor
        self._waiting: dict[asyncio.Future[_Answer | None], tuple[str, float]] = {}
        self._stirred = asyncio.Event()
        self._serving: asyncio.Task[None] | None = None
        self._asked_at, self._backoff = 0.0, Backoff(floor)

    async def ask(self, query: _Query[_Answer], key: str, by: float) -> _Answer | None:
        if denial := self._backoff.denial():
            raise denial
        answer: asyncio.Future[_Answer | None] = asyncio.get_running_loop().create_future()
        self._waiting[answer] = key, by
        self._stirred.set()
        if self._serving is None or self._serving.done():
            # With a context of its own, so that it does not log as the task that happened to start it.
            self._serving = asyncio.create_task(self._serve(query), context=contextvars.Context())
        try:
            return await answer
        finally:
            del self._waiting[answer]
            self._stirred.set()

    async def _serve(self, query: _Query[_Answer]) -> None:
        while waiting := {answer: each for answer, each in self._waiting.items() if not answer.done()}:
            self._stirred.clear()
            due = max(min(by for _, by in waiting.values()), self._asked_at + self._floor, self._backoff.until)
            if (pause := due - time.time()) > 0:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stirred.wait(), pause)
                continue
            try:
                found = await query(sorted({key for key, _ in waiting.values()}))
            except Exception as error:
                self._backoff.failed(error)
                for answer in waiting:
                    if not answer.done():
                        answer.set_exception(error.with_traceback(None))
            else:
                self._backoff.succeeded()
                for answer, (key, _) in waiting.items():
                    if not answer.done():
                        answer.set_result(found.get(key))
            self._asked_at = time.time()


_rounds: WeakKeyDictionary[Scheduler, dict[type, _Rounds[Any]]] = WeakKeyDictionary()


@dataclass
class Wait(ABC, Generic[_Answer]):
    """One sensor's wait. ``subject`` is a job's id or a path."""

    subject: str
    interval: float
    log: Log
    _silent_since: float | None = field(default=None, init=False)

    @abstractmethod
    def check(self, scheduler: Scheduler) -> None:
        """Raise ``InvalidStage`` if this scheduler cannot be asked that."""

    async def run(self, scheduler: Scheduler, *, once: bool = False) -> Any:
        """What was waited for. With ``once``, None if it has not come."""
        self.check(scheduler)
        site, by = scheduler.site, time.time()
        rounds = _rounds.setdefault(scheduler, {}).setdefault(type(self), _Rounds(site.min_poll_interval))
        while True:
            try:
                answer = await rounds.ask(self._query(scheduler), self.subject, by)
            except ClusterUnreachable as error:
                if self._silent_since is None:
                    self._silent_since = time.time()
                    self.log.warning("%s", error)
                if isinstance(error, AccessDenied) or time.time() >= self._silent_since + site.outage_limit:
                    raise
            else:
                self._silent_since = None
                if answer is not None and (result := self._judge(scheduler, answer)):
                    return result
            if once and not self._in_doubt:
                return None
            by = time.time() + (min(self.interval, site.grace_period / 2) if self._in_doubt else self.interval)

    @property
    def _in_doubt(self) -> bool:
        return False

    @abstractmethod
    def _query(self, scheduler: Scheduler) -> _Query[_Answer]: ...

    @abstractmethod
    def _judge(self, scheduler: Scheduler, answer: _Answer) -> Any: ...


class JobEndedBadly(HpcError):
    """Asking again would give the same answer."""


@dataclass
class JobWait(Wait[Sequence[Observation]]):
    _unknown_since: float | None = field(default=None, init=False)
    #: Remembered, since a site without a history forgets an array's elements one by one.
    _failure: Observation | None = field(default=None, init=False)
    _told: str = field(default="", init=False)

    def check(self, scheduler: Scheduler) -> None:
        if scheduler.lookup is None:
            raise InvalidStage(f"{scheduler.title} cannot be asked about a job by its id.")
        if len(self.subject) > _LONGEST_ID or not scheduler.lookup.takes(self.subject):
            raise InvalidStage(
                f"{self.subject[:_LONGEST_ID]!r} is no job id of {scheduler.title}. Give native_id as "
                f"{scheduler.lookup.examples}."
            )

    @property
    def _in_doubt(self) -> bool:
        return self._unknown_since is not None and self._silent_since is None

    def _query(self, scheduler: Scheduler) -> _Query[Sequence[Observation]]:
        assert scheduler.lookup
        return scheduler.lookup.look

    def _judge(self, scheduler: Scheduler, answer: Sequence[Observation]) -> dict[str, Any] | None:
        job = f"Job {self.subject} of {scheduler.title}"
        failures = (each for each in answer if not each.is_live and each.state != COMPLETED)
        self._failure = failure = self._failure or next(failures, None)
        self._unknown_since = None if answer else self._unknown_since or time.time()
        if live := [each for each in answer if each.is_live]:
            seen = next((each for each in live if each.state == "running"), live[0])
            if (news := f"{job} is {seen.state}{f': {seen.note}' if seen.note else ''}.") != self._told:
                self._told = news
                self.log.info("%s", news)
            return None
        if failure:
            how = f"exited with code {failure.code}" if failure.state == "exit_code" and failure.code else failure.note
            raise JobEndedBadly(f"{job} {how or REASONS.get(failure.state, failure.state)}.")
        if self._unknown_since is None:
            return {"native_id": self.subject, "status": COMPLETED}
        if time.time() >= self._unknown_since + scheduler.site.grace_period:
            raise JobEndedBadly(
                f"{job} is not known there, so how it ended cannot be told. Check the id. If the site keeps no "
                "history of jobs, use a shorter poke_interval, or wait for a file that the job writes."
            )
        return None


class FileWait(Wait[list[str]]):
    def check(self, scheduler: Scheduler) -> None:
        if scheduler.transport is None:
            raise InvalidStage(
                f"{scheduler.title} has no file system that we can reach. Wait for the job instead, or for its output "
                "in an object store."
            )
        if not self.subject.strip() or "\0" in self.subject or len(self.subject) > _LONGEST_PATH:
            raise InvalidStage(f"The path must be a path or glob of 1 to {_LONGEST_PATH} characters, with no NUL.")

    def _query(self, scheduler: Scheduler) -> _Query[list[str]]:
        transport = scheduler.transport
        assert transport
        return lambda patterns: match_paths(transport, patterns)

    def _judge(self, scheduler: Scheduler, answer: list[str]) -> list[str]:
        if len(answer) > MOST_MATCHES:
            raise InvalidStage(f"{self.subject!r} matches more than {MOST_MATCHES:,} paths. Use a narrower glob.")
        return answer


WAITS: dict[str, type[Wait[Any]]] = {"job": JobWait, "file": FileWait}
#: The errors that another try would only repeat.
FINAL = (JobEndedBadly, InvalidStage, AccessDenied)
