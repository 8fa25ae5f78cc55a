"""Puts secrets where a submission's jobs can read them, for as long as one of those can start."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence

from airflow_hpc_provider._core.model.faults import StageGone
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.secrets import MOST_SECRETS, Mask, key_of
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging import layout, secret_references
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider._core.staging.upload import require_written
from airflow_hpc_provider._core.transports.shell import join, quote
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, InvalidStage


def references(jobs: Iterable[FrozenJob], others: Iterable[str] = ()) -> list[str]:
    found = {each for job in jobs for _, each in job.definition.secrets}.union(others)
    if len(found) > MOST_SECRETS:
        raise InvalidStage(
            f"A stage may use {MOST_SECRETS} different secrets, and this one has {len(found)}. Split it."
        )
    return sorted(found)


def resolve(secrets: Sequence[str], storage: Storage, *, busy: bool) -> bytes:
    """The text of a file with these secrets. A ``busy`` stage has live jobs."""
    if not secrets:
        return b""
    assert storage.vault
    try:
        pairs = [f"{key_of(each)}\0{storage.vault.value(each)}\0" for each in secrets]
    except InvalidStage as error:
        if busy:
            # A secrets backend that is down looks the same, and is no reason to cancel the live jobs.
            raise ClusterUnreachable(str(error)) from None
        raise
    return "".join(pairs).encode(errors="surrogateescape")


async def write(
    scheduler: Scheduler, workspace: Workspace, ledger: Ledger, submissions: Sequence[Submission], text: bytes
) -> None:
    """Each submission has a name of its own for the file, so that nobody can remove one that a later one needs."""
    await write_for(
        scheduler, workspace, ledger, [each.token for each in submissions if not each.is_for_the_stage], text
    )


async def write_for(
    scheduler: Scheduler, workspace: Workspace, ledger: Ledger, tokens: Sequence[str], text: bytes
) -> None:
    """The build of an environment has its key for a token."""
    if not text or not tokens:
        return
    folder = scheduler.shared_folder
    assert folder
    ledger.secret_files = sorted({*ledger.secret_files, *tokens})
    workspace.save()

    async def data() -> AsyncIterator[bytes]:
        yield text

    root, draft = layout.root_of(ledger), f"{tokens[0]}.part"
    script = (
        f"cd {quote(root)} && {secret_references.noting(ledger.secrets)} || exit\n"
        f"umask 077; mkdir -p {layout.SECRETS} && cd {layout.SECRETS} && cat >{draft} || exit\n"
        f'for each in {join(tokens)}; do cp {draft} "$each.new" && mv -f "$each.new" "$each" || exit; done; rm {draft}'
    )
    require_written(await folder.transport.run(script, data()), f"{folder.transport.where}:{root}")


async def remove_spent(scheduler: Scheduler, ledger: Ledger) -> None:
    """If that fails, the next call tries again."""
    if not ledger.secret_files or (folder := scheduler.shared_folder) is None:
        return
    needed = {each.token for each in ledger.submissions if each.live - each.cancelling}
    if spent := set(ledger.secret_files) - needed - set(ledger.current.building):
        with contextlib.suppress(HpcError):
            with contextlib.suppress(StageGone):
                await folder.write_in(
                    ledger, f'for each in {join(spent)}; do rm -f {layout.SECRETS}/"$each"* || exit; done'
                )
            ledger.secret_files = [token for token in ledger.secret_files if token not in spent]


def mask_for(ledger: Ledger, storage: Storage) -> Mask | None:
    return storage.vault.mask(ledger.hidden) if ledger.hidden and storage.vault else None
