"""Sees to it that the references in jobs' objectives lead to their files."""

from collections.abc import Iterable, Sequence
from typing import Any

from airflow_hpc_provider._core.model.observations import Attempt, JobFiles
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.remote.pickles import KEPT, RETURNED, is_reference
from airflow_hpc_provider._core.staging.wanted import Reader


def references_in(objectives: Any) -> list[dict[str, Any]]:
    """They are one, or a list or dict of nothing else."""
    if is_reference(objectives):
        return [objectives]
    items: Iterable[Any] = objectives.values() if type(objectives) is dict else objectives
    return list(items) if type(objectives) in (dict, list) and all(map(is_reference, items)) else []


async def locate(reader: Reader, read: Sequence[tuple[Attempt, JobFiles]]) -> None:
    """After the downloads. A job whose value has gone has failed, and so is not reused."""
    sought: list[tuple[JobFiles, dict[str, Any]]] = []
    for attempt, left in read:
        for reference in references_in(left.objectives) if attempt.outcome == COMPLETED and not left.fault else ():
            location = str(reference.get("location"))
            if location.startswith(f"{RETURNED}/") and isinstance(output := left.outputs.get(location), dict):
                reference["location"] = output["location"]
            elif location.startswith("/") and _is_in(location, reader):
                sought.append((left, reference))
    while sought:
        found = await reader.files.stat({reference["location"] for _, reference in sought})
        sizes = {location: status.size for location, status in found.items()}
        sought = [(left, each) for left, each in sought if sizes.get(each["location"]) != each["size"]]
        if sought and not await reader.wait():
            break
    for left, reference in sought:
        left.fault, left.may_be_late = "missing_output", True
        left.message = f"its pickled value was written to {reference['location']}, but is not there any more"


def _is_in(location: str, reader: Reader) -> bool:
    """A job may also hand on another stage's reference. The node may know the stage folder by another path."""
    stage = reader.files.locate(KEPT).rsplit("/", 2)[-2]
    return f"/{stage}/{KEPT}/" in location
