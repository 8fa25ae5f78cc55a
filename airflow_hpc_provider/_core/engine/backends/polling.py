"""Looks at a cluster and cancels there, for stages that may or may not be packed."""

from collections.abc import Iterator, Mapping, Sequence

from airflow_hpc_provider._core.engine.backends.allocations import for_scheduler
from airflow_hpc_provider._core.engine.decide import runner_events
from airflow_hpc_provider._core.engine.decide.progress import note_look
from airflow_hpc_provider._core.model.answers import Accepted, Unknown
from airflow_hpc_provider._core.model.faults import StageGone
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.observations import LogPiece, LogRequest, Look, Observation
from airflow_hpc_provider._core.model.packing import PUBLISHED, News
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.base import Cancel, Scheduler
from airflow_hpc_provider.exceptions import ClusterUnreachable


class _PackedLook(dict[int, Observation]):
    news: News


async def poll(scheduler: Scheduler, ledgers: Sequence[Ledger]) -> list[Look]:
    """Events are read after the queue, so that an allocation which has left it has written all of its own."""
    looks = list(await scheduler.poll(list(map(for_scheduler, ledgers))))
    packed = {at: _PackedLook(look) for at, look in enumerate(looks) if isinstance(look, dict) and ledgers[at].packs}
    questions = [runner_events.question(ledgers[at], look) for at, look in packed.items()]
    try:
        folder = scheduler.shared_folder
        answers = await folder.packs.news(questions) if folder and packed else [News() for _ in packed]
    except ClusterUnreachable as error:
        return [error if at in packed else look for at, look in enumerate(looks)]
    for look, answer in zip(packed.values(), answers, strict=True):
        look.news = answer
    return [packed.get(at, look) for at, look in enumerate(looks)]


def note(ledger: Ledger, look: dict[int, Observation], now: float, grace: float) -> None:
    if isinstance(look, _PackedLook):
        runner_events.note(ledger, look, look.news, now, grace)
    else:
        note_look(ledger, look, now, grace)


async def cancel(scheduler: Scheduler, looks: Sequence[tuple[Ledger, Mapping[int, Observation]]]) -> None:
    marks = [
        (ledger, sub.token, sub.slots if marked == sub.live else marked)
        for ledger, _ in looks
        for sub in ledger.watched()
        if sub.queue and (marked := sub.cancelling & sub.live)
    ]
    if marks and scheduler.shared_folder:
        await scheduler.shared_folder.packs.mark(marks)
    if cancels := [each for ledger, look in looks for each in _cancels(ledger, look)]:
        await scheduler.cancel(cancels)


async def find(
    scheduler: Scheduler, ledger: Ledger, submission: Submission, *, abandon: bool
) -> Accepted | Unknown | None:
    """As ``Scheduler.find``, for any kind of submission."""
    if not submission.queue:
        return await scheduler.find(for_scheduler(ledger), submission, abandon=abandon)
    folder = scheduler.shared_folder
    try:
        published = folder is None or await folder.packs.is_published(ledger, submission.token, abandon=abandon)
    except StageGone:
        return None
    return PUBLISHED if published else None


async def read_logs(scheduler: Scheduler, requests: Sequence[tuple[Ledger, LogRequest]]) -> list[LogPiece | None]:
    pieces: dict[int, LogPiece | None] = {}
    for reader, packed in ((scheduler.staging, False), (scheduler.shared_folder, True)):
        own = {at: each for at, each in enumerate(requests) if each[1].submission.is_queue == packed}
        if reader and own:
            pieces.update(zip(own, await reader.read_logs(list(own.values())), strict=True))
    return [pieces.get(at) for at in range(len(requests))]


def _cancels(ledger: Ledger, look: Mapping[int, Observation]) -> Iterator[Cancel]:
    stage = for_scheduler(ledger)
    for submission in ledger.watched():
        if not submission.queue and submission.cancelling & submission.live:
            live = {slot: look[slot] for slot in submission.live if slot in look and look[slot].is_live}
            seen = {slot: live[slot] for slot in submission.cancelling & live}
            yield Cancel(stage, submission, seen, len(seen) == len(live))
