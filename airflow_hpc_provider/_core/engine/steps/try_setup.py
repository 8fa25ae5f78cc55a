"""Begins a try: decides which earlier work is kept, ends the rest, and freezes the manifest."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from airflow_hpc_provider._core.engine.backends.base import Backend
from airflow_hpc_provider._core.engine.decide import changes, resources
from airflow_hpc_provider._core.engine.decide.progress import cancelling, live_slots, mark_cancelling
from airflow_hpc_provider._core.engine.steps import building
from airflow_hpc_provider._core.engine.steps.function_values import FunctionValues
from airflow_hpc_provider._core.engine.steps.upstream_inputs import UpstreamInputs
from airflow_hpc_provider._core.engine.steps.upstream_outputs import ResultsOf
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.model.defaults import job_specs, require_stage_size, without_collecting
from airflow_hpc_provider._core.model.faults import StageGone
from airflow_hpc_provider._core.model.ledger import Ledger, Rules, Try
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.specs import JobSpec, PolicySpec
from airflow_hpc_provider._core.model.validation import validated
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.sources import (
    deliveries,
    dependencies,
    gathering,
    linking,
    ranks,
    scratch,
    working_dirs,
)
from airflow_hpc_provider._core.sources.freeze import Cluster, Part, freeze, image_path, require_distinct
from airflow_hpc_provider._core.sources.inputs import Inputs
from airflow_hpc_provider._core.staging import publish_target
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.exceptions import InvalidStage, OutcomeUnknown
from airflow_hpc_provider.models.results import Progress

# Old jobs usually go within seconds. For those that do not, the task defers.
_WAIT_FOR_OLD_JOBS = 15
_AT_ONCE, _SLOW_TO_CHECK = 10_000, 1000


@dataclass(frozen=True)
class Declaration:
    """A stage as the user wrote it, rendered but not validated."""

    jobs: object
    job_defaults: object = None
    policy: object = None
    single: bool = False
    reuse_completed: bool | str = False
    propose: Callable[[Progress], object] | None = None
    #: Gives the jobs instead, each time that it is called.
    jobs_from: Callable[[], object] | None = None
    #: For the inputs that name a task.
    results_of: ResultsOf | None = None
    #: Gives a function what it asks for of the task's context.
    with_context: Callable[[JobSpec], JobSpec] = lambda spec: spec

    def rules(self, scheduler: Scheduler) -> Rules:
        policy = validated(PolicySpec, {} if self.policy is None else self.policy, "The policy")
        if self.propose is not None and not callable(self.propose):
            raise InvalidStage("propose must be a function, which takes a Progress and returns a list of jobs.")
        if self.propose and policy.fail_fast and policy.min_success_ratio < 1:
            raise InvalidStage(
                "With propose, a min_success_ratio below 1 is never out of reach, so fail_fast could not act. "
                "Remove one of the two, or raise StopStage in propose."
            )
        rules = Rules(**dict(policy) | {"pack": None})
        if policy.pack is None and policy.max_allocations > 1:
            raise InvalidStage("max_allocations is for packed jobs. Say in policy.pack what each allocation asks for.")
        return rules if policy.pack is None else resources.with_pack(rules, policy.pack, scheduler, self.job_defaults)

    async def frozen(self, backend: Backend, storage: Storage, known: Mapping[str, FrozenJob]) -> list[FrozenJob]:
        """``known`` are the jobs that the stage already has."""
        if not isinstance(self.jobs, list | tuple) or len(self.jobs) < _SLOW_TO_CHECK:
            return await self._frozen(backend, storage, known)
        login = asyncio.create_task(backend.scheduler.log_in())
        try:
            jobs = await self._frozen(backend, storage, known)
            await login
        finally:
            login.cancel()
            await asyncio.gather(login, return_exceptions=True)
        return jobs

    async def _frozen(self, backend: Backend, storage: Storage, known: Mapping[str, FrozenJob]) -> list[FrozenJob]:
        scheduler, rules, limit = backend.scheduler, backend.ledger.rules, backend.most_jobs
        staging, jobs = scheduler.staging, list[FrozenJob]()
        part = Part(len(known), limit, Inputs(storage), Counter())
        upstream = UpstreamInputs(scheduler, storage, self.results_of)
        values = FunctionValues(scheduler, upstream, backend.ledger.stage_id)

        def admit(job: FrozenJob) -> None:
            backend.admit(job)
            _require_sliceable(job, rules, staging.shares_files)
            ranks.admit(job, scheduler.launcher, scheduler.title, rules.continue_on)
            scratch.admit(job, rules.warn_before, shares_files=staging.shares_files)
            if job.outputs and job.has_temporary_outputs and scheduler.shared_folder is None:
                raise InvalidStage(
                    f"its temporary outputs could not be removed, since {scheduler.title} keeps a job's files where we "
                    "cannot delete them. Remove temporary."
                )

        def relate() -> None:
            require_distinct(jobs, known)
            building.admit(scheduler, jobs)
            gathering.expand(jobs, known, admit)
            deliveries.require_apart(jobs, known.values())
            dependencies.check_and_digest(jobs, known)
            scratch.require_kept(jobs, known)
            if self.propose is None:
                dependencies.require_lasting(jobs, known)
            for job in jobs if self.reuse_completed or backend.ledger.shares_results else ():
                job.part_sums = changes.part_sums(job)
            dependencies.note_taken(jobs)
            linking.choose(jobs)
            if staging.shares_files:
                working_dirs.arrange(jobs, in_turn=rules.max_concurrent == 1 and not rules.continue_on)
            else:
                dependencies.bring_home(jobs, known, admit)
            for job in jobs if self.propose else ():
                job.params = job.definition.params
            backend.admit_together(jobs)

        with without_collecting():
            async for some in self._pieces(part):
                part = part._replace(first=len(known) + len(jobs))
                defaults = scheduler.site.job_defaults, self.job_defaults
                declared = await asyncio.to_thread(job_specs, some, *defaults, first=part.first, limit=limit)
                declared = await values.complete(list(map(self.with_context, declared)), part.first)
                specs = list(map(staging.complete, declared))
                if not staging.shares_files and any(any(spec.secrets.values()) for spec in specs):
                    raise InvalidStage(
                        f"The jobs of {scheduler.title} share no folder with us, so secrets would stay in the "
                        "scheduler's records. Remove secrets, and let the job read them from a store of the site's."
                    )
                await _require_publishable(specs, scheduler, rules)
                cluster = await _look_up(specs, scheduler, backend.default_image)
                cluster = cluster._replace(
                    upstream=await upstream.of(specs), builds_on_nodes=scheduler.site.build_on == "node"
                )
                jobs += await asyncio.to_thread(freeze, specs, storage, cluster, admit, single=self.single, part=part)
            await asyncio.to_thread(relate)
        return jobs

    async def _pieces(self, part: Part) -> AsyncIterator[object]:
        """Some jobs at a time, since a job takes far more memory as it is declared than once it is frozen."""
        given = self.jobs
        if self.jobs_from is not None:
            given = await asyncio.to_thread(self.jobs_from) if callable(self.jobs_from) else None
            if not isinstance(given, Iterable) or isinstance(given, str | bytes | Mapping):
                raise InvalidStage("jobs_from must be a function that takes no arguments, and yields jobs.")
        elif isinstance(given, list | tuple) and len(given) > _AT_ONCE:
            require_stage_size(part.first + len(given), part.limit)
        else:
            yield given
            return
        jobs = iter(given)
        while some := await asyncio.to_thread(list, itertools.islice(jobs, _AT_ONCE)):
            yield some


async def _look_up(specs: Sequence[JobSpec], scheduler: Scheduler, default_image: str | None) -> Cluster:
    staging = scheduler.staging
    patterns = sorted({spec.remote_script for spec in specs if spec.remote_script})
    scripts = await staging.read_scripts(patterns) if patterns else {}
    paths = sorted({each.remote for spec in specs for each in spec.inputs if each.remote})
    if paths and not staging.shares_files:
        raise InvalidStage(
            f"The remote input {paths[0]!r} cannot be used: this scheduler's jobs share no folder with us. "
            "Give it as a source, on the worker or in an object store."
        )
    # An image that only the nodes can see has no stamp.
    images = set(filter(None, map(image_path, specs))) if staging.shares_files and not scheduler.starts_images else ()
    listed = {each.remote for spec in specs for each in spec.inputs if each.remote and each.exclude} if paths else ()
    found = await staging.find_inputs([*paths, *images], listed) if paths or images else {}
    if absent := [found[path].path for path in paths if not found[path].stamp]:
        raise InvalidStage(
            f"The remote input {absent[0]} is not there, or cannot be read, for {scheduler.title}. Check the path; "
            "for a file that a job of this stage writes, give job and source instead."
        )
    return Cluster(scripts, found, {path: found[path].stamp for path in images}, default_image)


async def _require_publishable(specs: Sequence[JobSpec], scheduler: Scheduler, rules: Rules) -> None:
    if not (folders := sorted({each.publish_to for spec in specs for each in spec.outputs if each.publish_to})):
        return
    # HTCondor can carry outputs into the stage folder itself, but not those of packed jobs.
    is_there = scheduler.staging.shares_files or (isinstance(scheduler.staging, SharedFolder) and not rules.pack)
    if not is_there or scheduler.transport is None:
        raise InvalidStage(
            f"publish_to is a folder on the cluster, and these jobs of {scheduler.title} share none with us. Use "
            "download_to."
        )
    await publish_target.require_writable(scheduler.transport, folders)


def _require_sliceable(job: FrozenJob, rules: Rules, shares_files: bool) -> None:
    if rules.warn_before and (job.request.walltime or 0) <= rules.warn_before:
        raise InvalidStage(f"warn_before is {rules.warn_before} s, so give it a longer time in resources.walltime.")
    if rules.continue_on and not shares_files and not job.outputs:
        raise InvalidStage(
            "continue_on needs its checkpoint listed in outputs: this scheduler gives each slice a new folder, and "
            "only outputs are taken along."
        )


def drop_payloads(backend: Backend, jobs: Sequence[FrozenJob]) -> None:
    """After ``Backend.define``, unless they are still needed."""
    keep, ledger = backend.needs_payloads(jobs), backend.ledger
    # Temporary outputs are removed, and jobs that gather are reused, by way of their links.
    keeps_links = bool(ledger.temporary or ledger.quorums) or any(
        job.quorums or job.has_temporary_outputs for job in jobs
    )
    for job in jobs:
        job.first_digest = None
        if not keep:
            job.kept_links, job.payload = job.links if keeps_links else (), None


def begin_try(ledger: Ledger, current: Try) -> None:
    """Make ``current`` the try of a ledger that earlier ones have left."""
    earlier = ledger.current
    # Clearing raises max_tries, and a retry does not. A try that never opened passes the clear on.
    current.cleared = earlier.cleared or current.max_tries != earlier.max_tries
    # A task that is run again by hand can keep its number, but its jobs are an earlier try's.
    current.number = max(current.number, earlier.number + 1)
    ledger.current = current


def afresh(ledger: Ledger) -> Ledger:
    """A new stage for the same task and try."""
    current = ledger.current.model_copy(update={"cleared": False, "cancelled_at": None})
    kept = (
        "stage_name",
        "scheduler",
        "conn_id",
        "origin",
        "rules",
        "single",
        "working_dir",
        "templated",
        "is_taken",
        "shares_results",
        "takes_from_any_task",
        "preassigns",
    )
    return Ledger(current=current, **{field: getattr(ledger, field) for field in kept})


async def refresh_previous_jobs(tracker: Tracker) -> bool:
    """Learn what became of the earlier tries' jobs. False if their files are gone."""
    ledger = tracker.ledger
    if not ledger.submissions:
        return True
    if doubt := await tracker.identify_or_abandon():
        if not ledger.current.cleared:
            raise OutcomeUnknown(doubt)
        # Clearing the task is how a user says that they have looked, and want to go on.
        tracker.log.warning("Going on after the clear, though an earlier job may exist: %s", doubt)
        for submission in ledger.unconfirmed():
            ledger.submissions.remove(submission)
    _reconsider_lost(ledger)
    try:
        await tracker.look(by=time.time())
    except StageGone:
        return False
    return ledger.gone_since is None


def _reconsider_lost(ledger: Ledger) -> None:
    """A lost job may be running after all, or have ended well. It has had its grace, so one more look decides."""
    later: Slots = Slots()
    for submission in reversed(ledger.submissions):
        if lost := submission.ended.get("lost", Slots()) - later:
            submission.revive(lost)
            submission.awaiting_evidence = {} if submission.queue else {0: lost}
            if submission.allocation:
                submission.allocation.released = False
        later |= submission.slots


def slots_for(ledger: Ledger, digests: Iterable[str], earlier: Mapping[str, int]) -> Iterator[int]:
    """An unchanged job keeps its slot, and with it its attempts and its folder."""
    following = itertools.count(ledger.next_slot)
    return (earlier[digest] if digest in earlier else next(following) for digest in digests)


def _obsolete(ledger: Ledger, keep: Slots) -> Slots:
    return live_slots(ledger) - keep


async def retire(tracker: Tracker, keep: Slots) -> bool:
    """Cancel the live jobs outside ``keep``. True once they have ended, so that new ones cannot meet them."""
    ledger = tracker.ledger
    mark_cancelling(ledger, _obsolete(ledger, keep), time.time())
    if old := cancelling(ledger):
        # Also if an earlier try began it, the wait for a cancel has its limit.
        ledger.current.cancelled_at = ledger.current.cancelled_at or time.time()
        tracker.log.info("Cancelling an earlier try's jobs first: %s.", tracker.describe(old))
        await tracker.wait_for_cancels(_WAIT_FOR_OLD_JOBS)
    return not cancelling(ledger)
