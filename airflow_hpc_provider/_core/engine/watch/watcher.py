"""One loop for each cluster, which looks at all its stages together."""

import asyncio
import contextlib
import contextvars
import math
import random
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar
from weakref import WeakKeyDictionary

from airflow_hpc_provider._core.engine.backends import polling
from airflow_hpc_provider._core.engine.backends.allocations import for_scheduler
from airflow_hpc_provider._core.engine.decide import poll_schedule
from airflow_hpc_provider._core.engine.decide.planning import shares
from airflow_hpc_provider._core.engine.decide.poll_schedule import Appointment
from airflow_hpc_provider._core.engine.decide.progress import cancelling
from airflow_hpc_provider._core.engine.watch.backoff import Backoff
from airflow_hpc_provider._core.model.faults import AccessDenied
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.observations import LogPiece, LogRequest, Look, Observation
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

# A job writes its record a moment before the scheduler knows of its end, and a poll that comes too soon is lost.
_SETTLE = 0.2
_HINT_EVERY = 1
_GATHER = 0.02
_GATHER_LOGS = 0.2
_WAIT_FOR_LOGS = 10
_LINGER = 60
# How many stages are woken before the event loop gets a turn.
_WAKE_AT_ONCE = 20
# Enough to find one stage in a thousand that makes a shared command fail.
_MOST_COMMANDS = 21

_Result = TypeVar("_Result")


@dataclass(eq=False)
class _Request:
    ledger: Ledger
    when: Appointment
    answer: asyncio.Future[Look | Exception]

    def grant(self, look: Look | Exception) -> None:
        if not self.answer.done():
            self.answer.set_result(look)


class Watcher:
    """Keeps ledgers up to date, cancels what they mark, and moves their throttles.

    Only the poll itself is awaited by all stages. Hints, logs, cancels and throttles run beside it.
    """

    _shared: ClassVar[WeakKeyDictionary[asyncio.AbstractEventLoop, dict[Hashable, "Watcher"]]] = WeakKeyDictionary()

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        #: How long the last poll took.
        self.poll_seconds = 0.0
        self._requests: list[_Request] = []
        self._last_served: list[_Request] = []
        self._stirred = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._serving: asyncio.Task[None] | None = None
        self._hinting: asyncio.Task[None] | None = None
        self._may_hint = True
        self._hinted_at = math.inf
        self._polled_at = 0.0
        self._backoff = Backoff(scheduler.site.min_poll_interval)
        #: When each stage whose last look failed had it, as its ledger does not say.
        self._failed_at: dict[str, float] = {}
        #: The most stages in one poll, while one is sought that makes the poll crash.
        self._width: int | None = None
        self._log_requests: list[tuple[Ledger, LogRequest]] = []
        self._log_reading: asyncio.Task[Sequence[LogPiece | None]] | None = None
        self._log_turn = asyncio.Lock()
        self._logs_overdue_at = math.inf
        self._users = 0
        self._closing: asyncio.Task[None] | None = None

    @classmethod
    @contextlib.asynccontextmanager
    async def shared(cls, key: Hashable, make: Callable[[], Scheduler]) -> AsyncIterator["Watcher"]:
        """This event loop's watcher for ``key``. It stays a while, for the task that defers again."""
        watchers = cls._shared.setdefault(asyncio.get_running_loop(), {})
        if key not in watchers:
            watchers[key] = cls(make())
        watcher = watchers[key]
        watcher._users += 1
        if watcher._closing:
            watcher._closing.cancel()

        async def close_later() -> None:
            await asyncio.sleep(max(_LINGER, watcher.scheduler.site.min_poll_interval))
            del watchers[key]
            await watcher.close()

        try:
            yield watcher
        finally:
            watcher._users -= 1
            if not watcher._users:
                watcher._closing = asyncio.create_task(close_later(), context=contextvars.Context())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.scheduler.close()

    def is_rested(self, ledger: Ledger) -> bool:
        """Whether the site's floor has passed since this stage's last look, and no backoff is on."""
        floor = self.scheduler.site.min_poll_interval
        return time.time() >= max(ledger.looked_at + floor, self._backoff.until)

    async def look(self, ledger: Ledger, *, by: float | None = None) -> dict[int, Observation]:
        """Wait for the next look, which comes when the stage's age calls for one, or ``by`` then."""
        failed_at = self._failed_at.pop(ledger.stage_id, None)
        site = self.scheduler.site
        when = poll_schedule.appointment(ledger, site, time.time(), by, failed_at, self.poll_seconds, self._users)
        request = _Request(ledger, when, asyncio.get_running_loop().create_future())
        self._requests.append(request)
        self._stirred.set()
        if self._serving is None or self._serving.done():
            self._serving = self._start(self._serve())
        look = await request.answer
        if isinstance(look, Exception):
            self._failed_at[ledger.stage_id] = time.time()
            # Stages share an outage's error, and each raising would add to its traceback.
            raise look.with_traceback(None) if isinstance(look, HpcError) else look
        return look

    async def read_logs(self, ledger: Ledger, requests: Sequence[LogRequest]) -> Sequence[LogPiece | None]:
        """Joins the requests of all the stages that the last look woke. A failure, or a long wait, gives nothing."""
        if requests and time.time() < self._logs_overdue_at:
            start = len(self._log_requests)
            self._log_requests += [(ledger, request) for request in requests]
            reading = self._log_reading = self._log_reading or self._start(self._read_logs())
            await asyncio.wait([reading], timeout=_WAIT_FOR_LOGS)
            if reading.done() and not reading.cancelled():
                return reading.result()[start : start + len(requests)]
        return [None] * len(requests)

    def _start(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        # With a context of its own, so that it does not log as the task that happened to start it.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _read_logs(self) -> Sequence[LogPiece | None]:
        await asyncio.sleep(_GATHER_LOGS if len(self._last_served) > 1 else 0)
        async with self._log_turn:
            asked, self._log_requests, self._log_reading = self._log_requests, [], None
            self._logs_overdue_at = time.time() + _WAIT_FOR_LOGS
            try:
                return await polling.read_logs(self.scheduler, asked)
            except Exception:
                return [None] * len(asked)
            finally:
                self._logs_overdue_at = math.inf

    async def _serve(self) -> None:
        floor = self.scheduler.site.min_poll_interval
        while True:
            self._requests = [request for request in self._requests if not request.answer.done()]
            self._stirred.clear()
            if not self._requests:
                return
            now = time.time()
            if denial := self._backoff.denial():
                # Those who ask are told, at the usual pace, without another login being tried.
                await asyncio.sleep(min(floor, poll_schedule.URGENT_FLOOR))
                requests, self._requests = self._requests, []
                await _grant_all(requests, denial)
                continue
            wishes = [request.when for request in self._requests]
            poll_at = poll_schedule.next_poll(wishes, floor, self._polled_at, self._backoff.until, self._hinted_at)
            if now >= poll_at:
                await self._cycle()
                continue
            if self._may_hint and (self._hinting is None or self._hinting.done()):
                self._hinting = self._start(self._await_hint())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(poll_at - now):
                    await self._stirred.wait()
                    # Stages come back one by one after a look, and need not each cost a turn of this loop.
                    await asyncio.sleep(_GATHER if len(self._requests) > 1 else 0)

    async def _await_hint(self) -> None:
        """Brings the next poll forward when a young stage seems to have ended."""
        while self._may_hint and any(not request.answer.done() for request in self._requests):
            began = time.time()
            # Those that were just served count too: most are only on their way back.
            requests = {request.ledger.stage_id: request for request in (*self._last_served, *self._requests)}.values()
            young = [
                for_scheduler(request.ledger)
                for request in requests
                if began < request.when.young_until and not request.answer.cancelled()
            ]
            if not young:
                return
            try:
                if not await self.scheduler.staging.hints_at_ending(young):
                    await asyncio.sleep(began + _HINT_EVERY - time.time())
                    continue
                self._hinted_at = time.time() + _SETTLE
            except AccessDenied as error:
                self._back_off(error)
            except ClusterUnreachable:
                self._hinted_at = time.time()
            except Exception:
                pass  # Whatever it is, the next poll will meet it too, and tell the stage that it concerns.
            self._may_hint = False
            self._stirred.set()

    async def _cycle(self) -> None:
        self._requests.sort(key=lambda request: not request.when.urgent)
        requests = self._requests[: self._width]
        del self._requests[: self._width]
        began = time.time()
        try:
            found = await polling.poll(self.scheduler, [request.ledger for request in requests])
            looks = list(zip(requests, found, strict=True))
        except Exception as error:
            self._polled_at = time.time()
            if isinstance(error, HpcError):
                self._back_off(error)
            elif len(requests) > 1:
                # A damaged ledger, or a bug that one stage meets. Halving the next polls finds which.
                self._requests[:0], self._width = requests, len(requests) // 2
                return
            self._width = None
            await _grant_all(requests, error)
            return
        self._polled_at = time.time()
        self.poll_seconds = self._polled_at - began
        self._backoff.succeeded()
        self._width = 2 * self._width if self._width and self._requests else None
        self._last_served, self._failed_at = requests, {}
        await self._deliver(looks)
        self._hinted_at, self._may_hint = math.inf, True

    async def _deliver(self, looks: list[tuple[_Request, Look]]) -> None:
        """A stage that has something to cancel or release is answered when that is done; the others at once."""
        held: dict[_Request, dict[int, Observation]] = {}
        marked: list[_Request] = []
        changes: dict[_Request, list[tuple[Ledger, Submission, int | None]]] = {}
        for count, (request, look) in enumerate(looks, 1):
            ledger = request.ledger
            try:
                if isinstance(look, dict) and not request.answer.done():
                    polling.note(ledger, look, self._polled_at, self.scheduler.site.grace_period)
                    moves = shares(ledger) if self.scheduler.throttles and not ledger.current.opening else ()
                    if due := [(ledger, sub, share) for sub, share in moves if sub.native_id]:
                        held[request], changes[request] = look, due
                    if cancelling(ledger):
                        held[request] = look
                        marked.append(request)
            except Exception as error:
                request.grant(error)
            if request not in held:
                request.grant(look)
            if count % _WAKE_AT_ONCE == 0 or len(ledger.slots) > 1000:
                await asyncio.sleep(0)
        if held:
            self._start(self._act(held, marked, changes))

    async def _act(
        self,
        held: dict[_Request, dict[int, Observation]],
        marked: list[_Request],
        changes: dict[_Request, list[tuple[Ledger, Submission, int | None]]],
    ) -> None:
        """Whatever fails here is tried again after the next look."""

        async def cancel(requests: list[_Request]) -> None:
            await polling.cancel(self.scheduler, [(request.ledger, held[request]) for request in requests])

        async def throttle(requests: list[_Request]) -> None:
            moves = [change for request in requests for change in changes[request]]
            for (ledger, submission, share), refusal in zip(moves, await self.scheduler.throttle(moves), strict=False):
                if refusal:
                    ledger.throttle_refusal = refusal
                else:
                    submission.throttle = share

        for request, error in (await _blame(cancel, marked)).items():
            request.grant(ClusterUnreachable(f"Cancelling failed: {error}"))
        for request, error in (
            await _blame(throttle, [request for request in changes if not request.answer.done()])
        ).items():
            request.grant(ClusterUnreachable(str(error)))
        for count, (request, look) in enumerate(held.items(), 1):
            request.grant(look)
            if count % _WAKE_AT_ONCE == 0:
                await asyncio.sleep(0)

    def _back_off(self, error: HpcError) -> None:
        self._may_hint = False
        self._backoff.failed(error)


async def _grant_all(requests: list[_Request], error: Exception) -> None:
    for count, request in enumerate(requests, 1):
        request.grant(error)
        if count % _WAKE_AT_ONCE == 0:
            await asyncio.sleep(0)


async def _blame(
    command: Callable[[list[_Request]], Awaitable[None]], requests: list[_Request]
) -> dict[_Request, Exception]:
    """Run one command for all. If it fails, halve the group until only those are left for which it does."""
    errors: dict[_Request, Exception] = {}
    # Shuffled, so that when the commands run out it is not always the same stages that go without.
    groups = deque([random.sample(requests, len(requests))] if requests else [])
    for _ in range(_MOST_COMMANDS):
        if not groups:
            break
        group = groups.popleft()
        try:
            await command(group)
        except Exception as error:
            errors.update(dict.fromkeys(group, error))
            if isinstance(error, AccessDenied):
                break
            if half := len(group) // 2:
                groups += group[:half], group[half:]
        else:
            for request in group:
                errors.pop(request, None)
    return errors
