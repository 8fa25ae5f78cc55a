"""Where in a ``download_to`` or ``publish_to`` an output's files go."""

import hashlib
import re
from typing import NamedTuple

from airflow_hpc_provider._core.model import globs
from airflow_hpc_provider._core.model.specs import OutputSpec

#: The folder in a target that has the records of who delivered what.
RECORDS = ".airflow-hpc"
#: In bytes, on nearly every file system.
LONGEST_NAME = 255


class Destination(NamedTuple):
    """Paths below the target. Each holds the one before it, or is the same."""

    path: str
    #: Of the file or folder that the output's path or glob names.
    root: str
    #: Where its record is kept. No other job's files are expected there, so few records need be read.
    anchor: str


def place_of(output: OutputSpec, job: str, path: str, *, failed: bool = False) -> Destination:
    """``save_as`` names what the output matches, and a folder's files keep their paths below that."""
    pattern = "{job}.failed/{path}" if failed else output.save_as or "{job}/{path}"
    match = next((each for each in reversed([path, *globs.above(path)]) if globs.covers(output.path, each)), path)
    fields = {"{job}": _folder_name(job), "{path}": match, "{name}": match.rpartition("/")[2]}

    def spelled(text: str, below: str = "") -> str:
        names = f"{re.sub(r'{[a-z]+}', lambda field: fields[field[0]], text)}/{below}".split("/")
        names = [shortened(name) for name in names if name not in ("", ".")]
        harmless = (
            name.replace(".", "%2E") if name == ".." or (at, name) == (0, RECORDS) else name
            for at, name in enumerate(names)
        )
        return "/".join(harmless) or "."

    own = re.match(r".*?{job}[^/]*|.*", pattern)
    assert own
    return Destination(
        spelled(pattern, path if match == "." else path[len(match) :]), spelled(pattern), spelled(own[0])
    )


def job_folder(name: str) -> str:
    """The name of the folder for a job's files, which cannot lead out of the one that it is in."""
    return shortened(_folder_name(name))


def _folder_name(name: str) -> str:
    name = name.replace("%", "%25").replace("/", "%2F")
    return name.replace(".", "%2E") if name in (".", "..", RECORDS) else name


def shortened(name: str, limit: int = LONGEST_NAME) -> str:
    """A name that is too long for a file system keeps its beginning, and ends in a digest of the whole."""
    if len(data := name.encode()) <= limit:
        return name
    return f"{data[: limit - 17].decode(errors='ignore')}-{hashlib.sha256(data).hexdigest()[:16]}"
