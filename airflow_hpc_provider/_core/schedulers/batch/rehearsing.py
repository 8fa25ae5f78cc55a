"""Shows what would be submitted to a command-line scheduler, and tries it in the scheduler's test mode."""

import re
import secrets
from collections.abc import Sequence

from airflow_hpc_provider._core.model.references import StageRef
from airflow_hpc_provider._core.model.rehearsal import Rehearsal
from airflow_hpc_provider._core.schedulers.base import Batch
from airflow_hpc_provider._core.schedulers.batch.launching import launcher_of, start_folder, submit_of
from airflow_hpc_provider._core.schedulers.batch.login_node import LoginNode
from airflow_hpc_provider._core.schedulers.batch.terms import BatchNotes, Ticket
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.layout import root_of
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.shell import quote, quote_path
from airflow_hpc_provider.exceptions import HpcError

# Each is a call to the scheduler.
_MOST_TESTS = 50
_UNTESTED = f"Only the first {_MOST_TESTS} submissions are tested."


async def foresee(node: LoginNode, stage: StageRef, count: int) -> int:
    await node.folder.foresee(stage)
    query = node.site_query(stage, count)
    reply = await node.run(f"({query.command}\n) </dev/null 2>&1")
    return query.read(Reply(0, reply.out, ""))


async def rehearse(node: LoginNode, stage: StageRef, batches: Sequence[Batch]) -> list[Rehearsal]:
    dialect, shown = node.dialect, []
    for batch in batches:
        with BatchNotes.editing(batch.submission) as notes:
            notes.clusters = dialect.site.clusters(batch.jobs[0], BatchNotes.of(stage).clusters)
        submit = submit_of(dialect, stage, batch)
        shown.append(Rehearsal(submit.command, launcher_of(dialect, stage, batch, submit)))
    if not dialect.has_test_mode:
        return shown
    verdicts = await _test(node, stage, batches[:_MOST_TESTS], shown)
    verdicts += [(None, _UNTESTED)] * (len(shown) - len(verdicts))
    return [each._replace(accepted=ok, verdict=said) for each, (ok, said) in zip(shown, verdicts, strict=True)]


async def _test(
    node: LoginNode, stage: StageRef, batches: Sequence[Batch], shown: Sequence[Rehearsal]
) -> list[tuple[bool | None, str]]:
    """The scheduler must read the scripts, so the stage folder exists meanwhile, with nothing else in it."""
    root, marker = root_of(stage), secrets.token_hex(8)
    lines = [
        f"hpc_root={quote(root)}",
        'mkdir -p -- "${hpc_root%/*}" && mkdir -m 700 -- "$hpc_root" || exit',
        "trap 'rm -rf -- \"$hpc_root\"' EXIT",
    ]
    for batch, each in zip(batches, shown, strict=False):
        folder, command = (
            quote(Ticket.of(stage, batch.submission).folder),
            submit_of(node.dialect, stage, batch, test=True).command,
        )
        lines += [
            f"mkdir -p {folder} && printf %s {quote(str(each.script))} >{folder}/{layout.LAUNCHER} || exit",
            f'(cd ~; CDPATH= cd -- {quote_path(start_folder(stage, batch))} 2>/dev/null || cd "$hpc_root"',
            f"eval {quote(command)}) </dev/null 2>&1; printf '\\n{marker} %s\\n' $?",
        ]
    reply = await node.run("\n".join(lines))
    found = re.findall(rf"(?s)(.*?)\n{marker} (\d+)\n", reply.text)
    if len(found) != len(batches):
        raise HpcError(f"Could not write the scripts to {root} for {node.title} to test: {reply.complaint}")
    return [(code == "0", said.strip()[-2000:]) for said, code in found]
