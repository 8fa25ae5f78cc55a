"""Looks at a stage with two calls, however many jobs it has, and cancels its works."""

import asyncio
import contextlib
import random
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from airflow_hpc_provider._core.model.observations import Look, Observation
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.model.site import Site
from airflow_hpc_provider._core.schedulers.base import Cancel, require_an_answer
from airflow_hpc_provider._core.schedulers.panda.cache import Cache
from airflow_hpc_provider._core.schedulers.panda.notes import WorkNotes
from airflow_hpc_provider._core.schedulers.panda.replies import Key, Work
from airflow_hpc_provider._core.schedulers.panda.server import Server
from airflow_hpc_provider._core.schedulers.panda.states import Facts, observe
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

# Only PanDA knows of a task that someone has killed, and it tells of one task a call. So each look asks about
# a few: the killed ones are found at the latest when the others have ended.
_SPOT_CHECKS = 4
_CONFIRMATIONS = 200
_ASK_AGAIN_AFTER = 60
_DENIED = re.compile("permission|task owner|production role", re.IGNORECASE)

_ON_ITS_WAY = Observation("queued", note="its submission was not answered, and may yet arrive")
_VANISHED = Observation("lost", provisional=True, note="is no longer known to iDDS")


def by_request(submissions: Iterable[SubmissionRef]) -> dict[int, list[SubmissionRef]]:
    grouped = defaultdict(list)
    for submission in submissions:
        grouped[int(str(submission.native_id))].append(submission)
    return grouped


def keys_of(submissions: Iterable[SubmissionRef]) -> dict[Key, tuple[SubmissionRef, int]]:
    """Each live job's submission and slot."""
    keys = {}
    for submission in submissions:
        elements = submission.elements()
        keys.update({(submission.token, elements[slot]): (submission, slot) for slot in submission.live})
    return keys


async def explain(server: Server, cases: Collection[Facts]) -> None:
    """Add why works failed, or gave no result. That never keeps them from ending."""
    if failed := [each for each in cases if each.has_failed and each.work.task]:
        try:
            await check_tasks(server, [each for each in failed if each.task_status is None])
            records = await server.job_records([each.work.task or 0 for each in failed])
        except ClusterUnreachable:
            records = None
        for each in failed:
            each.job, each.unexplained = (records or {}).get(each.work.task or 0), records is None
    if silent := [each for each in cases if each.lacks_result]:
        with contextlib.suppress(ClusterUnreachable):
            has_broker = await server.has_broker()
            for each in silent:
                each.site_has_broker = has_broker


async def check_tasks(server: Server, cases: Sequence[Facts]) -> None:
    statuses = await asyncio.gather(*(server.task_status(each.work.task or 0) for each in cases))
    for each, status in zip(cases, statuses, strict=True):
        each.task_status = status
    if aborting := {each.work.task or 0: each for each in cases if each.task_status == "aborting"}:
        records = await server.job_records(list(aborting))
        for task, each in aborting.items():
            each.job = records.get(task)


class Poller:
    def __init__(self, server: Server, site: Site) -> None:
        self._server = server
        self._site = site
        self._cache = Cache(server)
        #: When each kill or abort was accepted. Either takes minutes, and is not repeated at every look.
        self._asked: dict[tuple[str, int], float] = {}

    async def poll(self, stages: Sequence[StageRef]) -> list[Look]:
        found = await asyncio.gather(*map(self._look, stages), return_exceptions=True)
        looks: list[Look] = []
        for look in found:
            if isinstance(look, BaseException) and not isinstance(look, HpcError):
                raise look
            looks.append(look)
        require_an_answer(looks, sum(any(stage.watched()) for stage in stages))
        return looks

    async def cancel(self, cancels: Sequence[Cancel]) -> None:
        """iDDS's abort reaches works that have no task yet, but its own kill fails with some client releases."""
        now, requests = time.time(), defaultdict(list)
        self._asked = {what: at for what, at in self._asked.items() if now < at + _ASK_AGAIN_AFTER}
        for each in cancels:
            requests[int(str(each.submission.native_id))].append(each)
        for request, some in requests.items():
            stage = some[0].stage
            whole = stage.is_spent and all(sub.cancelling >= sub.live for sub in by_request(stage.watched())[request])
            tasks = [int(seen.address) for each in some for seen in each.seen.values() if seen.address]
            aborted, *refusals = await asyncio.gather(self._abort(request, whole), *map(self._kill, tasks))
            # A task that has just ended refuses too. One that JEDI has yet to read is refused as if it were another's.
            for task, said in zip(tasks, refusals, strict=True):
                if not aborted and _DENIED.search(str(said)) and await self._server.task_status(task):
                    raise ClusterUnreachable(
                        f"{self._server.title} does not let this user kill a task: {said}. Cancel the whole stage, "
                        "or ask the site to kill it."
                    )

    async def _abort(self, request: int, wanted: bool) -> bool:
        if wanted and ("abort", request) not in self._asked and await self._server.end_request(request, abort=True):
            self._asked["abort", request] = time.time()
        return ("abort", request) in self._asked

    async def _kill(self, task: int) -> str | None:
        if ("kill", task) in self._asked:
            return None
        refusal = await self._server.kill_task(task)
        if refusal is None:
            self._asked["kill", task] = time.time()
        return refusal

    async def _look(self, stage: StageRef) -> dict[int, Observation]:
        observations: dict[int, Observation] = {}
        for request, submissions in by_request(stage.watched()).items():
            observations |= await self._look_at(stage, request, submissions)
        await self._cache.renew(stage)
        return observations

    async def _look_at(self, stage: StageRef, request: int, submissions: list[SubmissionRef]) -> dict[int, Observation]:
        works, keys = await self._server.works(request), keys_of(submissions)
        # A look's notes are stored and logged, and it has no mask. The job's result gets the text.
        masked: Callable[[str], str | None] = (lambda _: None) if stage.hidden else str
        cases = {key: Facts(works.owners[key], masked=masked) for key in keys if key in works.owners}
        marked = {key for key, (sub, slot) in keys.items() if slot in sub.cancelling}
        running = {key for key, (sub, slot) in keys.items() if slot in sub.running}
        await self._check_some(cases, marked)
        await self._kill_twins(works.twins)

        # Read after the statuses, so that a work which had ended by then has its result here.
        news = [each for key, each in cases.items() if each.work.task and not (each.is_live and key in running)]
        messages = await self._server.messages(request, [each.work for each in news])
        for each in news:
            each.message = messages.get(each.work.id or 0)
        await explain(self._server, [each for key, each in cases.items() if key not in marked])
        await self._kill_dormant(cases.values())

        observations = {}
        for key, (submission, slot) in keys.items():
            if key not in cases:
                awaited = time.time() < WorkNotes.of(submission).doubted_at + self._site.grace_period
                observations[slot] = _ON_ITS_WAY if awaited else _VANISHED
                continue
            seen = observe(cases[key], cancelling=key in marked)
            observations[slot] = Observation("running") if seen.state == "queued" and key in running else seen
            if key in marked and cases[key].is_live and (task := cases[key].work.task):
                observations[slot] = replace(observations[slot], address=str(task))
        return observations

    async def _check_some(self, cases: dict[Key, Facts], marked: set[Key]) -> None:
        live = {key: each for key, each in cases.items() if each.is_live and each.work.task}
        doomed = [each for key, each in live.items() if key in marked]
        others = [each for key, each in live.items() if key not in marked]
        chosen = [
            *random.sample(doomed, min(len(doomed), _CONFIRMATIONS)),
            *random.sample(others, min(len(others), _SPOT_CHECKS)),
        ]
        # iDDS's word stands by itself, and a cancel must go out even if it cannot be confirmed.
        with contextlib.suppress(ClusterUnreachable):
            await check_tasks(self._server, chosen)

    async def _kill_dormant(self, cases: Iterable[Facts]) -> None:
        """iDDS gives up a task that is paused or exhausted. Resumed, it would run beside the job's next attempt."""
        tasks = [each.work.task for each in cases if each.has_failed and each.task_status in ("paused", "exhausted")]
        with contextlib.suppress(ClusterUnreachable):
            await asyncio.gather(*map(self._kill, filter(None, tasks)))

    async def _kill_twins(self, twins: Sequence[Work]) -> None:
        """Only a database without iDDS's constraint on names has any."""
        with contextlib.suppress(ClusterUnreachable):
            await asyncio.gather(*(self._kill(work.task) for work in twins if work.task and Facts(work).is_live))
