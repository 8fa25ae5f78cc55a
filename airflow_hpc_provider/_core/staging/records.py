"""The exit records that the wrapper writes.

A record is a line of ``key=value`` words after its version, two lines from bash's ``times``, and then fields
ended by NUL: the working folder, or ``-`` if that was empty and has been removed; some rows of three; and ``end``.
A row is one of::

    NUMBER   f SIZE MODE MTIME ...   PATH      a file of that output; ``d`` for a folder. Once it was only the size
    old      NUMBER                            a file matches that output, but lay there before the job
    input    NUMBER                            that output is an input, which the job has not changed
    link                             PATH      the job failed, and had this input as a link
    problem                          TEXT      why it did not run, or cannot be trusted
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import NamedTuple

from airflow_hpc_provider._core.model.outcomes import COMPLETED, RECALLED
from airflow_hpc_provider._core.staging.files import Read, nanoseconds

# Enough for the first line, which decides the verdict; and for a listing of some 30,000 outputs.
HEAD = 256
WHOLE = 4 * 1024**2
REMOVED = "-"

_FIRST_LINE = re.compile(
    rb"1 code=(\d+) term=([01]) timeout=([0-3]) missing=([01]) restarts=(\d+) parts=(\d+) run=(\d+) "
    rb"objectives=(-?\d+) start=(\d+(?:[.,]\d+)?) end=(\d+(?:[.,]\d+)?)(?: on=(\S*))?( early| changed)?\n"
)
_TIMES = re.compile(rb"(\d{1,9})m(\d{1,2}(?:[.,]\d{1,9})?)s")
_FACTS = re.compile(r"([fd]) (\d{1,19}) ([0-7]{1,4}) (-?\d{1,12}(?:\.\d+)?)(?: .*)?")
_COUNT = re.compile(r"[0-9]{1,19}")


class OutputFile(NamedTuple):
    spec: int
    size: int
    path: str
    mode: int | None = None
    mtime_ns: int | None = None
    is_folder: bool = False


class Objectives(NamedTuple):
    part: str | None
    run: int
    size: int


@dataclass(frozen=True, slots=True)
class Record:
    code: int
    terminated: bool
    timed_out: bool
    missing_output: bool
    restarts: int
    parts: int
    objectives: tuple[Objectives, ...]
    started_at: float
    ended_at: float
    cpu_seconds: float
    #: It was started before its parents had all succeeded, and so did not run.
    early: bool = False
    #: Our warning of its time limit has killed it, or its program.
    died_of_warning: bool = False
    changed_input: bool = False
    stalled: bool = False
    nodes: str | None = None
    work_dir: str | None = None
    #: The rows that are not about files.
    notes: tuple[tuple[str, str, str], ...] = ()
    #: None when the listing was not read to its end.
    outputs: tuple[OutputFile, ...] | None = None

    @property
    def outcome(self) -> str:
        """As far as the job itself can tell. The scheduler's word on a failure outranks it."""
        if self.early:
            return RECALLED
        if self.timed_out or self.died_of_warning:
            return "timeout"
        if self.stalled:
            return "stalled"
        if self.terminated:
            return "cancelled"
        if self.changed_input:
            return "changed_input"
        if self.code:
            return "exit_code"
        return "missing_output" if self.missing_output else COMPLETED


def request(token_dir: str, element: int, size: int, limit: int) -> Read:
    """What to read for one element of a submission of ``size`` jobs. A lone job may be its own array."""
    return Read(f"{token_dir}/ends/{'' if size == 1 else element}", limit)


def parse_all(found: Mapping[str, bytes]) -> dict[tuple[str, int], Record]:
    """The whole records among some files, by token and element."""
    parts: dict[tuple[str, int], list[Record]] = defaultdict(list)
    for path, data in found.items():
        *folders, name = path.rsplit("/", 3)
        element, _, part = name.partition("-")
        if folders[-1:] == ["ends"] and _COUNT.fullmatch(element) and (record := _parse(data, part or None)):
            parts[folders[-2], int(element)].append(record)
    return {key: _joined(records) for key, records in parts.items() if len(records) >= records[0].parts}


def _number(text: bytes) -> float:
    return float(text.replace(b",", b"."))


def _parse(data: bytes, part: str | None) -> Record | None:
    match = _FIRST_LINE.match(data, 0, HEAD)
    if not match:
        return None
    code, term, timeout, missing, restarts, parts, run, size = map(int, match.groups()[:8])
    *times, listing = data[match.end() :].split(b"\n", 2)
    fields = listing.decode(errors="surrogateescape").split("\0")
    rows = list(zip(fields[1::3], fields[2::3], fields[3::3], strict=False))
    return Record(
        code=code,
        terminated=bool(term),
        timed_out=timeout == 1,
        died_of_warning=timeout == 2,
        missing_output=bool(missing),
        restarts=restarts,
        parts=parts,
        objectives=(Objectives(part, run, size),) if size >= 0 else (),
        started_at=_number(match[9]),
        ended_at=_number(match[10]),
        cpu_seconds=sum(int(m) * 60 + _number(s) for m, s in _TIMES.findall(b" ".join(times))),
        early=match[12] == b" early",
        changed_input=match[12] == b" changed",
        stalled=timeout == 3,
        nodes=(match[11] or b"").decode(errors="replace") or None,
        notes=tuple(row for row in rows if not row[0].isdigit()),
        work_dir=fields[0] if len(fields) > 1 else None,
        outputs=tuple(_outputs(rows)) if fields[-2:] == ["end", ""] else None,
    )


def _outputs(rows: list[tuple[str, str, str]]) -> Iterable[OutputFile]:
    for spec, facts, name in rows:
        path = PurePosixPath(name)
        if not _COUNT.fullmatch(spec) or path.is_absolute() or ".." in path.parts:
            continue
        if said := _FACTS.fullmatch(facts):
            kind, size, mode, mtime = said.groups()
            yield OutputFile(int(spec), int(size), str(path), int(mode, 8) & 0o777, nanoseconds(mtime), kind == "d")
        elif _COUNT.fullmatch(facts.strip()):
            yield OutputFile(int(spec), int(facts), str(path))


def _joined(parts: list[Record]) -> Record:
    """A script's own array is one job. Its last element to end has seen all the outputs."""
    if len(parts) == 1:
        return parts[0]
    last = max(parts, key=lambda part: part.ended_at)
    return replace(
        last,
        code=next((part.code for part in parts if part.code), 0),
        terminated=any(part.terminated for part in parts),
        early=all(part.early for part in parts),
        changed_input=any(part.changed_input for part in parts),
        notes=next((part.notes for part in parts if part.code or part.changed_input), last.notes),
        stalled=any(part.stalled for part in parts),
        nodes=",".join(sorted({part.nodes for part in parts if part.nodes})) or None,
        timed_out=any(part.timed_out for part in parts),
        died_of_warning=any(part.died_of_warning for part in parts),
        missing_output=all(part.missing_output for part in parts),
        restarts=max(part.restarts for part in parts),
        objectives=tuple(each for part in parts for each in part.objectives),
        started_at=min(part.started_at for part in parts),
        cpu_seconds=sum(part.cpu_seconds for part in parts),
    )
