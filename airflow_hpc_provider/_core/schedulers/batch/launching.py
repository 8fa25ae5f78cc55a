"""The shell text of a submission: it writes the launcher, and hands that to the scheduler."""

import itertools
import posixpath
import re
from collections.abc import Sequence

from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef, revision_of
from airflow_hpc_provider._core.schedulers.base import Batch
from airflow_hpc_provider._core.schedulers.batch.dialect import Dialect
from airflow_hpc_provider._core.schedulers.batch.terms import BatchNotes, Launch, Submit, Ticket
from airflow_hpc_provider._core.staging import contents, layout
from airflow_hpc_provider._core.staging.layout import root_of, safe_name
from airflow_hpc_provider._core.transports.shell import quote, quote_path

UNWRITABLE = "unwritable"

# hpc_claim TOKEN_DIR ID [array] offers the token to a job, and sets $owner to whoever has it then.
CLAIM = """
hpc_claim() {
    owner=$2
    if ln -sn "$2" "$1/owner" 2>/dev/null; then [ "$3" != array ] || : 2>/dev/null >"$1/owner-$2"
    elif [ -L "$1/owner" ]; then owner=$(readlink "$1/owner")
    fi
}"""
# hpc_send TOKEN_DIR PLAN LAUNCHER START_DIR COMMAND [array] prints a marker, the exit code, the owner and the reply.
# It claims the token itself, so that a twin which starts first cannot take it from the job that we report.
SEND = f"""{CLAIM}
hpc_put() {{
    local made=0
    set -C; printf '%s' "$2" 2>/dev/null >"$1" && made=1; set +C
    [ $made = 1 ] || {{ printf '%s' "$2" >"$1.$$" && mv -f "$1.$$" "$1"; }}
}}
hpc_write() {{
    {{ [ -d "$1/ends" ] || mkdir -p "$1/ends"; }} && hpc_put "$1/plan" "$2" && hpc_put "$1/launch.sh" "$3"
}}
hpc_send() {{
    local code=0 reply= owner=
    if [ -L "$1/owner" ]; then :
    elif hpc_write "$@" 2>/dev/null || reply=$(hpc_write "$@" 2>&1); then
        reply=$(exec 2>&1 </dev/null; cd ~; {{ [ -d "$4" ] || mkdir -p -- "$4"; }} && CDPATH= cd -- "$4" && eval "$5")
        code=$?
        [[ $reply =~ $hpc_accepted ]] && hpc_claim "$1" "${{BASH_REMATCH[1]}}" "$6"
    else code={UNWRITABLE}
    fi
    [ -n "$owner" ] || [ ! -L "$1/owner" ] || owner=$(readlink "$1/owner")
    printf '%s %s %s\\n%s\\n' "$hpc_marker" "$code" "$owner" "${{reply:0:4000}}"
    [ -n "$owner" ]
}}
trap '' HUP PIPE
"""


def send(dialect: Dialect, stage: StageRef, batch: Batch, grace: float, *, instead: str | None = None) -> str:
    """With ``instead``, all is made ready, and that runs in place of the submit command."""
    submission, submit = batch.submission, submit_of(dialect, stage, batch)
    with BatchNotes.editing(submission) as notes:
        notes.name, notes.walltime = submit.name, submit.walltime
    words = [
        quote(Ticket.of(stage, submission).folder),
        quote(contents.plan(submission.slots, submission, stage.timeout, grace, as_script=bool(_script(batch)))),
        quote(launcher_of(dialect, stage, batch, submit)),
        quote_path(start_folder(stage, batch)),
        quote(_make_folders(submit.logs) + (instead or submit.command)),
        "array" if len(batch.jobs) > 1 else "",
    ]
    return f"hpc_send {' '.join(words)}"


def make_all_folders(batches: Sequence[Batch]) -> str:
    """In the stage folder. ``hpc_send`` would start a process for each."""
    scripts = (script for script in map(_script, batches) if script and not script.working_dir)
    folders = [
        *(layout.ends_dir(each.submission.token) for each in batches),
        *(layout.work_dir(e.slot) for e in scripts),
    ]
    return f"mkdir -p {' '.join(folders)} 2>/dev/null\n"


def submit_of(dialect: Dialect, stage: StageRef, batch: Batch, *, test: bool = False) -> Submit:
    """In a test, the jobs that it would wait for do not exist."""
    ticket, stem = Ticket.of(stage, batch.submission), safe_name(stage.stage_name) or "stage"
    after, each = ([], []) if test else _waits(dialect, stage, batch)
    return dialect.submit(Launch(ticket, batch.request, batch.jobs[0].request, stem, _script(batch), after, each, test))


def launcher_of(dialect: Dialect, stage: StageRef, batch: Batch, submit: Submit) -> str:
    submission = batch.submission
    identity = dialect.array_identity if Ticket.of(stage, submission).is_array else dialect.lone_identity
    wrapper = quote(f"{root_of(stage)}/{layout.wrapper(revision_of(stage, submission))}")
    call = f"exec bash {wrapper} {submission.token} {identity}"
    # The script's own path is in a variable, which the wrapper of an older stage folder ignores.
    return "\n".join([*submit.head, f"hpc_spooled=$0 {call}" if _script(batch) else call, ""])


def start_folder(stage: StageRef, batch: Batch) -> str:
    root, script = root_of(stage), _script(batch)
    return (script.working_dir or f"{root}/{layout.work_dir(script.slot)}") if script else root


def _script(batch: Batch) -> FrozenJob | None:
    return batch.jobs[0] if batch.jobs[0].header is not None else None


def parents_of(stage: StageRef, batch: Batch) -> list[SubmissionRef]:
    after = batch.submission.after
    newest_first = (each for each in reversed(stage.submissions) if each.token in after)
    return list(itertools.islice(newest_first, len(after)))[::-1]


def _waits(dialect: Dialect, stage: StageRef, batch: Batch) -> tuple[list[str], list[str]]:
    """``Launch.after`` and ``Launch.after_each``."""
    after, after_each = [], []
    for parent in parents_of(stage, batch):
        native_id, elements = str(parent.native_id), batch.submission.after[parent.token]
        if not elements:
            after_each.append(native_id)
        elif len(elements) == len(parent.slots) and (len(elements) == 1 or "array" in dialect.dependencies):
            after.append(native_id)
        else:
            after += (dialect.element_id.format(id=native_id, element=element) for element in sorted(elements))
    return after, after_each


def _make_folders(logs: Sequence[str]) -> str:
    """A scheduler fails a job in silence if its log's folder is missing. A folder that cannot be made is skipped."""
    # The job's id is not known yet, and a directive's ~ or $ is a mistake that no shell expands.
    folders = {posixpath.dirname(re.split(r"%(?!u)|\$|^~", path)[0]) for path in logs}
    paths = ('"$(id -un)"'.join(map(quote, folder.split("%u"))) for folder in sorted(folders) if folder)
    return "".join(f"mkdir -p -- {path} 2>/dev/null; " for path in paths)
