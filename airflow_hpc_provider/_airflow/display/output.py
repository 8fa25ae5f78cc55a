"""Reads what jobs print while they run: all of a single job's, and a sample of a stage's."""

import asyncio
import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from airflow_hpc_provider._airflow.display.stage_view import Change, Output, StageView
from airflow_hpc_provider._airflow.display.wording import lines_of, log_output
from airflow_hpc_provider._core.engine.watch.tracker import Log
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.observations import LogPiece, LogRequest
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.model.units import show_size
from airflow_hpc_provider._core.staging.text import as_log

_STREAMS: tuple[Literal["stdout", "stderr"], ...] = ("stdout", "stderr")
# Bytes of each stream: logged at one look, and kept for the tab.
_STREAMED = 64 * 1024
_TAIL = 2048
# Of a stage's jobs, the first failures are read once, and a few running ones now and then.
_FAILURES = 50
_SAMPLED = 16
_SAMPLE_EVERY = 30
_PATIENCE = 20

_Job = tuple[Submission, int]


class OutputReader:
    def __init__(self, board: StageView, log: Log) -> None:
        self._board = board
        self._log = log
        self._sampled_at = 0.0
        self.mask: Mask | None = None
        # By token, slot and stream: the offset that a log has been read to, and its end, if that may be the beginning
        # of a secret. This is not on the board, which Airflow stores.
        self._undecided: dict[tuple[str, int, str], tuple[int, bytes]] = {}

    async def stream(self, ledger: Ledger, changes: Sequence[Change], watcher: Watcher) -> bool:
        """Log what a single job has printed since the last look. True if there was anything."""
        jobs = [(sub, slot) for sub in ledger.watched() if not sub.is_for_the_stage for slot in sub.running]
        jobs += [(each.submission, each.slot) for each in changes if each.ends and each.submission.native_id]
        found = False
        for job, output, stream, piece in await self._read(ledger, jobs, watcher, _STREAMED):
            data = output.unfinished.pop(stream, "").encode("latin-1")
            if piece:
                found = True
                skipped = piece.end - output.offsets.get(stream, 0) - _STREAMED
                if skipped > 0:
                    self._log.info("(%s of %s skipped; the job's own log has it all)", show_size(skipped), stream)
                data = piece.data if skipped > 0 else data + piece.data
                _take(output, stream, piece, ledger.looked_at)
            whole, newline, rest = data.rpartition(b"\n")
            if rest and job[0].is_live and len(rest) < _TAIL:
                data, output.unfinished[stream] = whole + newline, rest.decode("latin-1")
            log_output(self._log, stream, lines_of(as_log(data, output.encoding)))
        del self._board.outputs[:-_FAILURES]
        return found

    async def sample(self, ledger: Ledger, failed: Sequence[Change], ended: Sequence[Change], watcher: Watcher) -> bool:
        """Bring the tails of some of a stage's jobs up to date. True if one has grown."""
        board = self._board
        room = max(_FAILURES - sum(each.failed for each in board.outputs), 0)
        fresh = [each for each in failed[:room] if each.submission.native_id]
        followed = {(each.token, each.slot) for each in board.outputs}
        fresh += [each for each in ended if (each.row.token, each.slot) in followed and each not in fresh]
        jobs = [(each.submission, each.slot) for each in fresh]
        if ledger.looked_at >= self._sampled_at + _SAMPLE_EVERY:
            running = ((sub, slot) for sub in ledger.watched() if sub.token in board.rows for slot in sub.running)
            if sampled := list(itertools.islice(running, _SAMPLED)):
                jobs += sampled
                self._sampled_at = ledger.looked_at
        found = False
        for (submission, slot), output, stream, piece in await self._read(ledger, jobs, watcher, _TAIL):
            output.failed = any(each.submission is submission and each.slot == slot for each in failed[:room])
            if piece:
                found = True
                _take(output, stream, piece, ledger.looked_at)
        outdated = {id(each) for each in [each for each in board.outputs if not each.failed][: -3 * _SAMPLED]}
        board.outputs = [each for each in board.outputs if id(each) not in outdated]
        return found

    async def _read(
        self, ledger: Ledger, jobs: Sequence[_Job], watcher: Watcher, limit: int
    ) -> list[tuple[_Job, Output, str, LogPiece | None]]:
        asked, requests = [], []
        for submission, slot in jobs:
            output = self._board.output_of(submission.token, slot) or Output(submission.token, slot)
            self._board.outputs = [*(each for each in self._board.outputs if each is not output), output]
            for stream in _STREAMS:
                asked.append(((submission, slot), output, stream))
                requests.append(LogRequest(submission, slot, stream, output.offsets.get(stream, 0), limit))
        pieces: Sequence[LogPiece | None] = [None] * len(asked)
        if requests:
            # Output is not worth holding up the next look for.
            with contextlib.suppress(Exception):
                pieces = await asyncio.wait_for(watcher.read_logs(ledger, requests), _PATIENCE)
        if mask := self.mask:
            pieces = [self._masked(mask, *each) for each in zip(requests, pieces, strict=True)]
            followed = {(each.token, each.slot) for each in self._board.outputs}
            self._undecided = {key: end for key, end in self._undecided.items() if key[:2] in followed}
        return [(*each, piece) for each, piece in zip(asked, pieces, strict=True)]

    def _masked(self, mask: Mask, request: LogRequest, piece: LogPiece | None) -> LogPiece | None:
        """A secret may be spread over any number of pieces."""
        key, is_live = (request.submission.token, request.slot, request.stream), request.slot in request.submission.live
        offset, held = self._undecided.get(key, (0, b""))
        if piece is None:
            if is_live or not held:
                return None
            output = self._board.output_of(*key[:2])
            piece = LogPiece(b"", offset, output.encoding if output else None)
        follows = offset == request.offset and 0 <= piece.end - offset <= request.limit
        data = held + piece.data if follows else piece.data
        end = mask.undecided(data, piece.encoding) if is_live else len(data)
        self._undecided[key] = piece.end, data[end:]
        shown = mask.data(data[:end], piece.encoding, cut=not follows)
        return None if shown is None else replace(piece, data=shown)


def _take(output: Output, stream: str, piece: LogPiece, now: float) -> None:
    follows = piece.end >= output.offsets.get(stream, 0)
    earlier = output.tails.get(stream, "") if follows and len(piece.data) < _TAIL else ""
    output.tails[stream] = (earlier + as_log(piece.data[-_TAIL:], piece.encoding))[-_TAIL:]
    output.offsets[stream], output.read_at, output.encoding = piece.end, now, piece.encoding
