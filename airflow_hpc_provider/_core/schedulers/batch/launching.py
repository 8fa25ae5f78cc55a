"""The shell text of a submission: it writes the launcher, and hands that to the scheduler."""

from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.schedulers.base import Batch
from airflow_hpc_provider._core.schedulers.batch.cluster import root_of, stem_of, ticket_of
from airflow_hpc_provider._core.schedulers.batch.dialect import Dialect, Launch
from airflow_hpc_provider._core.schedulers.batch.log_folders import make_log_folders
from airflow_hpc_provider._core.staging import contents, layout
from airflow_hpc_provider._core.transports.shell import quote, quote_path

UNWRITABLE = "unwritable"

# hpc_send TOKEN_DIR PLAN LAUNCHER START_DIR COMMAND prints a marker, the exit code, the owner and the reply.
# It claims the token itself, so that a twin which starts first cannot take it from the job that we report.
SEND = f"""
hpc_put() {{ printf '%s' "$2" >"$1.$$" && mv -f "$1.$$" "$1"; }}
hpc_send() {{
    local code=0 reply= owner=
    if [ -L "$1/owner" ]; then :
    elif reply=$({{ mkdir -p "$1/ends" && hpc_put "$1/plan" "$2" && hpc_put "$1/launch.sh" "$3"; }} 2>&1); then
        reply=$(exec 2>&1 </dev/null; cd ~; mkdir -p -- "$4" && CDPATH= cd -- "$4" && eval "$5")
        code=$?
        [[ $reply =~ $hpc_accepted ]] && owner=${{BASH_REMATCH[1]}} && ln -sn "$owner" "$1/owner" 2>/dev/null
    else code={UNWRITABLE}
    fi
    [ ! -L "$1/owner" ] || owner=$(readlink "$1/owner")
    printf '%s %s %s\\n%s\\n' "$hpc_marker" "$code" "$owner" "${{reply:0:4000}}"
    [ -n "$owner" ]
}}
trap '' HUP PIPE
"""


def send(dialect: Dialect, ledger: Ledger, batch: Batch, grace: float) -> str:
    root, submission, first = root_of(ledger), batch.submission, batch.jobs[0]
    ticket = ticket_of(ledger, submission)
    script = first if first.header is not None else None
    launch = Launch(ticket, batch.request, stem_of(ledger), f"{root}/{layout.launcher(submission.token)}", script)
    submission.handle.update(dialect.notes(launch))
    identity = dialect.array_identity if ticket.is_array else dialect.lone_identity
    call = f"exec bash {quote(f'{root}/{layout.wrapper(str(ledger.revision))}')} {submission.token} {identity}"
    if script:
        # In a variable, which the wrapper of an older stage folder ignores.
        call = f"hpc_spooled=$0 {call}"
    start = (script.working_dir or f"{root}/{layout.work_dir(script.slot)}") if script else root
    words = [
        quote(ticket.folder),
        quote(contents.plan(ledger, submission, grace, as_script=script is not None)),
        quote("\n".join([*dialect.launcher_head(launch), call, ""])),
        quote_path(start),
        quote(make_log_folders(launch) + dialect.submit_command(launch)),
    ]
    return f"hpc_send {' '.join(words)}"
