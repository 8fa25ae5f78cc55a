"""A completed job is kept only if the files are intact that its children, which must run, take from it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from airflow_hpc_provider._core.model.manifest import FrozenJob, Link
from airflow_hpc_provider._core.staging import contents
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider._core.transports.shell import quote
from airflow_hpc_provider.exceptions import ClusterUnreachable

# hpc_check JOB_FOLDER TRUSTED SLOT WORKING_DIR KEY SOURCE prints 1 if those files are as their job left them. Files
# that nobody was known to want have no stamp. A lone one in the job's own folder can only have gone.
_CHECK = """
hpc_check() {
    local hpc_expected
    hpc_find_given "$1" "$5" "$4"
    if read -r hpc_expected <"$hpc_stamped"; then [ "$(hpc_stamp "$hpc_base" "$6")" = "$hpc_expected" ]
    elif [ "$2" = 1 ]; then (cd "$hpc_base" && hpc_match "$6" && [ "${#hpc_matches[@]}" != 0 ])
    else [ -z "$4" ] && [ -f "$hpc_base/$6" ]
    fi && printf 1 || printf 0
} 2>/dev/null
"""


async def unfit(
    folder: SharedFolder,
    jobs: Sequence[FrozenJob],
    completed: Mapping[str, str],
    is_trusted: Callable[[Link], bool] = lambda _: True,
) -> set[str]:
    """The names of the jobs that must run after all, with their descendants.

    ``completed`` has each kept job's folder, by name. The files of a link that ``is_trusted`` need only be there.
    """
    named, spoilt, asked = {job.name: job for job in jobs}, set[str](), set[tuple[str | None, str]]()
    running = [job for job in jobs if job.name not in completed]
    while running:
        links = {
            (link.job, link.source): link
            for job in running
            for link in job.links
            if link.job in completed and link.job not in spoilt and (link.job, link.source) not in asked
        }
        asked.update(links)
        words = (
            f"{quote(completed[str(link.job)])} {int(is_trusted(link))} "
            + contents.given_by(link, named[str(link.job)].working_dir)
            for link in links.values()
        )
        verdicts = await _check(folder, list(words))
        broken = {str(link.job) for link, is_intact in zip(links.values(), verdicts, strict=True) if not is_intact}
        running = [named[name] for name in with_descendants(jobs, broken) - spoilt]
        spoilt.update(job.name for job in running)
    return spoilt


def with_descendants(jobs: Iterable[FrozenJob], names: Collection[str]) -> set[str]:
    children: dict[str, list[str]] = defaultdict(list)
    for job in jobs if names else ():
        for parent in job.after:
            children[parent].append(job.name)
    reached, edge = set(names), set(names)
    while edge := {child for name in edge for child in children[name]} - reached:
        reached |= edge
    return reached


async def _check(folder: SharedFolder, calls: Sequence[str]) -> list[bool]:
    if not calls:
        return []
    script = contents.remote_file("files.sh").decode() + _CHECK + "".join(f"hpc_check {each}\n" for each in calls)
    reply = await folder.transport.run(script)
    if len(reply.text) != len(calls):
        raise ClusterUnreachable(
            f"{folder.transport.where} could not be asked for earlier jobs' files: {reply.complaint}"
        )
    return [each == "1" for each in reply.text]
