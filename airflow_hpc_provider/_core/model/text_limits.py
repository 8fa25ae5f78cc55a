"""Limits on the text of a job and of a stage, beyond those that a single field's type holds."""

from airflow_hpc_provider._core.model.specs import JobSpec
from airflow_hpc_provider._core.model.units import MIB, show_size
from airflow_hpc_provider.exceptions import InvalidStage

MAX_SETUP = 4 * MIB
# Linux starts no program with a longer argument, and allows 2 MiB for them and the variables, with a pointer to each.
MAX_ARGUMENT, MAX_ARGS, _PER_ARGUMENT = 128 * 1024 - 1, 768 * 1024, 9
#: Each job has a copy of its own, and a worker needs about three times this to send them.
MAX_TEXT_IN_ALL = 512 * MIB


def checked_size(spec: JobSpec, title: str) -> int:
    """How much text the job declares. Raises if a part is beyond its limit."""
    size = len(spec.command or "") + sum(len(value or "") for value in spec.env.values())
    if spec.setup:
        size += (setup := sum(map(_bytes, spec.setup)))
        if setup > MAX_SETUP:
            raise InvalidStage(
                f"{title} is invalid: setup is larger than {show_size(MAX_SETUP)}. Pass it as a file, in inputs, and "
                "let setup source that."
            )
    if spec.args:
        sizes = list(map(_bytes, spec.args))
        size += sum(sizes)
        if max(sizes) > MAX_ARGUMENT or sum(sizes) + _PER_ARGUMENT * len(sizes) > MAX_ARGS:
            raise InvalidStage(
                f"{title} is invalid: args is too large, most of all item {sizes.index(max(sizes)) + 1}: the limits "
                f"are 128 KiB an argument and {MAX_ARGS // 1024} KiB in all. Pass the bulk as a file, in inputs."
            )
    return size


def require_room(size: int) -> None:
    """For the text of all the jobs so far."""
    if size > MAX_TEXT_IN_ALL:
        raise InvalidStage(
            f"The jobs' commands, scripts, functions, setup, args and env are larger than {show_size(MAX_TEXT_IN_ALL)} "
            "in all. Pass what they share as a file, in inputs or source_dir, which is sent once."
        )


def _bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))
