"""Sorts the files that jobs left into deliveries."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.staging import destinations
from airflow_hpc_provider._core.staging.delivery import Arrival, Delivery, Folder
from airflow_hpc_provider._core.staging.destinations import Destination
from airflow_hpc_provider._core.staging.wanted import Wanted


@dataclass(eq=False, slots=True)
class Load:
    """One job's files and folders for one target."""

    members: list[Wanted]
    drafts: dict[Wanted, Any] = field(default_factory=dict)

    @property
    def files(self) -> list[Wanted]:
        return [each for each in self.members if not each.is_folder]

    @property
    def has_failed(self) -> bool:
        """Worked out at each call, since a file that cannot be read may fail the job later."""
        return any(has_failed(each) for each in self.members[:1])

    def place_of(self, each: Wanted) -> Destination:
        assert each.spec
        return destinations.place_of(each.spec, each.attempt.job.name, str(each.key), failed=self.has_failed)

    def delivery(self, sender: Mapping[str, Any]) -> Delivery:
        attempt = self.members[0].attempt
        delivery, keys = Delivery(sender, attempt.job.name, attempt.submission.token), dict[str, str | None]()
        for each in self.members:
            assert each.spec
            assert each.listed
            place = self.place_of(each)
            if each.is_folder:
                delivery.folders[place.path] = Folder(place, each.listed.mode or 0, each.listed.mtime_ns or 0)
            elif keys.setdefault(place.path, each.key) != each.key:
                delivery.problem = (
                    f"{keys[place.path]!r} and {each.key!r} would both be saved as {place.path!r}. "
                    "Put {path} in save_as"
                )
            else:
                delivery.files[place.path] = Arrival(place, each.spec.overwrite, self.drafts.get(each))
        return delivery


def has_failed(each: Wanted) -> bool:
    return each.attempt.outcome != COMPLETED or each.left.fault is not None or each.left.is_void


def by_target(wanted: Iterable[Wanted], setting: str) -> Iterator[tuple[str, list[Load]]]:
    """A file that two outputs match is taken once, unless they save it under different names."""
    found: dict[str, dict[int, dict[object, Wanted]]] = defaultdict(lambda: defaultdict(dict))
    for each in sorted(wanted, key=lambda each: (each.attempt.job.index, each.path)):
        assert each.spec
        named = each.spec.save_as and (each.spec.save_as, each.spec.path)
        found[getattr(each.spec, setting)][each.attempt.job.slot][each.key, named] = each
    return ((target, [Load(list(each.values())) for each in jobs.values()]) for target, jobs in found.items())
