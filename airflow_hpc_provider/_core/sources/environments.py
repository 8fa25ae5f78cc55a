"""Makes recipes out of jobs' ``requirements`` and ``conda``. Jobs that can share a build share the recipe."""

import json
import posixpath
import re
from typing import Any

import yaml

from airflow_hpc_provider._core.model.environments import masked, without_credentials
from airflow_hpc_provider._core.model.manifest import Packages, Recipe, digest_of
from airflow_hpc_provider._core.model.specs import JobSpec
from airflow_hpc_provider._core.sources.inputs import Inputs
from airflow_hpc_provider._core.sources.requirements import Requirements, read_text
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.exceptions import InvalidStage

# The variables that may change which Python is found, or what is installed for it.
_OF_INSTALLERS = re.compile(r"(PIP|UV|CONDA|MAMBA)_.*|PATH|CC|CXX|FC|CFLAGS|LDFLAGS|CMAKE_ARGS")
_VARIABLE = re.compile(r"\$\{?(\w+)")
_EXAMPLE = 'Write it as conda does, with "dependencies:" and then a line such as "  - numpy=2.1" for each.'


class Recipes:
    def __init__(self, storage: Storage, inputs: Inputs, *, by_queue: bool) -> None:
        """``by_queue`` is for builds on nodes, which differ between queues."""
        self._storage, self._inputs, self._by_queue = storage, inputs, by_queue
        self._packages: dict[tuple[object, ...], tuple[Packages, frozenset[str]]] = {}
        self._recipes: dict[str, Recipe] = {}

    def of(self, spec: JobSpec, image: str | None, image_stamp: str | None) -> Recipe | None:
        if (asked := (spec.requirements, spec.conda, spec.function is None)) not in self._packages:
            packages = self._read(spec)
            self._packages[asked] = packages, frozenset(_VARIABLE.findall(packages.requirements + packages.conda))
        packages, filled_in = self._packages[asked]
        if not packages.requirements and not packages.conda:
            return None
        env = {name: without_credentials(value) for name, value in sorted(spec.env.items()) if value is not None}
        content = digest_of(packages.digest, image, image_stamp, [(n, env[n]) for n in env if n in filled_in])[:16]
        used = filled_in.union(*map(_VARIABLE.findall, spec.setup))
        variables = [
            each
            for each in (*env.items(), *spec.secrets.items())
            if each[0] in used or _OF_INSTALLERS.fullmatch(each[0])
        ]
        place = (spec.resources.queue, spec.resources.options) if self._by_queue else ()
        key = digest_of(content, spec.python, list(map(without_credentials, spec.setup)), variables, place)[:16]
        return self._recipes.setdefault(key, Recipe(key, content, packages, image))

    def _read(self, spec: JobSpec) -> Packages:
        pip, conda, variables, names = Requirements(self._storage, self._inputs), "", dict[str, str](), []
        pip.add_items(spec.requirements)
        if spec.conda:
            channels, wanted, lines, variables = _environment_file(self._storage, spec.conda)
            pip.add_text("\n".join(lines), f"the pip section of {spec.conda}", posixpath.dirname(spec.conda))
            names = [re.split(r"[^\w.-]", each.rpartition("::")[2])[0].lower() for each in wanted]
            needed = ["pip"] if pip.text else ["python"] if spec.function is not None or not wanted else []
            wanted = sorted({*wanted, *(each for each in needed if each not in names)})
            conda = json.dumps({**({"channels": channels} if channels else {}), "dependencies": wanted})
        files, exported = tuple(pip.files[path] for path in sorted(pip.files)), tuple(sorted(variables.items()))
        texts = [sorted(without_credentials(each).splitlines()) for each in (pip.text, pip.constraints, conda)]
        digest = digest_of(texts, [each.digest for each in files], exported)
        return Packages(digest, pip.text, pip.constraints, conda, exported, files, (*names, *pip.names))


def _environment_file(storage: Storage, location: str) -> tuple[list[str], list[str], list[str], dict[str, str]]:
    """Its channels, its conda packages, its lines for pip, and its variables. Its name and prefix do not count."""
    try:
        # Every value stays text, or a version such as 3.10 would become a number.
        read: Any = yaml.load(read_text(storage, location, "conda file"), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        line = f" in line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        problem = masked(getattr(error, "problem", None) or "it cannot be read")
        raise InvalidStage(f"the conda file {location} is not YAML: {problem}{line}. {_EXAMPLE}") from None
    if not isinstance(read, dict) or not isinstance(items := read.get("dependencies"), list) or not items:
        raise InvalidStage(f"the conda file {location} has no list of dependencies. {_EXAMPLE}")
    sections = [each["pip"] or [] for each in items if isinstance(each, dict) and each.keys() == {"pip"}]
    wanted = [each for each in items if not (isinstance(each, dict) and each.keys() == {"pip"})]
    channels, variables = read.get("channels") or [], read.get("variables") or {}
    values = list(variables.values()) if isinstance(variables, dict) else None
    parts = [("dependencies", wanted), ("channels", channels), ("variables", values), *(("pip", e) for e in sections)]
    for title, part in parts:
        if not isinstance(part, list) or not all(isinstance(each, str) for each in part):
            raise InvalidStage(
                f"{title} in the conda file {location} has something other than lines of text. {_EXAMPLE}"
            )
    if odd := [name for name in variables if not (name.isascii() and name.isidentifier())]:
        raise InvalidStage(f"{odd[0]!r} in the conda file {location} is not a variable's name. Rename it.")
    lines = [line for section in sections for line in section]
    return channels, [" ".join(each.split()) for each in wanted if each.strip()], lines, variables
