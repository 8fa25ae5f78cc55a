"""Puts queues of jobs into a stage folder, and reads how far the runners have come with them."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence

from airflow_hpc_provider._core.model.packing import News, Question, QueueNews, QueuePlan, RunNews
from airflow_hpc_provider._core.model.references import StageRef
from airflow_hpc_provider._core.model.slots import Slots, format_ranges
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.layout import root_of
from airflow_hpc_provider._core.staging.packs import events
from airflow_hpc_provider._core.staging.packs.definitions import PER_FILE
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.shell import join, quote
from airflow_hpc_provider.exceptions import ClusterUnreachable

# Of one runner's events in one read, and the most reads in one look: enough to catch up with a million jobs.
_BYTES, _READS = 2 * 1024**2, 128

# A queue appears whole, and only once. A folder that is in its place already has been declared void.
_PUBLISH = f"""
hpc_publish() {{
    [ ! -d "$1" ] || return 0
    mkdir -p "$1.$$/claims" && printf %s "$2" >"$1.$$/plan" && : >"$1.$$/{layout.CANCELLED}" &&
        : >"$1.$$/claims/next-0" && {{ mv -T "$1.$$" "$1" || [ -d "$1" ]; }}
}}
"""
_READ = f"""
shopt -s nullglob
hpc_queue() {{
    printf '%s queue %s\\n' "$hpc_marker" "$1"
    cd "$2" 2>/dev/null || {{ [ -e "$2" ] || echo gone; return; }}
    tr '\\n' ' ' <{layout.CANCELLED} && echo && cd claims && echo *
}}
hpc_run() {{
    local file name
    for file in "$2"/*.events; do
        name=${{file##*/}}; name=${{name%.events}}
        [[ $name =~ ^[0-9a-z]+$ ]] || continue
        [[ $3 =~ ,$name=([0-9]+) ]] || [[ 0 =~ (0) ]]
        printf '%s run %s %s\\n' "$hpc_marker" "$1" "$name"
        tail -c +$((BASH_REMATCH[1] + 1)) "$file" | head -c {_BYTES}
    done
}}
"""


def plan_text(plan: QueuePlan) -> str:
    return json.dumps({**plan.model_dump(), "per_file": PER_FILE})


class PackQueues:
    def __init__(self, transport: Transport, write_in: Callable[[StageRef, str], Awaitable[str]]) -> None:
        self._transport, self._write_in = transport, write_in

    async def publish(self, stage: StageRef, plans: Mapping[str, QueuePlan]) -> None:
        """By token. From then on, any live allocation may take their jobs."""
        calls = (f"hpc_publish {layout.queue_dir(token)} {quote(plan_text(plan))}" for token, plan in plans.items())
        await self._write_in(stage, _PUBLISH + " &&\n".join(calls))

    async def is_published(self, stage: StageRef, token: str, *, abandon: bool) -> bool:
        """With ``abandon``, one that is not never will be."""
        queue = layout.queue_dir(token)
        void = f"mkdir -p {queue}.$$ && : >{queue}.$$/void && mv -T {queue}.$$ {queue}; [ -d {queue} ] || exit\n"
        return "yes" in await self._write_in(stage, f"{void if abandon else ''}[ ! -e {queue}/plan ] || echo yes")

    async def mark(self, marks: Sequence[tuple[StageRef, str, Slots]]) -> None:
        """Tell the runners to stop these jobs of these queues, and not to start them. A later look confirms it."""
        files = (quote(f"{root_of(stage)}/{layout.queue_dir(token)}/{layout.CANCELLED}") for stage, token, _ in marks)
        lines = (f"echo {format_ranges(slots)} >>{file}" for file, (*_, slots) in zip(files, marks, strict=True))
        await self._transport.run("\n".join(lines))

    async def dismiss(self, stage: StageRef, slots: Sequence[int]) -> None:
        """Tell these allocations not to wait for more jobs. On a full disk they only wait out their time."""
        folders = join(f"{root_of(stage)}/{layout.run_dir(slot)}.dismissed" for slot in slots)
        await self._transport.run(f"mkdir -p {folders}")

    async def news(self, questions: Sequence[Question]) -> list[News]:
        """One command for all stages, unless much has happened."""
        answers = [
            News({slot: RunNews(dict(read), is_partial=True) for slot, read in each.runs.items()}) for each in questions
        ]
        for turn in range(_READS):
            marker, lines = secrets.token_hex(8), []
            for at, (question, answer) in enumerate(zip(questions, answers, strict=True)):
                root = root_of(question.stage)
                for token in () if turn else question.queues:
                    lines.append(f"hpc_queue {join([f'{at} {token}', f'{root}/{layout.queue_dir(token)}'])}")
                for slot, run in answer.runs.items():
                    if run.is_partial:
                        offsets = "".join(f",{name}={offset}" for name, offset in run.read.items())
                        lines.append(f"hpc_run {join([f'{at} {slot}', f'{root}/{layout.run_dir(slot)}', offsets])}")
                        run.is_partial = False
            if not lines:
                break
            reply = await self._transport.run(f"hpc_marker={marker}{_READ}" + "\n".join([*lines, "exit 0"]))
            if reply.code or reply.err.strip().startswith("tail:"):
                raise ClusterUnreachable(f"The packed jobs' events could not be read: {reply.complaint}")
            await asyncio.to_thread(_take, reply.out, marker, questions, answers)
        return answers


def _take(reply: bytes, marker: str, questions: Sequence[Question], answers: Sequence[News]) -> None:
    for piece in reply.split(f"{marker} ".encode())[1:]:
        head, _, body = piece.partition(b"\n")
        match head.decode().split():
            case ["run", at, slot, runner]:
                run, lines = answers[int(at)].runs[int(slot)], body[: body.rfind(b"\n") + 1]
                run.is_partial |= len(body) >= _BYTES
                # A line that is longer than a read is no event, and must not hold up those behind it.
                run.read[runner] = run.read.get(runner, 0) + (len(lines) or len(body) // _BYTES * _BYTES)
                events.take(run, runner, lines)
            case ["queue", at, token]:
                with contextlib.suppress(ValueError, OverflowError):
                    answers[int(at)].queues[token] = _queue_news(body.decode(), questions[int(at)].queues[token])


def _queue_news(text: str, slots: Slots) -> QueueNews:
    if text == "gone\n":
        return QueueNews(slots, Slots())
    marks, claims, _ = text.split("\n")
    names = claims.split()
    taken = max(int(name.removeprefix("next-")) for name in names if name.startswith("next-"))
    return QueueNews(
        Slots.of_ranges(marks.replace(" ", ",")), slots.first(taken) | map(int, filter(str.isdigit, names))
    )
