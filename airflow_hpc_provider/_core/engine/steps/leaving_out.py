"""Tells a job that gathers which of its parents have failed, before it is sent."""

from collections.abc import Sequence

from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging import layout

# A job that had other parents before starts afresh, so that nothing of theirs stays in its folder.
_TELL = """
hpc_tell() {
    [ "$(cat "$1/left-out" 2>/dev/null)" != "slots $2" ] || return 0
    [ ! -d "$1/work" ] || { chmod -R u+w "$1/work"; rm -rf "$1"/{work,staged,before,links}; }
    mkdir -p "$1" && echo "slots $2" >"$1/left-out.$$" && mv -f "$1"/left-out{.$$,} || exit
}
"""


async def tell(scheduler: Scheduler, ledger: Ledger, submissions: Sequence[Submission]) -> None:
    """Where no folder is shared, the relay leaves their files out instead."""
    calls = [
        f"hpc_tell {layout.job_dir(slot)} '{' '.join(map(str, parents))}'\n"
        for submission in submissions
        for slot, parents in submission.left_out.items()
    ]
    if calls and (folder := scheduler.shared_folder):
        await folder.write_in(ledger, _TELL + "".join(calls))
