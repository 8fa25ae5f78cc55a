"""Times, figures and jobs' own text, as the log shows them."""

import re
from datetime import UTC, datetime

from airflow_hpc_provider._core.engine.views.report import defused
from airflow_hpc_provider._core.engine.watch.tracker import Log
from airflow_hpc_provider._core.model.manifest import Request
from airflow_hpc_provider._core.model.units import show_size

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
_LINES_SINGLY = 100


def inert(text: str) -> str:
    """Text that can neither fold the log nor drive a terminal."""
    return defused(_ESCAPES.sub("", text))


def lines_of(text: str) -> list[str]:
    """Of a line that was redrawn, as a progress bar is, only the last form."""
    lines = text.removesuffix("\n").split("\n") if text else []
    return [inert(line.rstrip("\r").rpartition("\r")[2]) for line in lines]


def log_output(log: Log, stream: str, lines: list[str]) -> None:
    marked = [f"{stream} | {line}" for line in lines]
    # Every record passes through the triggerer's one supervisor, so a flood goes as one.
    for record in marked if len(marked) <= _LINES_SINGLY else ["\n".join(marked)]:
        log.info("%s", record)


def log_fold(log: Log, title: str, tails: dict[str, str], most_lines: int | None = None) -> None:
    """The title alone, if there is nothing to fold."""
    streams = {stream: lines_of(text) for stream, text in tails.items() if text.strip()}
    if not streams:
        log.info("%s", inert(title))
        return
    log.info("::group::%s", inert(title))
    for stream, lines in streams.items():
        log_output(log, stream, lines[-most_lines:] if most_lines else lines)
    log.info("::endgroup::")


def span(seconds: float) -> str:
    whole = round(max(seconds, 0))
    if whole < 10:
        return f"{max(seconds, 0):.1f} s"
    for large, small, size, part in (("d", "h", 86400, 3600), ("h", "min", 3600, 60), ("min", "s", 60, 1)):
        if whole >= size:
            rest = whole % size // part
            return f"{whole // size} {large}" + (f" {rest} {small}" if rest else "")
    return f"{whole} s"


def moment(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%d %H:%M UTC")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def request_text(request: Request) -> str:
    counts = {"node": request.nodes, "task": request.tasks_per_node, "CPU": request.cpus, "GPU": request.gpus}
    parts = [
        *(counted(count, noun) + " a node" * (noun == "task") for noun, count in counts.items() if count),
        request.memory and show_size(request.memory),
        request.walltime and span(request.walltime),
        request.queue and f"queue {request.queue}",
    ]
    return ", ".join(str(part) for part in parts if part)
