"""Says what has changed in a job since an earlier one of its name, from a short sum of each of its parts. Pure."""

import zlib
from collections.abc import Callable

from airflow_hpc_provider._core.model.manifest import FrozenJob

_WIDTH = 4
# Their order is stored, so a new one goes last.
_PARTS: dict[str, Callable[[FrozenJob], object]] = {
    "code": lambda job: (job.definition.text, job.definition.function, job.definition.python),
    "params": lambda job: job.definition.params,
    "args": lambda job: job.definition.args,
    "env": lambda job: (job.definition.env, job.definition.secrets),
    "setup": lambda job: job.definition.setup,
    "inputs": lambda job: (
        [bundle.digest for bundle in job.definition.inputs],
        [(link.source, link.path, link.job) for link in job.definition.links],
    ),
    "source_dir": lambda job: job.definition.source_dir and job.definition.source_dir.digest,
    "outputs": lambda job: [(each.path, each.required, each.allow_existing, each.temporary) for each in job.outputs],
    "working_dir": lambda job: job.working_dir,
    "image": lambda job: job.request.image,
    "after": lambda job: job.after,
    "packages": lambda job: job.definition.recipe and job.definition.recipe.packages.digest,
    "scratch": lambda job: bool(job.scratch),
    "ranks": lambda job: job.definition.ranks and (job.request.nodes or 1, job.request.tasks_per_node or 1),
}

NEW = "no earlier job of that name has completed"
PARENT_RUNS = "a job before it runs"
OUTPUT_CHANGED = "an output has changed or gone"
TAKEN_FILES_GONE = "a job that must run takes files from it that have changed or gone"
UNREADABLE = "its earlier results cannot be read, or fail the present checks"
MAY_BE_NEEDED = "propose may add a job that takes its temporary outputs"
_OTHER = "something else has changed, such as a remote input, its image's file or its index"


def part_sums(job: FrozenJob) -> str:
    return "".join(f"{zlib.crc32(repr(part(job)).encode()) & 0xFFFF:04x}" for part in _PARTS.values())


def since(earlier: str, job: FrozenJob, *, parent_runs: bool) -> str:
    """``earlier`` are the ``part_sums`` of a job with another digest. They may be empty."""
    spans = ((name, slice(at * _WIDTH, (at + 1) * _WIDTH)) for at, name in enumerate(_PARTS))
    if changed := [name for name, span in spans if earlier[span] not in ("", job.part_sums[span])]:
        return f"there is a change in its {' and '.join(changed)}"
    return PARENT_RUNS if parent_runs else _OTHER if earlier else "it has changed"
