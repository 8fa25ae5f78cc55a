"""What an allocation asks for, and which jobs fit in it. Pure."""

from collections.abc import Iterable
from dataclasses import replace

from airflow_hpc_provider._core.model.defaults import merged_defaults
from airflow_hpc_provider._core.model.ledger import Rules
from airflow_hpc_provider._core.model.manifest import FrozenJob, Payload, Request
from airflow_hpc_provider._core.model.specs import ResourcesSpec
from airflow_hpc_provider._core.model.validation import validated
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider.exceptions import InvalidStage

# Each is a queue, which every runner looks at.
MOST_REQUESTS = 1000
_SHARED = ("cpus", "memory", "gpus", "walltime")


def with_pack(rules: Rules, pack: ResourcesSpec, scheduler: Scheduler, job_defaults: object) -> Rules:
    """An allocation goes where the jobs would have gone, unless ``pack`` says otherwise."""
    defaults = merged_defaults(scheduler.site.job_defaults, job_defaults).get("resources") or {}
    usual, asked = validated(ResourcesSpec, defaults, "resources in job_defaults"), Request(**dict(pack))
    request = replace(
        asked,
        queue=asked.queue or usual.queue,
        account=asked.account or usual.account,
        options=usual.options | asked.options,
        image=asked.image or (usual.image if scheduler.starts_images else None),
    )
    if mistake := _mistake(rules, request, scheduler):
        raise InvalidStage(mistake)
    try:
        scheduler.admit(FrozenJob("allocation", 0, 0, "", request, payload=Payload("command", b":")))
    except InvalidStage as error:
        raise InvalidStage(f"policy.pack is invalid: {error}") from None
    return rules.model_copy(update={"pack": request})


def _mistake(rules: Rules, pack: Request, scheduler: Scheduler) -> str | None:
    nodes = pack.nodes or 1
    if scheduler.cannot_pack:
        return scheduler.cannot_pack
    if pack.cpus is None or (pack.tasks_per_node or 1) > 1:
        return "policy.pack needs cpus, the number on each of its nodes, and no tasks_per_node."
    if nodes > 1 and scheduler.on_each_node is None:
        return f"An allocation on {scheduler.title} has one node. Raise max_allocations instead of policy.pack's nodes."
    if pack.image and not scheduler.starts_images:
        return "An allocation runs in no container here. Give the image in the jobs' resources, not in policy.pack."
    if nodes > (rules.max_concurrent or nodes):
        return "max_concurrent is less than policy.pack's nodes, so some would be idle. Ask for fewer."
    if rules.max_core_hours and not pack.walltime:
        return "max_core_hours counts a live allocation at its walltime, so give one in policy.pack."
    if rules.max_memory and rules.max_memory > (pack.memory or 0):
        return "max_memory is more than policy.pack's memory. Lower it, or give the allocations more."
    if rules.max_walltime and rules.max_walltime > (pack.walltime or rules.max_walltime):
        return "max_walltime is more than policy.pack's walltime. Lower it, or give the allocations more."
    return None


def admit(job: FrozenJob, pack: Request, scheduler: Scheduler) -> None:
    asked = job.request
    if (asked.nodes or 1) > (pack.nodes or 1):
        remedy = "Raise that" if scheduler.on_each_node else f"On {scheduler.title}, run it in a stage of its own"
        raise InvalidStage(f"it asks for more nodes than policy.pack does. {remedy}.")
    if asked.tasks_per_node and (cpus := _cpus_on_a_node(asked)) > (pack.cpus or 0):
        raise InvalidStage(
            f"its tasks need {cpus} cpus on a node, which is more than policy.pack has. Raise that, or ask for less."
        )
    for field in _SHARED:
        own, whole = getattr(asked, field) or 0, getattr(pack, field)
        if own > (whole or 0) and (whole or field != "walltime"):
            raise InvalidStage(f"it asks for more {field} than policy.pack does. Raise that, or ask for less.")
    foreign = [field for field in ("queue", "account") if getattr(asked, field) not in (None, getattr(pack, field))]
    foreign += [f"options[{key!r}]" for key, value in asked.options.items() if pack.options.get(key) != value]
    foreign += ["image"] if scheduler.starts_images and asked.image not in (None, pack.image) else []
    if foreign:
        raise InvalidStage(f"its resources.{foreign[0]} differs from its allocation's. Set it only in policy.pack.")
    if job.script_name:
        alone = replace(job, request=pack)
        scheduler.admit(alone)
        if alone.header:
            raise InvalidStage(
                f"no scheduler reads a packed job's directives, such as {alone.header[0]!r}. Remove them, and say "
                "what it needs in resources."
            )
    if scheduler.starts_images and asked.image:
        job.request = replace(asked, image=None)


def require_few(jobs: Iterable[FrozenJob]) -> None:
    seen = set[str]()
    seen.update(map(repr, {id(job.request): job.request for job in jobs}.values()))
    if len(seen) > MOST_REQUESTS:
        raise InvalidStage(
            f"Packed jobs may differ in their resources in at most {MOST_REQUESTS:,} ways. Round what they ask for."
        )


def width(rules: Rules, asked: Request) -> int:
    """How many such jobs one allocation runs at once."""
    pack = rules.pack
    assert pack
    groups = max((pack.nodes or 1) // (asked.nodes or 1), 1)
    needs = ((pack.cpus, _cpus_on_a_node(asked)), (pack.memory, asked.memory), (pack.gpus, asked.gpus))
    return max(min([pack.cpus or 1, *((has or 0) // need for has, need in needs if need)]), 1) * groups


def _cpus_on_a_node(asked: Request) -> int:
    return (asked.cpus or 1) * (asked.tasks_per_node or 1)
