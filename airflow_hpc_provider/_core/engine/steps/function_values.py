"""Readies the jobs whose functions take or return pickled values. Nothing is ever unpickled here."""

import asyncio
import base64
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from airflow_hpc_provider._core.engine.steps.upstream_inputs import UpstreamInputs
from airflow_hpc_provider._core.engine.steps.upstream_outputs import Output
from airflow_hpc_provider._core.model.manifest import Bundle
from airflow_hpc_provider._core.model.specs import FileSpec, InputSpec, JobSpec, OutputSpec
from airflow_hpc_provider._core.model.units import MIB
from airflow_hpc_provider._core.remote import pickles
from airflow_hpc_provider._core.remote.call_function import PICKLING
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.sources import arguments
from airflow_hpc_provider._core.sources.arguments import Pickled, Reference
from airflow_hpc_provider._core.sources.functions import WithNames
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.transports.shell import join, quote_path
from airflow_hpc_provider.exceptions import InvalidStage

# The default work_dir; and on the worker, where the values go of jobs that share no folder with us.
_HOME = "~/.airflow-hpc"
_IN_A_STAGE = re.compile(rf"(/.*/[\w-]+)/{pickles.KEPT}/[0-9a-f]{{2}}/[0-9a-f]{{64}}\.pickle")
_ON_THE_WORKER = re.compile(rf"/values-[0-9a-f]{{12}}/(?!\.\./)[^/]+/{pickles.RETURNED}/[0-9a-f]{{64}}\.pickle")
# Prints 1 for each folder that is one of this account's stage folders.
_IS_OURS = f"""
for hpc_root; do
    [[ -O $hpc_root && ! -L $hpc_root && -O $hpc_root/{layout.ORIGIN} && ! -L $hpc_root/{pickles.KEPT} &&
        ${{hpc_root%/*}} -ef $hpc_work_dir ]] && printf 1 || printf 0
done"""
# From this size on, a job reads a value where it lies.
_LINKED_FROM = MIB


class FunctionValues:
    """For all the jobs of one declaration. What many of them are given is searched, pickled and sent once."""

    def __init__(self, scheduler: Scheduler, upstream: UpstreamInputs, stage_id: str) -> None:
        self._scheduler, self._upstream = scheduler, upstream
        self._returned = OutputSpec(
            path=pickles.RETURNED, required=False, download_to=f"{_HOME}/values-{stage_id[:12]}"
        )
        #: By the id of an argument. Each entry holds that too, or its id could become another's.
        self._searched: dict[int, tuple[Any, Any, list[Reference]]] = {}
        self._pickled: dict[tuple[int, str | None], tuple[Any, Pickled, str]] = {}
        self._functions: dict[tuple[int, frozenset[str]], WithNames] = {}
        self._outputs: dict[Reference, Output] = {}
        self._inputs: dict[tuple[str, ...], InputSpec] = {}

    async def complete(self, specs: list[JobSpec], first: int) -> list[JobSpec]:
        """Their params become JSON, and the files that those stand for become inputs. ``first`` is an index."""
        wanted: dict[int, tuple[dict[str, Any], list[Reference]]] = {}
        for at, spec in enumerate(specs):
            if spec.function is not None:
                params, references = self._search(spec)
                if references or spec.serializer == "pickle":
                    wanted[at] = params, references
        if not wanted:
            return specs
        await self._find({each: None for _, some in wanted.values() for each in some if each not in self._outputs})

        def completed() -> list[JobSpec]:
            return [self._job(e, first + at, *wanted[at]) if at in wanted else e for at, e in enumerate(specs)]

        return await asyncio.to_thread(completed)

    def _search(self, spec: JobSpec) -> tuple[dict[str, Any], list[Reference]]:
        params, references = dict(spec.params), list[Reference]()
        for name, value in spec.params.items():
            if value is None or isinstance(value, str | int | float):
                continue
            if id(value) not in self._searched:
                try:
                    plain = arguments.without_references(value, found := list[Reference]())
                except RecursionError:
                    raise InvalidStage(f"The argument {name!r} is nested too deeply. Flatten it.") from None
                # A million jobs may each have a small list of their own.
                if not found and plain is value and spec.serializer != "pickle" and arguments.is_small_json(value):
                    continue
                self._searched[id(value)] = value, plain, found
            _, params[name], found = self._searched[id(value)]
            references += found
        return params, references

    async def _find(self, references: Iterable[Reference]) -> None:
        roots: dict[str | None, dict[str, Reference]] = defaultdict(dict)
        outputs = {}
        for each in references:
            if match := _IN_A_STAGE.fullmatch(each.location):
                roots[each.conn_id][match[1]] = each
            elif not (each.conn_id is None and _is_on_the_worker(each.location)):
                raise _foreign(each)
            title, place = f"The pickled {each.kind} among the arguments", (each.conn_id, each.location)
            outputs[each] = Output(f"{each.sha256}.pickle", title, each.size, (place,), 0o400, digest=each.sha256)
        await self._upstream.look_for(list(outputs.values()))
        self._upstream.require_there(outputs.values())
        for conn_id, folders in roots.items():
            work_dir = str((await self._upstream.relay.endpoint(conn_id)).extra.get("work_dir") or _HOME)
            script = f"cd ~; hpc_work_dir={quote_path(work_dir)}; set -- {join(folders)}{_IS_OURS}"
            said = (await self._upstream.run_on(conn_id, script)).text.ljust(len(folders))
            for reference, verdict in zip(folders.values(), said, strict=False):
                if verdict != "1":
                    raise _foreign(reference)
        self._outputs |= outputs

    def _job(self, spec: JobSpec, index: int, params: dict[str, Any], references: list[Reference]) -> JobSpec:
        files = {each.sha256: self._outputs[each] for each in references}
        told: dict[str, Any] = {"references": bool(references)}
        changes: dict[str, Any] = {"params": params}
        if spec.serializer == "pickle":
            told["params"], names = [name for name in params if not arguments.is_small_json(params[name])], set[str]()
            for name in told["params"]:
                (data, kind, needed), sha256 = self._pickle(spec, index, name, params[name])
                names |= needed
                params[name] = {"serializer": "pickle", "type": kind}
                if len(data) <= arguments.INLINE:
                    params[name]["base64"] = base64.b64encode(data).decode()
                else:
                    params[name]["sha256"] = sha256
                    files[sha256] = Output(f"{sha256}.pickle", "", len(data), mode=0o400, content=data, digest=sha256)
            if names:
                key = id(spec.function), frozenset(names)
                changes["function"] = self._functions.setdefault(key, WithNames(spec.function, key[1]))
            if self._scheduler.staging.shares_files:
                told |= {"value": pickles.KEPT, "conn_id": self._scheduler.endpoint.conn_id}
            else:
                told["value"], changes["outputs"] = pickles.RETURNED, (*spec.outputs, self._returned)
        if files:
            changes["inputs"] = (*spec.inputs, self._input(files))
        return spec.model_copy(update=changes | {"env": {**spec.env, PICKLING: json.dumps(told)}})

    def _pickle(self, spec: JobSpec, index: int, name: str, value: Any) -> tuple[Pickled, str]:
        key = id(value), None if isinstance(spec.function, str) else getattr(spec.function, "__module__", None)
        if key not in self._pickled:
            try:
                made = arguments.pickled(value, key[1])
            except Exception as error:
                # A class may refuse in any way.
                raise InvalidStage(
                    f"The argument {name!r} of job {spec.name or f'job_{index}'!r} cannot be pickled: {error}. Pass "
                    "objects whose classes are in the function's module, in source_dir or installed on the nodes."
                ) from None
            self._pickled[key] = value, made, hashlib.sha256(made.data).hexdigest()
        return self._pickled[key][1:]

    def _input(self, files: dict[str, Output]) -> InputSpec:
        if (key := tuple(sorted(files))) not in self._inputs:
            stand_in = FileSpec.model_construct(location=" ".join(key), size=0, conn_id="")
            self._inputs[key] = spec = InputSpec.model_construct(file=stand_in)
            self._upstream.add(spec, self._bundles(list(files.values())))
        return self._inputs[key]

    def _bundles(self, files: Sequence[Output]) -> tuple[Bundle, ...]:
        small = [each for each in files if (each.size or 0) < _LINKED_FROM]
        large = [each for each in files if (each.size or 0) >= _LINKED_FROM]
        made = (*self._upstream.bundles(small, "copy"), *self._upstream.bundles(large, "link"))
        return tuple(replace(each, is_aside=True) for each in made)


def _is_on_the_worker(location: str) -> bool:
    home = str(Path(_HOME).expanduser())
    return location.startswith(home) and bool(_ON_THE_WORKER.fullmatch(location, len(home)))


def _foreign(reference: Reference) -> InvalidStage:
    return InvalidStage(
        f"The argument that refers to {reference.location} is refused: only values that this account's stages have "
        "written under the connection's work_dir are unpickled. Pass the value that a task has returned, unchanged."
    )
