"""Brings results back: an exit record for each verdict, and whole archives into a stage folder on the worker."""

import asyncio
import contextlib
import io
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_random_exponential

from airflow_hpc_provider._core.model.observations import Attempt, JobFiles, LogPiece, LogRequest
from airflow_hpc_provider._core.model.outcomes import COMPLETED, REASONS
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.schedulers.bohrium import logs
from airflow_hpc_provider._core.schedulers.bohrium.api import Api, Json, together
from airflow_hpc_provider._core.schedulers.bohrium.listing import LISTED, Lister
from airflow_hpc_provider._core.schedulers.bohrium.order import tidy
from airflow_hpc_provider._core.schedulers.bohrium.settings import BohriumSettings
from airflow_hpc_provider._core.schedulers.bohrium.states import JobNotes
from airflow_hpc_provider._core.schedulers.bohrium.transfer import Transfer
from airflow_hpc_provider._core.schedulers.bohrium.unpacking import Damaged, read_verdict, unpack
from airflow_hpc_provider._core.staging import budget, layout, parcel, records
from airflow_hpc_provider._core.staging.base import Staging, Workspace
from airflow_hpc_provider._core.staging.collect import collect
from airflow_hpc_provider._core.staging.parcel import BadParcel, ReturnedFiles
from airflow_hpc_provider._core.staging.records import Record
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

# Failures that brought no logs back are asked for them, a few requests each.
_MOST_EXPLAINED = 20


class Results(Staging):
    def __init__(
        self, api: Api, transfer: Transfer, lister: Lister, settings: BohriumSettings, encoding: str | None
    ) -> None:
        self._api, self._transfer, self._lister, self._settings = api, transfer, lister, settings
        self.results_dir = settings.results_dir
        self._encoding = encoding

    async def record(self, submission: SubmissionRef, detail: Json) -> Record | None:
        """The verdict is registered as a log, so that a look need not download an archive, which may be huge."""
        link = _archive_link(detail)
        if not link and LISTED in detail:
            text = await logs.tail(self._api, submission.native_id, parcel.VERDICT, records.HEAD)
            return parcel.parse_verdict((text or "").encode())
        if not link:
            return None
        for listed in _files(detail, "logFiles"):
            if str(listed.get("name")).rpartition("/")[2] == parcel.VERDICT:
                line = io.BytesIO()
                with contextlib.suppress(HpcError):
                    await self._transfer.download(str(listed["url"]), line, records.HEAD)
                if record := parcel.parse_verdict(line.getvalue()):
                    return record
        try:
            with tempfile.TemporaryFile() as file:
                if not await self._transfer.download(link, file, self._settings.max_result_size):
                    return None
                return parcel.parse_verdict(await asyncio.to_thread(read_verdict, file))
        except (BadParcel, OSError) as error:
            raise ClusterUnreachable(
                f"The result archive of job {submission.native_id} cannot be read: {error}."
            ) from None

    async def collect(self, workspace: Workspace, attempts: Sequence[Attempt]) -> dict[int, JobFiles]:
        root, width = self._root(workspace.stage), self._settings.parallel_requests
        ended = [each for each in attempts if each.outcome is not None]
        bad: dict[int, BadParcel] = {}
        for each, error in zip(ended, await together((self._bring(root, e) for e in ended), width), strict=False):
            if isinstance(error, BadParcel):
                bad[each.job.slot] = error
            elif error:
                raise error
        files = await collect(ReturnedFiles(root), ended, workspace.storage, 0, self._encoding, workspace.mask)
        for each in ended:
            _explain(each, files[each.job.slot], bad.get(each.job.slot))
        failed = [each for each in ended if each.outcome != COMPLETED]
        for error in await together(
            (self._add_error_info(e, files[e.job.slot], workspace.mask) for e in failed), width
        ):
            if error:
                raise error
        silent = [each for each in failed if files[each.job.slot].stderr is None]
        silent.sort(key=lambda each: each.outcome == "cancelled")
        await together(
            (self._ask_for_logs(each, files[each.job.slot], workspace.mask) for each in silent[:_MOST_EXPLAINED]), width
        )
        return files

    async def read_logs(self, requests: Sequence[tuple[StageRef, LogRequest]]) -> Sequence[LogPiece | None]:
        async def read(ask: LogRequest) -> LogPiece | None:
            file = layout.log(ask.slot, ask.submission.attempt, ask.stream)
            return await logs.read(self._api, ask.submission.native_id, file, ask.offset, ask.limit)

        asked = requests if self._settings.output_log else ()
        answers = await together((read(ask) for _, ask in asked), self._settings.parallel_requests)
        pieces = [answer if isinstance(answer, LogPiece) else None for answer in answers]
        return pieces + [None] * (len(requests) - len(pieces))

    async def remove(self, stage: StageRef) -> None:
        try:
            await asyncio.to_thread(shutil.rmtree, self._root(stage))
        except FileNotFoundError:
            pass
        except OSError as error:
            raise HpcError(f"Could not remove {self._root(stage)}: {error}") from None

    def _root(self, stage: StageRef) -> Path:
        name = f"{tidy(stage.stage_name)}-{tidy(stage.stage_id)[:12]}"
        return Path(self.results_dir).expanduser().absolute() / name

    async def _bring(self, root: Path, attempt: Attempt) -> None:
        retrying = AsyncRetrying(
            retry=retry_if_exception(lambda error: type(error) in (ClusterUnreachable, Damaged)),
            wait=wait_random_exponential(0.3, max=5),
            stop=stop_after_attempt(3),
            reraise=True,
        )
        done = root / layout.token_dir(attempt.submission.token) / "unpacked"
        try:
            if not done.exists() and await retrying(self._fetch, root, attempt):
                done.parent.mkdir(parents=True, exist_ok=True)
                done.touch()
        except OSError as error:
            raise HpcError(
                f"Could not write the results of job {attempt.submission.native_id} to {root}: {error}. Check the "
                "free space and the permissions there, or set another results_dir in the connection."
            ) from None

    async def _fetch(self, root: Path, attempt: Attempt) -> bool:
        submission, limit = attempt.submission, self._settings.max_result_size
        link = _archive_link(await self._lister.describe(submission, submission.native_id) or {})
        if not link:
            return False
        await asyncio.to_thread(root.mkdir, mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=root, prefix=".download-") as file:
            if not await self._transfer.download(link, file, limit):
                return False
            if self._settings.keep_archive:
                name = f"{tidy(attempt.job.name)}-{submission.native_id}.zip"
                await asyncio.to_thread(_keep, file, root / "backup" / name)
            await asyncio.to_thread(unpack, file, root, attempt, limit)
        return True

    async def _add_error_info(self, attempt: Attempt, left: JobFiles, mask: Mask | None) -> None:
        submission, outcome = attempt.submission, str(attempt.outcome)
        if not JobNotes.of(submission).has_error_info:
            return
        detail = await self._lister.describe(submission, submission.native_id) or {}
        info = str(detail.get("errorInfo") or "")
        if said := mask.text(info) if mask else info:
            known = submission.note_on(attempt.job.slot, outcome) or REASONS.get(outcome)
            left.message = f"{known}. Bohrium says: {self._api.http.quoted(said)}"

    async def _ask_for_logs(self, attempt: Attempt, left: JobFiles, mask: Mask | None) -> None:
        job_id = attempt.submission.native_id
        out, err = parcel.logs(attempt.job.slot, attempt.submission.attempt)
        left.stdout = await logs.tail(self._api, job_id, out, budget.TAIL_EACH, mask)
        left.stderr = await logs.tail(self._api, job_id, err, budget.TAIL_EACH, mask)
        # What went wrong before the wrapper began is in Bohrium's own log.
        left.stderr = left.stderr or await logs.tail(self._api, job_id, logs.CONSOLE, budget.TAIL_EACH, mask)


def _explain(attempt: Attempt, left: JobFiles, bad: BadParcel | None) -> None:
    if left.return_code is None:
        left.return_code, left.work_dir = JobNotes.of(attempt.submission).code, None
    if attempt.outcome != COMPLETED:
        return
    if bad:
        left.fault, left.message = "bad_output", f"its result archive {bad}"
    elif left.fault == "lost":
        left.message = "finished, but Bohrium no longer has its results, or this host gives no link to them"


def _keep(file: IO[bytes], target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(file.name)
    except OSError:
        shutil.copyfile(file.name, target)


def _files(detail: Json, kind: str) -> list[Json]:
    files = detail.get("jobFiles")
    listed = files.get(kind) if isinstance(files, dict) else None
    return [each for each in listed if isinstance(each, dict) and each.get("url")] if isinstance(listed, list) else []


def _archive_link(detail: Json) -> str:
    zips = (each["url"] for each in _files(detail, "outFiles") if str(each.get("name")).endswith(".zip"))
    return str(detail.get("resultUrl") or next(zips, ""))
