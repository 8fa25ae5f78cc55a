"""Reads what any attempts left, packed or not. That of jobs which were preassigned is first fetched and unpacked."""

import asyncio
import contextlib
import shutil
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from airflow_hpc_provider._core.engine.backends import secret_files
from airflow_hpc_provider._core.engine.backends.allocations import RETURNED, for_scheduler
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles
from airflow_hpc_provider._core.model.packing import Question, RunNews
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.model.specs import OutputSpec
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.downloads import require_delivered
from airflow_hpc_provider._core.staging.layout import FolderNotes
from airflow_hpc_provider._core.staging.packs.files import EndIndex
from airflow_hpc_provider._core.staging.records import Record
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider._core.transports.local import LocalTransport


async def collect(
    scheduler: Scheduler,
    workspace: Workspace,
    ledger: Ledger,
    attempts: Sequence[Attempt],
    index: EndIndex | None = None,
) -> dict[int, JobFiles]:
    plain, packed = _split(attempts)
    workspace = replace(workspace, mask=secret_files.mask_for(ledger, workspace.storage))
    own = replace(workspace, stage=for_scheduler(ledger))
    files = dict(await scheduler.staging.collect(own, plain)) if plain else {}
    if packed and scheduler.shared_folder:
        files |= await scheduler.shared_folder.collect(workspace, packed, index)
    elif packed:
        for submission, allocation in ledger.allocations():
            if allocation.read and any(e.job.slot in allocation.held.get(e.submission.token, ()) for e in packed):
                await bring_home(scheduler, workspace, ledger, submission)
        folder, here = _at_home(scheduler, ledger)
        files |= await folder.collect(replace(workspace, stage=here), packed)
    return _masked(files, workspace.mask)


async def preview(
    scheduler: Scheduler, ledger: Ledger, attempts: Sequence[Attempt], mask: Mask | None
) -> Mapping[int, JobFiles]:
    plain, packed = _split(attempts)
    files = dict(await scheduler.staging.preview(for_scheduler(ledger), plain, mask)) if plain else {}
    folder = scheduler.shared_folder if packed else None
    return _masked(files | dict(await folder.preview(ledger, packed, mask)) if folder else files, mask)


async def read_records(
    scheduler: Scheduler, ledger: Ledger, attempts: Sequence[Attempt], index: EndIndex | None
) -> Mapping[tuple[str, int], Record]:
    plain, packed = _split(attempts)
    found = dict(await scheduler.staging.read_records(for_scheduler(ledger), plain)) if plain else {}
    folder = scheduler.shared_folder if packed else None
    return found | dict(await folder.read_records(ledger, packed, index)) if folder else found


async def bring_home(
    scheduler: Scheduler, workspace: Workspace, ledger: Ledger, submission: Submission
) -> RunNews | str:
    """An ended allocation's events, or why there are none. A worker that has its files does not fetch them again."""
    (folder, here), (slot,) = _at_home(scheduler, ledger), submission.slots
    root = Path(layout.root_of(here))
    if not (root / layout.run_dir(slot)).exists() and submission.native_id:
        with tempfile.TemporaryDirectory(dir=root) as download:
            wanted = (OutputSpec(path=RETURNED, required=False, download_to=download),)
            job = FrozenJob("allocation", 0, slot, "", Request(), wanted)
            attempt = Attempt(job, submission, 1, submission.outcomes()[slot])
            own = replace(workspace, stage=for_scheduler(ledger), mask=secret_files.mask_for(ledger, workspace.storage))
            left = _masked(dict(await scheduler.staging.collect(own, [attempt])), own.mask).get(slot) or JobFiles()
            require_delivered({slot: left})
            if RETURNED not in left.outputs:
                said = (left.message if left.fault else None) or (left.stderr or "").strip()[-300:]
                return f"sent nothing back{f' ({said})' if said else ''}"
            await asyncio.to_thread(_unpack, Path(left.outputs[RETURNED]["location"]), root, slot)
    (found,) = await folder.packs.news([Question(here, {slot: {}}, {})])
    return found.runs[slot]


def remove(scheduler: Scheduler, ledger: Ledger) -> None:
    if ledger.preassigns:
        shutil.rmtree(_root(scheduler, ledger), ignore_errors=True)


def _masked(files: dict[int, JobFiles], mask: Mask | None) -> dict[int, JobFiles]:
    """Also what a scheduler has added in its own words."""
    if mask:
        for left in files.values():
            left.hide(mask)
    return files


def _split(attempts: Sequence[Attempt]) -> tuple[list[Attempt], list[Attempt]]:
    return [each for each in attempts if not each.submission.is_queue], [e for e in attempts if e.submission.is_queue]


def _root(scheduler: Scheduler, ledger: Ledger) -> Path:
    name = f"{layout.folder_name(ledger.stage_name, ledger.stage_id)}-packed"
    return Path(scheduler.staging.results_dir, name).expanduser().absolute()


def _at_home(scheduler: Scheduler, ledger: Ledger) -> tuple[SharedFolder, Ledger]:
    root = _root(scheduler, ledger)
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    here = Ledger(stage_id=ledger.stage_id, stage_name=ledger.stage_name, scheduler=ledger.scheduler)
    FolderNotes(folder=str(root)).put(here)
    return SharedFolder(LocalTransport(Endpoint()), str(root), 0, scheduler.site), here


def _unpack(archive: Path, root: Path, slot: int) -> None:
    """It is from outside, so only plain files are taken, and only to their own places. Its events come last."""
    run, draft = PurePosixPath(layout.run_dir(slot)), archive.parent / "run"
    draft.mkdir()
    with contextlib.suppress(tarfile.TarError, EOFError), tarfile.open(archive, "r|gz") as members:
        for member in members:
            path, source = PurePosixPath(member.name), members.extractfile(member) if member.isfile() else None
            if source and ".." not in path.parts and (path.parent == run or path.parts[:1] == ("jobs",)):
                target = draft / path.name if path.parent == run else root / path
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as file:
                    shutil.copyfileobj(source, file)
    (root / run).parent.mkdir(parents=True, exist_ok=True)
    draft.rename(root / run)
