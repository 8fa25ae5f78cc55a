"""Where a job's outputs are, as ``JobStatus.files`` and ``JobStatus.originals`` tell it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from airflow_hpc_provider.models.results import JobStatus

Entries = dict[str, dict[str, Any]]


class Place(NamedTuple):
    location: str
    #: Otherwise on Airflow's side: a path on the worker, or a URL.
    is_on_cluster: bool
    #: It is still there when the stage's files have been removed.
    lasts: bool


@dataclass(slots=True)
class Written:
    """An output as its job left it. The path of an empty folder ends in a slash."""

    size: int
    mode: int | None
    mtime_ns: int | None
    #: Where users are sent for it. None if its node is gone.
    place: Place | None
    #: Where the job's own file lies, if that is elsewhere.
    original: Place | None = None
    #: Its text in ``outputs`` is as long as the file, but has other bytes.
    is_recoded: bool = False

    def move_to(self, place: Place) -> None:
        """It has been downloaded or published."""
        self.place, self.original = place, self.original or self.place


def described(written: Mapping[str, Written], conn_id: str | None, *, has_travelled: bool) -> tuple[Entries, Entries]:
    """``files`` and ``originals``, for a job on that connection. What ``has_travelled`` may have another time."""

    def at(place: Place | None) -> dict[str, Any]:
        return {"location": place and place.location, "conn_id": conn_id if place and place.is_on_cluster else None}

    files, originals = {}, {}
    for path, each in written.items():
        original = originals[path] = {"mode": each.mode, "mtime_ns": each.mtime_ns}
        if path.endswith("/"):
            continue
        files[path] = {"location": None, "size": each.size} | at(each.place)
        if each.original:
            original.update(at(each.original))
        if each.place and each.place.lasts:
            original["lasts"] = True
        if has_travelled:
            original["travelled"] = True
        if each.is_recoded:
            original["recoded"] = True
    return files, originals


def after_cleanup(files: Entries, originals: Entries) -> tuple[Entries, Entries]:
    """A file that went with its stage folder has no location. Its text is in ``outputs``."""
    return (
        {
            path: each if originals[path].get("lasts") else each | {"location": None, "conn_id": None}
            for path, each in files.items()
        },
        {
            path: {key: value for key, value in each.items() if key not in ("location", "conn_id")}
            for path, each in originals.items()
        },
    )


def status_after_cleanup(status: JobStatus) -> JobStatus:
    if not status.files:
        return status
    files, originals = after_cleanup(status.files, status.originals)
    return status.model_copy(update={"files": files, "originals": originals})
