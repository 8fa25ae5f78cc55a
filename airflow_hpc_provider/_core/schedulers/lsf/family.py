"""What LSF shares with UniScheduler, which is modelled on it: ids, array names, states and the long history."""

import re
from collections.abc import Sequence

from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.slots import parse_ranges
from airflow_hpc_provider._core.schedulers.batch.short_options import Options
from airflow_hpc_provider._core.schedulers.batch.terms import Ticket
from airflow_hpc_provider.exceptions import InvalidStage

#: To the commands that kill, the id 0 means every job.
ID = re.compile(r"[1-9][0-9]*")
#: An array's elements, as in ``[1-9:2,12]``. Group 1 has them without the brackets.
INDEXES = r"\[(\d+(?:-\d+(?::[1-9]\d*)?)?(?:,\d+(?:-\d+(?::[1-9]\d*)?)?)*)\]"
_ARRAY = re.compile(rf"(.*){INDEXES}(%\d+)?")


def states(scheduler: str) -> dict[str, Observation]:
    return {
        "PEND": Observation("queued"),
        "PSUSP": Observation("queued", note="held (PSUSP)"),
        "RUN": Observation("running"),
        "USUSP": Observation("running", note="suspended by a user (USUSP)"),
        "SSUSP": Observation("running", note="suspended by the system (SSUSP)"),
        "DONE": Observation("completed"),
        "EXIT": Observation("exit_code"),
        "UNKWN": Observation("unknown", note=f"is on a host that {scheduler} cannot reach"),
        # Its processes may live on, so it must not be retried as a node failure would be.
        "ZOMBI": Observation("lost", True, f"was given up (ZOMBI) on a host that {scheduler} cannot reach"),
    }


def ids(tickets: Sequence[Ticket]) -> str:
    return " ".join(dict.fromkeys(ticket.id for ticket in tickets if ID.fullmatch(ticket.id)))


def split_name(name: str) -> tuple[str, str, int]:
    """The name proper; what makes it an array, if anything; and the number of that array's elements."""
    array = _ARRAY.fullmatch(name)
    return (array[1], name[array.end(1) :], len(set(parse_ranges(array[2])))) if array else (name, "", 0)


def check_name(options: Options, *, in_script: bool) -> None:
    name = options.get("-J", [""])[0]
    if "[" in name and not in_script:
        raise InvalidStage("resources.options cannot make an array. Give the stage one job for each element.")
    if "[" in name and not split_name(name)[2]:
        raise InvalidStage(f"The array {name!r} cannot be read. Write it like name[1-10].")


def records(history: str) -> list[str]:
    """One text for each job of a history in the long format, whose lines wrap in the middle of words."""
    return re.split(r"^-{20,}\s*$", history.replace("\n" + " " * 21, ""), flags=re.MULTILINE)
