"""What some stages went through, and what went wrong."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Tally:
    jobs: int = 0
    runs: int = 0
    stages: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    duplicates: list = field(default_factory=list)
    wrong_verdicts: list = field(default_factory=list)
    orphans: list = field(default_factory=list)

    @property
    def findings(self):
        return [*self.duplicates, *self.wrong_verdicts, *self.orphans]

    def add(self, other):
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def table(self):
        counts = [*((f"stages: {kind}", count) for kind, count in self.stages.items()), *self.faults.most_common()]
        return "\n".join(f"{count:6} {kind}" for kind, count in counts)

    def __str__(self):
        return (
            f"{self.jobs} jobs, {self.runs} runs, {self.faults.total()} faults: {len(self.duplicates)} duplicate "
            f"runs, {len(self.wrong_verdicts)} wrong verdicts, {len(self.orphans)} orphans"
        )
