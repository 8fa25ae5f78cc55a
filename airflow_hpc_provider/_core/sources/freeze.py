"""Makes a manifest's jobs out of validated declarations."""

import posixpath
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from airflow_hpc_provider._core.model import globs, text_limits
from airflow_hpc_provider._core.model.defaults import require_stage_size
from airflow_hpc_provider._core.model.manifest import (
    Bundle,
    FrozenJob,
    Link,
    Payload,
    Ranks,
    Recipe,
    Request,
    digest_of,
)
from airflow_hpc_provider._core.model.sizes import MOST_JOBS
from airflow_hpc_provider._core.model.specs import MAX_PARAMS_IN_ALL, InputSpec, JobSpec
from airflow_hpc_provider._core.model.units import show_size
from airflow_hpc_provider._core.sources import functions
from airflow_hpc_provider._core.sources.environments import Recipes
from airflow_hpc_provider._core.sources.fingerprints import INDEX
from airflow_hpc_provider._core.sources.inputs import Inputs, empty_folders
from airflow_hpc_provider._core.sources.remote_inputs import RemoteInputs
from airflow_hpc_provider._core.sources.scripts import mended
from airflow_hpc_provider._core.staging.reading import MAX_SCRIPT, RemoteInput
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.exceptions import InvalidStage


class Part(NamedTuple):
    """Of a stage that is frozen piece by piece: the index at which it begins, and the files that have been read."""

    first: int
    limit: int
    inputs: Inputs
    #: Bytes of ``params`` and of ``text`` so far.
    spent: Counter[str]


class Cluster(NamedTuple):
    """What the jobs name there."""

    scripts: Mapping[str, Mapping[str, bytes]] = {}
    inputs: Mapping[str, RemoteInput] = {}
    #: The stamps of those images that are files there, by ``image_path``.
    images: Mapping[str, str] = {}
    #: Where a job names none.
    default_image: str | None = None
    #: For the inputs that other stages have written.
    upstream: Mapping[InputSpec, Sequence[Bundle]] = {}
    builds_on_nodes: bool = False


def image_path(spec: JobSpec) -> str | None:
    """Where its image would be, if that is a file on the cluster."""
    image = spec.resources.image
    if not image or "://" in image or not (spec.working_dir or image.startswith(("/", "~"))):
        return None
    return image if image.startswith("~") else posixpath.join(spec.working_dir or "", image)


def freeze(
    specs: Sequence[JobSpec],
    storage: Storage,
    cluster: Cluster,
    admit: Callable[[FrozenJob], None],
    *,
    single: bool,
    part: Part | None = None,
) -> list[FrozenJob]:
    """Reads files, so it blocks. Each job's slot is its index."""
    part = part or Part(0, MOST_JOBS, Inputs(storage), Counter())
    freezer = _Freezer(storage, cluster, part.inputs)
    jobs: list[FrozenJob] = []
    room, text = MAX_PARAMS_IN_ALL - part.spent["params"], part.spent["text"]
    for spec in specs:
        first = part.first + len(jobs)
        try:
            for job in freezer.jobs(spec, first):
                job.job_id = spec.job_id
                room, text = room - len(job.definition.params), text + len(job.definition.text)
                admit(job)
                jobs.append(job)
        except InvalidStage as error:
            raise InvalidStage(f"Job {spec.name or f'job_{first}'!r} is invalid: {error}") from None
        require_stage_size(part.first + len(jobs), part.limit)
        text_limits.require_room(text)
        if room < 0:
            raise InvalidStage(
                f"The jobs' params are larger than {show_size(MAX_PARAMS_IN_ALL)} in all. Pass what they share as a "
                "file, in inputs."
            )
    if single and len(jobs) > 1:
        raise InvalidStage(f"The script's glob matches {len(jobs)} files, but job= is one job. Use jobs=[...].")
    part.inputs.remember()
    part.spent["params"], part.spent["text"] = MAX_PARAMS_IN_ALL - room, text
    return jobs


class _Freezer:
    def __init__(self, storage: Storage, cluster: Cluster, inputs: Inputs) -> None:
        self._storage = storage
        self._cluster = cluster
        self._empty: dict[str, list[str]] = {}
        self._inputs = inputs
        self._recipes = Recipes(storage, inputs, by_queue=cluster.builds_on_nodes)
        self._remote = RemoteInputs(cluster.inputs)
        self._destinations: set[str] = set()
        self._requests: dict[int, Request] = {}
        self._functions: dict[tuple[Any, str | None], functions.Shipped] = {}

    def jobs(self, spec: JobSpec, index: int) -> Iterator[FrozenJob]:
        name = spec.name or f"job_{index}"
        for output in spec.outputs:
            # Better to learn of a mistyped store now than when the jobs have run.
            if output.download_to and output.download_to not in self._destinations:
                self._storage.path(output.download_to)
                self._destinations.add(output.download_to)
        if spec.command is not None:
            text = mended(spec.command.encode(errors="surrogateescape"), "command")
            yield self._job(spec, name, index, self._payload(spec, "command", text), name, spec.working_dir)
        elif spec.function is not None:
            shipped = self._shipped(spec)
            payload = self._payload(spec, "function", shipped.source, shipped.name)
            yield self._job(spec, name, index, payload, None, spec.working_dir)
        else:
            scripts, globbed = self._scripts(spec)
            for (path, text), label in zip(scripts.items(), _labels(list(scripts)), strict=True):
                folder = spec.working_dir
                if spec.remote_script and folder and not folder.startswith(("/", "~")):
                    folder = posixpath.normpath(posixpath.join(posixpath.dirname(path), folder))
                own = (f"{spec.name}_{label}" if spec.name else label) if globbed else name
                payload = self._payload(spec, "script", mended(text, f"The script {path}"))
                yield self._job(spec, own, index, payload, posixpath.basename(path), folder)
                index += 1

    def _scripts(self, spec: JobSpec) -> tuple[Mapping[str, bytes], bool]:
        if spec.remote_script:
            scripts = self._cluster.scripts[spec.remote_script]
            if not scripts:
                raise InvalidStage(
                    f"No file on the cluster matches the remote_script {spec.remote_script!r}. A relative path "
                    "starts from the home folder there."
                )
            literal = next(iter(scripts)).endswith(spec.remote_script.removeprefix("~"))
            return scripts, not literal
        paths, globbed = self._inputs.matches(str(spec.script), "script")
        scripts = {}
        for path in paths:
            try:
                with path.open("rb") as file:
                    scripts[str(path)] = file.read(MAX_SCRIPT + 1)
            except OSError as error:
                raise InvalidStage(f"The script {path} cannot be read: {error}.") from None
        return scripts, globbed

    def _shipped(self, spec: JobSpec) -> functions.Shipped:
        key = spec.function if isinstance(spec.function, str) else id(spec.function), spec.source_dir
        if key not in self._functions:
            folder = self._storage.path(spec.source_dir) if spec.source_dir else None
            self._functions[key] = functions.ship(spec.function, folder.resolve() if isinstance(folder, Path) else None)
        return self._functions[key]

    def _payload(self, spec: JobSpec, kind: Any, text: bytes, function: str = "") -> Payload:
        inputs = tuple(
            one for each in spec.inputs if not (each.job or each.jobs or each.remote) for one in self._bundles(each)
        )
        links = tuple(link for each in spec.inputs if each.job or each.remote for link in self._links(each))
        if len(spec.inputs) > 1:
            require_no_overlap(inputs, links)
        return Payload(
            kind=kind,
            text=text,
            function=function,
            python=spec.python,
            params=functions.encode_params(spec.params),
            env=tuple((key, value) for key, value in sorted(spec.env.items()) if value is not None),
            setup=tuple(line.replace("\r\n", "\n") for line in spec.setup),
            inputs=inputs,
            source_dir=self._inputs.source_dir(spec.source_dir) if spec.source_dir and function else None,
            args=spec.args,
            links=links,
            recipe=self._recipe(spec),
            ranks=Ranks() if spec.per_task else None,
            gathered=tuple(each for each in spec.inputs if each.jobs),
            secrets=tuple((key, each) for key, each in sorted(spec.secrets.items()) if each),
        )

    def _recipe(self, spec: JobSpec) -> Recipe | None:
        if not spec.requirements and not spec.conda:
            return None
        path = image_path(spec)
        return self._recipes.of(spec, path or spec.resources.image, self._cluster.images.get(path or ""))

    def _bundles(self, spec: InputSpec) -> Sequence[Bundle]:
        return self._cluster.upstream[spec] if spec.is_from_a_stage else [self._inputs.bundle(spec)]

    def _links(self, spec: InputSpec) -> Sequence[Link]:
        if spec.remote:
            return self._remote.links(spec)
        source = posixpath.normpath(str(spec.source))
        path = posixpath.basename(source) if spec.path in (None, ".") else str(spec.path)
        return [Link(source, path, spec.job, into=spec.path or ".", mode=spec.mode)]

    def _empty_folders(self, bundle: Bundle) -> list[str]:
        if bundle.key not in self._empty:
            self._empty[bundle.key] = empty_folders(bundle)
        return self._empty[bundle.key]

    def _knows_its_index(self, payload: Payload) -> bool:
        words = " ".join([*payload.setup, *payload.args, *(value for _, value in payload.env)])
        bundles = (bundle.digest for bundle in (*payload.inputs, payload.source_dir) if bundle)
        return INDEX in payload.text or INDEX.decode() in words or not self._inputs.indexed.isdisjoint(bundles)

    def _job(
        self,
        spec: JobSpec,
        name: str,
        index: int,
        payload: Payload,
        script_name: str | None,
        folder: str | None,
    ) -> FrozenJob:
        if id(spec.resources) not in self._requests:
            self._requests[id(spec.resources)] = Request(**dict(spec.resources))
        digest = digest_of(
            name,
            # A job that moves within its stage is the same job, unless it can tell.
            index if self._knows_its_index(payload) else None,
            (
                payload.kind,
                payload.text,
                payload.function,
                payload.python,
                payload.params,
                payload.env,
                payload.setup,
            ),
            [bundle and bundle.digest for bundle in (*payload.inputs, payload.source_dir)],
            [(output.path, output.required) for output in spec.outputs],
            folder,
            # A changed digest cancels live jobs, so a newer field counts only when it is set.
            *([payload.args] if payload.args else []),
            *([("secrets", payload.secrets)] if payload.secrets else []),
            # What it computes may depend on how many share the work.
            *([("ranks", spec.resources.nodes or 1, spec.resources.tasks_per_node or 1)] if spec.per_task else []),
            *([("environment", payload.recipe.content)] if payload.recipe else []),
            *(["scratch"] if spec.scratch else []),
            *((link.source, link.path, link.job) for link in payload.links),
            *(self._remote.stamp(each) for each in spec.inputs if each.remote),
        )
        newer: list[tuple[object, ...]] = []
        if image := spec.resources.image or self._cluster.default_image:
            newer.append(("image", image, self._cluster.images.get(image_path(spec) or "")))
        if payload.inputs or spec.outputs:
            newer += (("folder", path) for bundle in payload.inputs for path in self._empty_folders(bundle))
            newer += (("existing", output.path) for output in spec.outputs if output.allow_existing)
            newer += (("temporary", output.path) for output in spec.outputs if output.temporary)
        after: tuple[str, ...] = ()
        if spec.after or payload.links:
            after = tuple(sorted({*spec.after, *(link.job for link in payload.links if link.job)}))
        request = self._requests[id(spec.resources)]
        script_name = script_name if payload.kind == "script" or b"\n#" in b"\n" + payload.text else None
        job = FrozenJob(
            name, index, index, digest, request, spec.outputs, folder, script_name, None, payload, after=after
        )
        job.scratch, job.environment = spec.scratch, payload.recipe.key if payload.recipe else None
        if newer:
            job.digest, job.first_digest = digest_of(digest, newer), digest
        return job


def _labels(paths: list[str]) -> list[str]:
    """A glob's matches are named by their stems or, if those repeat, by what tells their paths apart."""
    stems = [PurePosixPath(path).stem for path in paths]
    if len(set(stems)) == len(stems):
        return stems
    shared = posixpath.commonpath(paths)
    return [path[len(shared) :].strip("/").replace("/", "_") for path in paths]


def require_no_overlap(inputs: Sequence[Bundle], links: Sequence[Link]) -> None:
    origins: dict[str, object] = {}
    files = ((file.path, file.digest) for bundle in inputs for file in bundle.files)
    for path, origin in (*files, *((link.path, link) for link in links)):
        if origins.setdefault(path, origin) != origin:
            raise InvalidStage(f"two different inputs would both be {path!r}. Give one of them another path.")
    plain = {link.path: link for link in links if not link.job and link.mode != "copy"}
    for path in origins if plain else ():
        for link in filter(None, map(plain.get, globs.above(path))):
            raise InvalidStage(
                f"the input {path!r} would be written into {link.source}, to which {link.path!r} is a link. Give "
                'one of them another path, or the remote one "mode": "copy".'
            )


def require_distinct(jobs: Sequence[FrozenJob], known: Mapping[str, FrozenJob]) -> None:
    names = Counter(job.name for job in jobs)
    names.update([name for name in names if name in known])
    if names.total() > len(names):
        name, count = names.most_common(1)[0]
        raise InvalidStage(f"The job name {name!r} is used {count} times. Results go by name, so give each its own.")
    ids = Counter(job.job_id for job in jobs if job.job_id)
    ids.update(job.job_id for job in (known.values() if ids else ()) if job.job_id)
    for job_id, count in ids.most_common(1):
        if count > 1:
            raise InvalidStage(f"The job_id {job_id!r} is used {count} times. Give each job its own, or none.")
    producers = {job.name for job in jobs if job.outputs}
    for name in producers:
        for at, character in enumerate(name):
            if character == "/" and (name[:at] in producers or (name[:at] in known and known[name[:at]].outputs)):
                raise InvalidStage(f"The artifacts of jobs {name[:at]!r} and {name!r} could collide. Rename one.")
