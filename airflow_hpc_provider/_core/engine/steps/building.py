"""Sees to it that jobs' environments are there before the jobs are sent. It never waits long for a build."""

import asyncio
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from airflow_hpc_provider._core.engine.backends import base, builds, secret_files
from airflow_hpc_provider._core.engine.backends.allocations import workspace_without_timeout
from airflow_hpc_provider._core.engine.decide.progress import progress_of
from airflow_hpc_provider._core.engine.views.report import defused
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.model.answers import Answer
from airflow_hpc_provider._core.model.environments import CREDENTIALS, Build, masked
from airflow_hpc_provider._core.model.ledger import Ledger, new_revision
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.outcomes import COMPLETED, REASONS
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.specs import InputSpec
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.base import Batch, Scheduler
from airflow_hpc_provider._core.sources.inputs import Inputs
from airflow_hpc_provider._core.staging import environments, layout, wheels
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.environments import Remains, State
from airflow_hpc_provider._core.staging.text import as_log
from airflow_hpc_provider.exceptions import HpcError, InvalidStage

_MOST_ENVIRONMENTS, _MOST_KILLS = 20, 3
# A worker waits so long, which is enough to find that an environment is there.
_PATIENCE = 5
_LEAST_WALLTIME = _LEAST_LEASE = 1800
_LINES, _NAMED = 30, 12


def admit(scheduler: Scheduler, jobs: Sequence[FrozenJob]) -> None:
    """For those that are declared together."""
    firsts = _firsts(jobs)
    if firsts and scheduler.shared_folder is None:
        raise InvalidStage(
            f"Job {next(iter(firsts.values())).name!r} cannot have requirements or conda: an environment is built in "
            f"a folder that the login node shares with the jobs, and {scheduler.title} has none. Put the packages in "
            "the job's image, or install them in its setup."
        )
    if len(firsts) > _MOST_ENVIRONMENTS:
        raise InvalidStage(
            f"The jobs need {len(firsts):,} environments, and a stage may have {_MOST_ENVIRONMENTS}. Jobs share one "
            "if their requirements, conda, python, image and setup are the same, so move what differs out of setup."
        )


async def define(scheduler: Scheduler, workspace: Workspace, ledger: Ledger, jobs: Sequence[FrozenJob]) -> None:
    """Send the recipes that this try has yet to send."""
    known = {key for key, each in ledger.builds.items() if each.is_started or each.is_ready}
    if not (new := {key: job for key, job in _firsts(jobs).items() if key not in known}):
        return
    revision, folder = new_revision(), scheduler.shared_folder
    assert folder
    await folder.fill(workspace, revision, list(environments.recipe_entries(revision, new.values())))
    for key, job in new.items():
        request = _to_build(ledger.rules.pack or job.request) if scheduler.site.build_on == "node" else None
        versions = ledger.builds[key].versions if key in ledger.builds else {}
        ledger.builds[key] = Build(job=job.name, revision=revision, request=request, versions=versions)


def begin_try(ledger: Ledger, jobs: Iterable[FrozenJob]) -> None:
    """Each try looks at its environments again."""
    ledger.builds = {key: ledger.builds[key] for key in _firsts(jobs) if key in ledger.builds} if ledger.builds else {}
    for build in ledger.builds.values():
        build.is_started = build.is_ready = build.has_wheels = False
        build.kills, build.token = 0, None


async def submit(
    scheduler: Scheduler, workspace: Workspace, ledger: Ledger, submissions: Sequence[Submission]
) -> Mapping[str, Answer]:
    """As ``Backend.submit``, for the jobs that build."""
    own, batches = workspace_without_timeout(workspace, ledger), []
    for each in submissions:
        key = str(each.builds)
        job = environments.job_of(ledger, key, ledger.builds[key], min(each.slots), each.revision)
        scheduler.admit(job)
        batches.append(Batch(each, [job], job.request))
    await scheduler.prepare(own, str(submissions[0].revision), [batch.jobs[0] for batch in batches])
    base.store_tokens(workspace, submissions)
    return await scheduler.submit(own, batches)


class Builder:
    """Lasts for one turn of a worker."""

    def __init__(self, tracker: Tracker, workspace: Workspace, secrets: bytes) -> None:
        self._ledger, self._log, self._scheduler = tracker.ledger, tracker.log, tracker.watcher.scheduler
        self._workspace, self._secrets = workspace, secrets
        folder = self._scheduler.shared_folder
        assert folder
        self._folder = folder

    async def advance(self, jobs: Mapping[int, FrozenJob]) -> list[Submission]:
        """Leaves in ``Try.building`` those that jobs still wait for. Returns the jobs to submit that build them."""
        ledger, current, progress = self._ledger, self._ledger.current, progress_of(self._ledger)
        needed = {jobs[slot].environment for slot in progress.due | progress.waiting}
        told, made, revision = set(current.building), list[Submission](), new_revision()
        current.building = [key for key, each in ledger.builds.items() if key in needed and not each.is_ready]
        pending = {key: ledger.builds[key] for key in current.building if not self._has_live_job(key)}
        while pending:
            for key, build in pending.items():
                # The scheduler had no room for its job.
                build.is_started &= not build.request or builds.job_for(ledger, key) is not None
            starting = [key for key, build in pending.items() if not build.is_started]
            await secret_files.write_for(self._scheduler, self._workspace, ledger, starting, self._secrets)
            patience, lease = _PATIENCE * bool(starting), max(_LEAST_LEASE, 3 * ledger.rules.poll_interval)
            login = await self._scheduler.login_script() if starting else ""
            for key, state in (await environments.ask(self._folder, ledger, pending, login, patience, lease)).items():
                build = pending[key]
                build.is_started = True
                if build.request and key in starting and state.word != "ready":
                    made.append(self._job_for(key, revision))
                    build.token = made[-1].token
                else:
                    await self._take(key, build, state)
            pending = {key: build for key, build in pending.items() if not build.is_started}
        current.building = [key for key in current.building if not ledger.builds[key].is_ready]
        current.has_built = False
        for build in (ledger.builds[key] for key in current.building if key not in told):
            where = "in a job" if build.request else f"on {self._folder.transport.where}"
            self._log.info("Building the environment of job %r %s. The jobs wait for it.", defused(build.job), where)
        ledger.submissions += made
        return made

    def _has_live_job(self, key: str) -> bool:
        return bool((job := builds.job_for(self._ledger, key)) and job.is_live)

    def _job_for(self, key: str, revision: str) -> Submission:
        ledger = self._ledger
        ledger.next_slot += 1
        slots, number = Slots([ledger.next_slot - 1]), ledger.current.number
        return Submission(
            slots=slots, attempt=1, try_number=number, submitted_at=time.time(), revision=revision, builds=key
        )

    async def _take(self, key: str, build: Build, state: State) -> None:
        number = self._ledger.current.number
        if state.word == "ready":
            build.is_ready = True
            if state.versions != build.versions_in(number):
                build.versions[number] = state.versions
            named = [f"{name} {version}" for name, version in state.versions.items()]
            more = f", and {len(named) - _NAMED} more" if named[_NAMED:] else ""
            self._log.info(
                "The environment of job %r has %s%s.", defused(build.job), defused(", ".join(named[:_NAMED])), more
            )
        elif state.word != "building":
            build.is_started = False
            await self._mend(key, build, state.word)

    async def _mend(self, key: str, build: Build, word: str) -> None:
        """Raises, unless it is worth starting again."""
        job = builds.job_for(self._ledger, key)
        outcome = job and job.outcome_of(min(job.slots))
        if job and outcome == "rejected":
            reason = job.note_on(min(job.slots), outcome)
            raise HpcError(f"The job to build the environment of job {build.job!r} was refused: {reason}")
        build.kills += word == "killed"
        if word == "stopped" or (word == "killed" and build.kills < _MOST_KILLS):
            self._log.warning(
                "The build of the environment of job %r was %s, and begins again.", defused(build.job), word
            )
            return
        left = await environments.remains(self._folder, self._ledger, key, build)
        if word == "offline" and not build.has_wheels:
            self._log.info("The cluster cannot fetch the packages of job %r, so this worker does.", defused(build.job))
            await self._send_wheels(key, build, left)
            build.has_wheels = True
        elif word == "killed":
            why = f" The last of those jobs {REASONS.get(outcome)}." if outcome and outcome != COMPLETED else ""
            remedy = (
                "Give the jobs more memory or time"
                if job
                else 'If the login node limits memory or time, set build_on to "node"'
            )
            raise self._failure(
                key, build, left, f"was killed {_MOST_KILLS} times, or the disk is full.{why} {remedy}."
            )
        else:
            raise self._failure(key, build, left, "failed.")

    async def _send_wheels(self, key: str, build: Build, left: Remains) -> None:
        storage = self._workspace.storage
        with tempfile.TemporaryDirectory(prefix="airflow-hpc-") as scratch:
            try:
                found = await wheels.download(Path(scratch), left.recipe, left.python, self._variables(left))
            except wheels.NoWheels as error:
                what = "could fetch nothing, and the worker could not download wheels for it:"
                raise self._failure(key, build, left, f"{what}\n{self._shown(str(error).encode(), left)}\n") from None
            inputs = Inputs(storage)
            files = (await asyncio.to_thread(inputs.bundle, InputSpec(source=str(found)))).files
            place = f"{layout.build_dir(key)}/wheels"
            await self._folder.write_in(self._ledger, f"rm -rf {place} && mkdir {place}")
            await self._folder.fill(self._workspace, new_revision(), environments.wheel_entries(key, found, files))

    def _variables(self, left: Remains) -> dict[str, str]:
        vault, secrets = self._workspace.storage.vault, left.recipe["secrets"]
        return dict(left.recipe["env"]) | {name: vault.value(each) for name, each in secrets.items() if vault}

    def _failure(self, key: str, build: Build, left: Remains, what: str) -> HpcError:
        log = f"{self._folder.transport.where}:{layout.root_of(self._ledger)}/{layout.build_dir(key)}/log"
        said = self._shown(left.log, left, cut=left.is_cut)
        advice = "\nA build runs the job's setup too, in an empty folder." if "airflow-hpc: setup entry" in said else ""
        return HpcError(
            defused(f"The build of the environment of job {build.job!r} {what} The end of {log}:\n{said}{advice}")
        )

    def _shown(self, said: bytes, left: Remains, *, cut: bool = False) -> str:
        recipe, encoding = left.recipe, self._scheduler.site.encoding
        texts = [recipe["requirements"], recipe["constraints"], *recipe["others"], *self._variables(left).values()]
        passwords = [each[:-1].split(":", 1)[-1] for text in texts for each in CREDENTIALS.findall(text)]
        for mask in (
            Mask([*passwords, *map(unquote, passwords)]),
            secret_files.mask_for(self._ledger, self._workspace.storage),
        ):
            hidden = mask.data(said, encoding, cut=cut) if mask else said
            said = b"(It may hold a secret, and is not shown.)" if hidden is None else hidden
        lines = [line.rstrip()[:500] for line in masked(as_log(said, encoding)).splitlines()[cut:] if line.strip()]
        return "\n".join(f"    {line}" for line in lines[-_LINES:])


def _firsts(jobs: Iterable[FrozenJob]) -> dict[str, FrozenJob]:
    firsts: dict[str, FrozenJob] = {}
    for job in jobs:
        if job.environment:
            firsts.setdefault(job.environment, job)
    return firsts


def _to_build(request: Request) -> Request:
    """One task on the same kind of node."""
    walltime = request.walltime and max(request.walltime, _LEAST_WALLTIME)
    return replace(request, nodes=None, tasks_per_node=None, walltime=walltime, image=None)
