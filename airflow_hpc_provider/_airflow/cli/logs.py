"""``airflow hpc logs``: one job's whole log, from its stage folder."""

import codecs
import contextlib
import sys
from argparse import Namespace
from typing import IO

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.cli import past_stages
from airflow_hpc_provider._airflow.cli.display import Report, printable
from airflow_hpc_provider._airflow.cli.target import WrongArgument
from airflow_hpc_provider._airflow.compat import teams
from airflow_hpc_provider._airflow.secrets.vault import AirflowVault
from airflow_hpc_provider._core.model.secrets import Blindfold, Mask
from airflow_hpc_provider._core.staging import job_index, past_results, secret_references
from airflow_hpc_provider._core.staging.job_index import Log
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.hooks.base import BaseHpcHook


def logs(out: IO[bytes], hook: BaseHpcHook, args: Namespace) -> Report:
    scheduler = hook._watcher.scheduler
    if scheduler.shared_folder is None:
        raise WrongArgument(
            f"The jobs of {scheduler.title} share no folder with us to read logs from. Their ends are in the task's "
            "result."
        )
    folder = scheduler.shared_folder
    root, log = portal.run(_find(folder, args))
    portal.run(_show(out, folder, log, Mask() if args.unmasked else _mask_of(folder, root)))
    return {"ok": True}


def _mask_of(folder: SharedFolder, root: str) -> Mask:
    references = portal.run(secret_references.read(folder.transport, root))
    vault = AirflowVault(renders=False, variable=teams.variable)
    if references is None:
        cause = f"{root} does not say which secrets its jobs were given"
    elif isinstance(mask := vault.mask(references, alone=True), Blindfold):
        cause = f"not all of its stage's secrets can be looked up here ({', '.join(references)})"
    else:
        return mask
    raise HpcError(f"The log cannot be masked, since {cause}. To print it as it is, add --unmasked.")


async def _show(out: IO[bytes], folder: SharedFolder, log: Log, mask: Mask) -> None:
    held, decoder = b"", codecs.getincrementaldecoder(folder.encoding or "utf-8")("replace")

    async def take(chunk: bytes) -> None:
        nonlocal held
        held += chunk
        end = mask.undecided(held, folder.encoding)
        write(held[:end])
        held = held[end:]

    def write(data: bytes) -> None:
        chunk = mask.data(data, folder.encoding) or b""
        if out.isatty():
            lines = decoder.decode(chunk).replace("\r\n", "\n").replace("\r", "\n").expandtabs().split("\n")
            chunk = "\n".join(map(printable, lines)).encode()
        out.write(chunk)

    # A reader such as head may have seen enough.
    with contextlib.suppress(BrokenPipeError):
        await job_index.stream_log(folder.transport, log, take)
        write(held)


async def _find(folder: SharedFolder, args: Namespace) -> tuple[str, Log]:
    """With the stage folder that holds it, which for a reused job is another stage's."""
    transport, stream = folder.transport, "stderr" if args.stderr else "stdout"
    roots = [each.path for each in past_stages.chosen(await folder.folders([]), args)]
    slots = await job_index.slots_of(transport, roots, args.job)
    if not slots:
        raise WrongArgument(f"No such stage folder has a job {args.job!r}. `airflow hpc results` lists the names.")
    root = next(each for each in roots if each in slots)
    if len(slots) > 1:
        print(printable(f"{len(slots):,} stages have that job. This is the newest: {root}"), file=sys.stderr)
    found = await job_index.logs_of(transport, root, slots[root], stream)
    if not found and (homes := await _reused_from(folder, root, args.job)):
        root, slot = homes.popitem()
        found = await job_index.logs_of(transport, root, slot, stream)
    if not found:
        raise HpcError(f"Job {args.job!r} has no log in {root}: it has not started, or its files have been removed.")
    if args.attempt is not None and args.attempt not in found:
        raise WrongArgument(f"Job {args.job!r} has logs of the attempts {', '.join(map(str, sorted(found)))} only.")
    return root, found[args.attempt or max(found)]


async def _reused_from(folder: SharedFolder, root: str, name: str) -> dict[str, int]:
    """The folder and slot of the job that ran in its place."""
    ids = set()
    with await past_results.fetch(folder.transport, [root], None) as lists, contextlib.suppress(*past_results.DAMAGED):
        ids = {job["stage_id"] for _, _, jobs in past_results.lists_in(lists) for job in jobs if job["name"] == name}
    roots = [each.path for each in await folder.folders([]) if each.origin.get("stage_id") in ids] if ids else []
    return await job_index.slots_of(folder.transport, roots, name)
