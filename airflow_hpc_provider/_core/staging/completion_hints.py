"""Tells from the names of exit records that a poll would be worth its while, without asking the scheduler."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.layout import root_of
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.shell import quote

# One session looks again and again for this long, since starting a login shell costs more than a listing.
_SHORTEST_STAY, _LONGEST_STAY = 3, 15
_SHORTEST_STEP, _LONGEST_STEP = 0.1, 2
_LISTINGS_A_SECOND, _LISTINGS_A_PROCESS = 500, 100
_REMEMBER = 600

# Takes pairs of a count and a folder, and prints the number of each folder that holds so many records. The
# records of a script's own array say how many there will be. A count that begins with + is of the bytes in
# an allocation's events instead. The dots end the loop when nobody listens.
_WATCH = """
shopt -s nullglob
hpc_look() {
    local at=0 found=1 need has ends line
    while [ $# != 0 ]; do
        need=$1 ends=("$2"/*)
        has=${#ends[@]}
        if [[ $need = +* ]]; then
            for line in $(stat -c %s /dev/null "$2"/*.events); do need=$((need - line)); done
            has=0
        elif [[ ${ends[0]##*/} = *-* ]] && read -r line <"${ends[0]}"; then
            line=${line#* parts=}; need=${line%% *}
        fi
        if [ "$has" -ge "$need" ]; then printf ' %s ' "$at"; found=0; fi
        at=$((at + 1)); shift 2
    done
    return $found
}
until hpc_look "$@" || [ $((hpc_rounds -= 1)) -le 0 ]; do printf . && sleep "$hpc_step" || exit; done
"""


class _Sign(NamedTuple):
    submission: SubmissionRef
    folder: str
    records: str

    @property
    def key(self) -> tuple[str, str]:
        return self.submission.token, self.records


class CompletionHints:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._overhead = 0.0
        #: When each sign was first and last seen.
        self._seen: dict[tuple[str, str], tuple[float, float]] = {}

    async def wait(self, stages: Sequence[StageRef]) -> bool:
        """Waits some seconds for a sign."""
        began = time.time()
        self._seen = {key: times for key, times in self._seen.items() if began < times[1] + _REMEMBER}
        signs = [sign for stage in stages for sign in _signs(stage) if self._is_heeded(sign, began)]
        if not signs:
            return False
        age = began - max(sign.submission.submitted_at for sign in signs)
        cost = sum(_LISTINGS_A_PROCESS if sign.records.startswith("+") else 1 for sign in signs)
        step = min(max(age / 150, cost / _LISTINGS_A_SECOND, _SHORTEST_STEP), _LONGEST_STEP)
        pauses = round(min(max(5 * self._overhead, _SHORTEST_STAY), _LONGEST_STAY) / step)
        pairs = " ".join(f"{sign.records} {quote(sign.folder)}" for sign in signs)
        reply = await self._transport.run(f"hpc_step={step:.2f} hpc_rounds={pauses + 1}; set -- {pairs}{_WATCH}")

        now, numbers = time.time(), set(reply.text.split())
        self._overhead = now - began - step * reply.text.count(".")
        # A poll may have come meanwhile, and seen the same.
        found = [sign for at, sign in enumerate(signs) if str(at) in numbers and sign.submission.is_live]
        for sign in found:
            self._seen[sign.key] = self._seen.get(sign.key, (now, now))[0], now
        return bool(found)

    def _is_heeded(self, sign: _Sign, now: float) -> bool:
        """A job can stay in the queue long after its record is written, so a sign that lasts counts ever less."""
        first, last = self._seen.get(sign.key, (0, 0))
        return now >= last + (last - first) / 2


def _signs(stage: StageRef) -> Iterator[_Sign]:
    """A submission has ended, or has room to spare for one behind it. For an eager stage, any one job has ended."""
    watched, events = list(stage.watched()), stage.awaited_events
    for submission in watched:
        if submission.throttle == 0:
            continue
        count = len(submission.slots)
        if stage.is_eager:
            count -= len(submission.live) - 1
        elif submission.throttle and submission is not watched[-1]:
            count -= min(submission.throttle, len(submission.live)) - 1
        yield _Sign(submission, f"{root_of(stage)}/{layout.ends_dir(submission.token)}", str(count))
        if events and (read := events.get(slot := min(submission.slots))) is not None:
            yield _Sign(submission, f"{root_of(stage)}/{layout.run_dir(slot)}", f"+{read + 1}")
