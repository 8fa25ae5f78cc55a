"""One loop for each cluster, which looks at all its stages together."""

import asyncio
import contextlib
import contextvars
import random
import time
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar
from weakref import WeakKeyDictionary

from airflow_hpc_provider.engine.planning import shares
from airflow_hpc_provider.engine.standing import cancelling, note_look
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError
from airflow_hpc_provider.models.evidence import LogPiece, LogRequest, Sighting
from airflow_hpc_provider.models.faults import AccessDenied
from airflow_hpc_provider.models.ledger import Ledger
from airflow_hpc_provider.schedulers.base import Look, Scheduler

# A stage is looked at every tenth of its age, and glanced at in between for its first minutes.
_SLOWING = 10
_GLANCE_FOR = 300
_FIRST_LOOK = 5
_LONGEST_BACKOFF = 60
_AFTER_DENIAL = 600
# A cancel does not wait for a site's longer floor: the worker that asks may have seconds to live.
_URGENT_FLOOR = 2
_GATHER = 0.02
_LINGER = 60


@dataclass(eq=False)
class _Wish:
    ledger: Ledger
    due: float
    urgent: bool
    answer: asyncio.Future[Look]


def age_of(ledger: Ledger, now: float) -> float:
    newest = ledger.submissions[-1].submitted_at if ledger.submissions else 0
    return max(now - max(newest, ledger.current.cancelled_at or 0), 0)


class Watcher:
    """Keeps ledgers up to date, cancels what they mark, and moves their throttles."""

    _shared: ClassVar[WeakKeyDictionary[asyncio.AbstractEventLoop, dict[Hashable, "Watcher"]]] = WeakKeyDictionary()

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        #: How long the last poll took.
        self.poll_seconds = 0.0
        self._wishes: list[_Wish] = []
        self._wished = asyncio.Event()
        self._loop: asyncio.Task[None] | None = None
        self._polled_at = self._glanced_at = self._quiet_until = self._glance_seconds = 0.0
        self._failures = 0
        self._denial: AccessDenied | None = None
        self._log_requests: list[tuple[Ledger, LogRequest]] = []
        self._log_reading: asyncio.Task[Sequence[LogPiece | None]] | None = None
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
            await asyncio.sleep(_LINGER)
            del watchers[key]
            await watcher.close()

        try:
            yield watcher
        finally:
            watcher._users -= 1
            if not watcher._users:
                watcher._closing = asyncio.create_task(close_later(), context=contextvars.Context())

    async def close(self) -> None:
        if self._loop:
            self._loop.cancel()
        await self.scheduler.close()

    def is_rested(self, ledger: Ledger) -> bool:
        """Whether the site's floor has passed since this stage's last look, and no backoff is on."""
        floor = self.scheduler.site.min_poll_interval
        return time.time() >= max(ledger.looked_at + floor, self._quiet_until)

    async def look(self, ledger: Ledger, *, by: float | None = None) -> dict[int, Sighting]:
        """Wait for the next look, which comes when the stage's age calls for one, or ``by`` then."""
        now = time.time()
        site, rules = self.scheduler.site, ledger.rules
        urgent = bool(cancelling(ledger)) and ledger.looked_at <= (ledger.current.cancelled_at or 0)
        age = age_of(ledger, now)
        gap = min(age / _SLOWING if cancelling(ledger) else max(age / _SLOWING, _FIRST_LOOK), rules.poll_interval)
        if any(sub.doubted for sub in ledger.submissions):
            gap = min(gap, site.grace_period / _SLOWING)
        due = max(ledger.looked_at, now - age) + gap
        wish = _Wish(ledger, 0 if urgent else min(due, by or due), urgent, asyncio.get_running_loop().create_future())
        self._polled_at = max(self._polled_at, min(ledger.looked_at, now))
        self._wishes.append(wish)
        self._wished.set()
        if self._loop is None or self._loop.done():
            # With a context of its own, so that it does not log as the task that happened to start it.
            self._loop = asyncio.create_task(self._serve(), context=contextvars.Context())
        look = await wish.answer
        if isinstance(look, HpcError):
            raise look
        return look

    async def read_logs(self, ledger: Ledger, requests: Sequence[LogRequest]) -> Sequence[LogPiece | None]:
        """Joins the requests of all the stages that the last look woke. A failure gives nothing."""

        async def read() -> Sequence[LogPiece | None]:
            await asyncio.sleep(10 * _GATHER)
            asked, self._log_requests, self._log_reading = self._log_requests, [], None
            with contextlib.suppress(HpcError):
                return await self.scheduler.read_logs(asked)
            return [None] * len(asked)

        start = len(self._log_requests)
        self._log_requests += [(ledger, request) for request in requests]
        self._log_reading = self._log_reading or asyncio.create_task(read(), context=contextvars.Context())
        return (await asyncio.shield(self._log_reading))[start : start + len(requests)]

    async def _serve(self) -> None:
        while True:
            self._wishes = [wish for wish in self._wishes if not wish.answer.done()]
            self._wished.clear()
            if not self._wishes:
                return
            now = time.time()
            poll_at, glance_at, young = self._timetable(now)
            if self._denial and now < self._quiet_until:
                # Those who ask are told, at the usual pace, without another login being tried.
                await asyncio.sleep(min(self.scheduler.site.min_poll_interval, _URGENT_FLOOR))
                for wish in self._wishes:
                    if not wish.answer.done():
                        wish.answer.set_result(AccessDenied(str(self._denial)))
            elif now >= poll_at:
                await self._cycle()
            elif now >= glance_at:
                await self._glance(young)
            else:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._wished.wait(), min(poll_at, glance_at) - now)
                    # Stages come back one by one after a look, and need not each cost a turn of this loop.
                    await asyncio.sleep(_GATHER if len(self._wishes) > 1 else 0)

    def _timetable(self, now: float) -> tuple[float, float, list[_Wish]]:
        floor = self.scheduler.site.min_poll_interval
        if any(wish.urgent for wish in self._wishes):
            return self._polled_at + min(floor, _URGENT_FLOOR), float("inf"), []
        earliest = max(self._polled_at + floor, self._quiet_until)
        due = min(wish.due for wish in self._wishes)
        ages = {wish: age_of(wish.ledger, now) for wish in self._wishes}
        young = [wish for wish, age in ages.items() if age < _GLANCE_FOR]
        if not young or due <= earliest:
            return max(due, earliest), float("inf"), []
        # A login shell that is slow to start, or many folders, make glances rarer.
        gap = max(0.25, min(ages.values()) / 100, 5 * self._glance_seconds, len(young) / 200)
        return (
            due,
            max(self._glanced_at + min(gap, 2.5 if self._glance_seconds < 0.5 else gap), earliest),
            young,
        )

    async def _glance(self, wishes: list[_Wish]) -> None:
        began = time.time()
        with contextlib.suppress(Exception):
            ended = True  # A glance that fails is followed by a poll, which reports the failure and backs off.
            ended = await self.scheduler.glance([wish.ledger for wish in wishes])
        self._glanced_at = time.time()
        self._glance_seconds = min(self._glanced_at - began, 2 * self._glance_seconds + 0.05)
        if ended:
            wishes[0].due = 0

    async def _cycle(self) -> None:
        wishes, self._wishes = self._wishes, []
        began = time.time()
        try:
            looks = list(await self.scheduler.poll([wish.ledger for wish in wishes]))
        except Exception as error:
            self._back_off(error)
            for wish in wishes:
                if not wish.answer.done():
                    wish.answer.set_exception(error)
            return
        finally:
            self._polled_at = self._glanced_at = time.time()
        self.poll_seconds = time.time() - began
        self._failures, self._quiet_until, self._denial = 0, 0, None

        seen = []
        for count, (wish, look) in enumerate(zip(wishes, looks, strict=True), 1):
            if isinstance(look, dict) and not wish.answer.done():
                note_look(wish.ledger, look, time.time(), self.scheduler.site.grace_period)
                seen.append(wish.ledger)
            if count % 200 == 0:
                await asyncio.sleep(0)
        trouble = await self._act(seen)
        for wish, look in zip(wishes, looks, strict=True):
            if not wish.answer.done():
                wish.answer.set_result(trouble.get(id(wish.ledger), look))

    async def _act(self, ledgers: list[Ledger]) -> dict[int, HpcError]:
        """Whatever fails here is tried again after the next look. Returns the errors by ledger."""
        trouble: dict[int, HpcError] = {}
        if marked := [ledger for ledger in ledgers if cancelling(ledger)]:
            try:
                await self.scheduler.cancel(marked)
            except Exception as error:
                trouble.update((id(ledger), ClusterUnreachable(f"Cancelling failed: {error}")) for ledger in marked)
        ready = [ledger for ledger in ledgers if self.scheduler.throttles and not ledger.current.opening]
        if changes := [(ledger, sub, share) for ledger in ready for sub, share in shares(ledger) if sub.native_id]:
            try:
                await self.scheduler.throttle(changes)
            except Exception as error:
                trouble.update((id(ledger), ClusterUnreachable(str(error))) for ledger, _, _ in changes)
            else:
                for _, submission, share in changes:
                    submission.throttle = share
        return trouble

    def _back_off(self, error: Exception) -> None:
        self._failures += 1
        site = self.scheduler.site
        self._denial = error if isinstance(error, AccessDenied) else None
        pause = min(site.min_poll_interval * 1.5 ** min(self._failures, 30), _LONGEST_BACKOFF) * random.uniform(0.8, 1)
        self._quiet_until = time.time() + (_AFTER_DENIAL if self._denial else pause)
