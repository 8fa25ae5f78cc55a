"""A stage's environments on the cluster. ``remote/environments.sh`` is the other half, and describes their folders."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from airflow_hpc_provider._core.model.environments import Build
from airflow_hpc_provider._core.model.manifest import FrozenJob, InputFile, Payload, Request
from airflow_hpc_provider._core.model.references import StageRef
from airflow_hpc_provider._core.staging import contents, layout
from airflow_hpc_provider._core.staging.bundles import Entry
from airflow_hpc_provider._core.staging.files import Read, RemoteFiles
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.shell import join, quote, quote_path
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

_SCRIPTS = ("payload.sh", "provisions.sh", "environments.sh", "build_environment.sh", "use_environment.sh")
_LOG, _RECIPE = 16 * 1024, 32 * 1024**2
_LISTED = re.compile(r"(.+)-([^-]+)-[^-]+\.json|([^-]+)-([^-]+)(?:-py[\d.]+)?\.(?:dist|egg)-info|(python) (\S+)")


class State(NamedTuple):
    #: ready, building, offline, failed, stopped or killed.
    word: str
    #: Of one that is ready.
    versions: dict[str, str]


class Remains(NamedTuple):
    """Of a build that has not succeeded. All of it may hold secrets."""

    log: bytes
    recipe: dict[str, Any]
    #: For one that needs wheels.
    python: dict[str, Any]

    @property
    def is_cut(self) -> bool:
        return len(self.log) >= _LOG


def recipe_entries(revision: str, jobs: Iterable[FrozenJob]) -> Iterator[Entry]:
    """Each job stands for all that have its environment."""
    here = layout.revision_dir(revision)
    yield from (Entry(f"{here}/{name}", contents.remote_file(name)) for name in _SCRIPTS)
    for job in jobs:
        payload = job.definition
        assert payload.recipe
        recipe, packages = payload.recipe, payload.recipe.packages
        known = {
            "requirements": packages.requirements,
            "constraints": packages.constraints,
            "files": {each.path: each.source for each in packages.files},
            "env": dict(payload.env),
            "secrets": dict(payload.secrets),
            "others": [packages.conda, *payload.setup],
        }
        texts = {
            "content": recipe.content,
            "spec": contents.spec(_as_a_build(job), containers=True),
            "requirements.txt": packages.requirements,
            "constraints.txt": packages.constraints,
            "environment.yml": packages.conda,
            "variables": "".join(f"export {name}={quote(value)}\n" for name, value in packages.variables),
            "names": "".join(f"{name}\n" for name in packages.names),
            "recipe.json": json.dumps(known),
        }
        folder = f"{here}/{recipe.key}"
        yield from (Entry(f"{folder}/{name}", text.encode(errors="surrogateescape")) for name, text in texts.items())
        yield from (Entry(f"{folder}/files/{each.path}", each, is_needed_whole=True) for each in packages.files)


def _as_a_build(job: FrozenJob) -> FrozenJob:
    """It gets the job's variables, secrets, setup and image through payload.sh, as the job will."""
    own = job.definition
    assert own.recipe
    text = f'hpc_interpreter={quote_path(own.python)}; . "$HPC_RECIPE/../build_environment.sh"'
    # There, hpc_inputs has a container's options.
    setup = (*own.setup, 'hpc_inputs+=(--bind "$HPC_ENVIRONMENTS")')
    payload = Payload("command", text.encode(), env=own.env, setup=setup, secrets=own.secrets)
    return FrozenJob("environment", 0, 0, "", Request(image=own.recipe.image), payload=payload)


def wheel_entries(key: str, folder: Path, files: Iterable[InputFile]) -> Iterator[Entry]:
    for each in files:
        path = Path(str(each.source)).relative_to(folder)
        yield Entry(f"{layout.build_dir(key)}/wheels/{path}", each, is_needed_whole=True)


def job_of(stage: StageRef, key: str, build: Build, slot: int, revision: str | None) -> FrozenJob:
    """One that builds on a node."""
    assert build.request
    call = f"hpc_build_here {key} {build.revision} {_alias(key, build)}"
    text = f"cd {quote(layout.root_of(stage))}\n{_functions(build)}\nset +e; {call}"
    return FrozenJob(
        f"environment-{key}", 0, slot, "", build.request, payload=Payload("command", text.encode()), revision=revision
    )


async def ask(
    folder: SharedFolder, stage: StageRef, builds: Mapping[str, Build], login: str, patience: float, lease: float
) -> dict[str, State]:
    """Start those that are not started, and wait ``patience`` seconds. For a node's, only look for an old build."""
    lines = [_functions(next(iter(builds.values())))]
    for key, build in builds.items():
        if not build.is_started:
            start = f"hpc_adopt {key} {build.revision} {_alias(key, build)}"
            lines.append(
                f"{start if build.request else f'hpc_start {key} {build.revision} {int(lease // 60)}'} || exit"
            )
    lines.append(f"hpc_report {int(patience)} {join(builds)}")
    said = await folder.write_in(stage, f'(hpc_root=$PWD\n{login}\ncd "$hpc_root" || exit\n' + "\n".join(lines) + "\n)")
    reports = [each.strip("\n").split("\n") for each in said.split("\0")[1:]]
    if len(reports) != len(builds):
        raise ClusterUnreachable(f"{folder.transport.where} did not say how the environments stand.")
    return {key: State(word, _versions(listed)) for key, (word, *listed) in zip(builds, reports, strict=True)}


async def are_building(folder: SharedFolder, stage: StageRef, builds: Mapping[str, Build]) -> bool:
    """Also tells the builds that they are still wanted."""
    states = await ask(folder, stage, builds, "", 0, 0)
    return all(each.word == "building" for each in states.values())


async def stop(folder: SharedFolder, stage: StageRef, keys: Iterable[str]) -> None:
    await folder.run_in(stage, "; ".join(f": >{layout.build_dir(key)}/stop" for key in keys))


async def remains(folder: SharedFolder, stage: StageRef, key: str, build: Build) -> Remains:
    log, python = (f"{layout.build_dir(key)}/{name}" for name in ("log", "python.json"))
    recipe = f"{layout.revision_dir(build.revision)}/{key}/recipe.json"
    reads = [Read(log, _LOG, tail=True), Read(recipe, _RECIPE), Read(python, _LOG)]
    found = await RemoteFiles(folder.transport, layout.root_of(stage)).read(reads)
    if recipe not in found:
        raise HpcError(f"The recipe of an environment is no longer in {layout.root_of(stage)}. Run the task again.")
    return Remains(found.get(log, b""), json.loads(found[recipe]), json.loads(found.get(python) or "{}"))


class Stored(NamedTuple):
    """An environment under a ``work_dir``, or what a build has left of one."""

    path: str
    used_at: int
    #: The stage folders that link to it, each with when it began to; or with 0, if all its jobs have left records.
    stages: dict[str, int]


async def stored(transport: Transport, work_dir: str) -> list[Stored]:
    """The environments under a ``work_dir``, except those that are being built."""
    reply = await transport.run(f"{_in(work_dir)}hpc_list")
    if reply.code:
        raise HpcError(f"The environments in {transport.where}:{work_dir} could not be listed: {reply.complaint}")
    fields = iter(reply.out.decode(errors="surrogateescape").split("\0"))
    found: dict[str, Stored] = {}
    for time, path, stage in zip(fields, fields, fields, strict=False):
        if not stage:
            found[path] = Stored(path, int(time or 0), {})
        elif path in found:
            found[path].stages[stage] = int(time or 0)
    return list(found.values())


async def remove(transport: Transport, work_dir: str, environment: Stored) -> bool:
    """False if it has been used since it was listed."""
    reply = await transport.run(f"{_in(work_dir)}hpc_discard {quote(environment.path)} {environment.used_at}")
    if reply.code:
        raise HpcError(f"Could not remove {transport.where}:{environment.path}: {reply.complaint}")
    return "removed" in reply.text


def _in(work_dir: str) -> str:
    enter = f"cd ~; CDPATH= cd -- {quote_path(work_dir)} 2>/dev/null || exit 0\n"
    return f"{enter}{contents.remote_file('environments.sh').decode()}\n"


def _functions(build: Build) -> str:
    return f". {layout.revision_dir(build.revision)}/environments.sh || exit"


def _alias(key: str, build: Build) -> str:
    """The name by which the login node finds what such nodes have built."""
    request = build.request
    return f"{key}-{layout.given_key(repr(request and (request.queue, request.options)))}"


def _versions(lines: Sequence[str]) -> dict[str, str]:
    """From the names that were asked for, an empty line, and the packages' records."""
    asked, found = lines[: lines.index("")] if "" in lines else [], {}
    for listed in filter(None, map(_LISTED.fullmatch, lines[len(asked) :])):
        name, version = filter(None, listed.groups())
        found[name if listed[1] else re.sub("[_.]+", "-", name).lower()] = version
    return {name: found[name] for name in ("python", *asked, *sorted(found)) if name in found}
