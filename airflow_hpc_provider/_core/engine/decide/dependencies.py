"""Which jobs can wait for their parents in the scheduler's queue, and which must leave it. Pure.

A job's attempt belongs to its parents' latest ones. So it is withdrawn, or void, as soon as one of those has failed.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import chain

from airflow_hpc_provider._core.engine.decide import quorums
from airflow_hpc_provider._core.engine.decide.progress import SlotProgress, mark_cancelling
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.outcomes import COMPLETED, RECALLED, UPSTREAM_FAILED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.submission import Submission

# Beyond these, jobs are kept back until they can go out together: a scheduler checks every dependency again and again.
_MOST_SUBMISSIONS_OF_A_KIND = 20
_MOST_NAMED = 100

#: The kind of dependency that runners know: each packed job waits for its own parents, if those are packed too.
ANY = "any"

After = dict[str, Slots]


def withdraw_descendants(ledger: Ledger, now: float) -> None:
    """Cancel or void the attempts that rest on a failed one. Call it after any change, before the next submission."""
    if not ledger.after and not ledger.quorums:
        return
    latest = list(_latest(ledger))
    sound = Slots(ledger.logs.verdicts.get(COMPLETED, ()))
    sound.update(*(own & (sub.live | sub.ended_by([COMPLETED])) - sub.redone for sub, own in latest))
    outdated = _outdated_gatherers(ledger, latest) if ledger.quorums else Slots()
    below = (outdated | ledger.graph.descendants(outdated | (ledger.slots - sound))) - ledger.settled
    if not (affected := [(sub, own) for sub, own in latest if not own.isdisjoint(below)]):
        return
    had_passed = Slots.joined(own & (sub.ended_by(["bad_output"]) | sub.redone) for sub, own in latest)
    may_have_run = ledger.graph.descendants(had_passed | outdated)
    mark_cancelling(ledger, below, now)
    for submission, own in affected:
        left_alone = submission.ended_by([RECALLED, UPSTREAM_FAILED])
        left_alone |= submission.ended_by(["cancelled"]) & ledger.current.withdrawn
        if void := (own & below) - submission.live - left_alone:
            ran = void & (may_have_run | submission.ended_by([COMPLETED])) if submission.after else void
            for outcome, slots in ((UPSTREAM_FAILED, ran), (RECALLED, void - ran)):
                if slots:
                    submission.end(slots, outcome)


def _outdated_gatherers(ledger: Ledger, latest: Sequence[tuple[Submission, Slots]]) -> Slots:
    """Those that would now leave out other parents than they did, or took the files of one that has since run again."""
    gaps, outdated = quorums.gatherers(ledger).left_out, Slots()
    newer = Slots.joined(own & submission.redone for submission, own in latest)
    # A withdrawn job gets its result without waiting to see whether the parents that were left out complete.
    withdrawn = ledger.current.withdrawn
    cannot_wait = withdrawn | ledger.graph.ancestors(withdrawn)
    may_complete = Slots.joined(own & submission.ended_by([COMPLETED]) for submission, own in latest)
    may_complete |= ledger.slots - ledger.settled - withdrawn
    for submission, own in latest:
        for slot in own & submission.left_out:
            gap = submission.left_out[slot]
            has_other_gap = gaps.get(slot, gap) != gap or (slot in cannot_wait and not gap.isdisjoint(may_complete))
            if has_other_gap or not newer.isdisjoint(quorums.parents_of(ledger, slot) - gap):
                outdated.add(slot)
        newer |= own
    return outdated


class Lookahead:
    """The waiting jobs whose parents have each completed or are in the queue."""

    def __init__(self, ledger: Ledger, progress: SlotProgress, kinds: Collection[str]) -> None:
        self._kinds = kinds
        self._places: dict[int, tuple[Submission, int]] = {}
        self._parents: dict[int, frozenset[int]] = {}
        #: Jobs that cannot go before their parents have. Packed ones may go in one queue with them.
        self._further: dict[int, frozenset[int]] = {}
        self._children = ledger.graph.children
        turns, free = {}, progress.waiting - quorums.gatherers(ledger).held
        for turn, (submission, own) in enumerate(_latest(ledger)):
            turns.update(dict.fromkeys(own, turn))
            free -= (own & submission.tried) - submission.ended_by([UPSTREAM_FAILED]) - submission.redone
            if submission.native_id and submission.is_queue == (ANY in kinds):
                queued = (own & submission.live) - submission.cancelling
                self._places.update((s, (submission, at)) for s, at in submission.elements().items() if s in queued)
        completed = progress.ended.get(COMPLETED, Slots())
        for slot in free:
            parents = frozenset(ledger.graph.parents.get(slot, set()) - completed)
            # The scheduler has already given up on a job that waited for these same attempts, and would again.
            untried = slot not in turns or any(turns.get(each, math.inf) < turns[slot] for each in parents)
            if parents and untried and self._places.keys() >= parents:
                self._parents[slot] = parents
            elif parents:
                self._further[slot] = parents

    @property
    def slots(self) -> Slots:
        return Slots([*self._parents, *(self._further if self._parents and ANY in self._kinds else ())])

    def go_past(self, planned: Sequence[Submission]) -> None:
        """Take these for queued, and offer just the jobs that they let follow."""
        places = {slot: (sub, at) for sub in planned for slot, at in sub.elements().items()}
        self._places |= places
        children = {child for slot in places for child in self._children.get(slot, ()) if child in self._further}
        self._parents = {
            child: self._further.pop(child) for child in children if self._places.keys() >= self._further[child]
        }

    def split(self, alike: Sequence[int]) -> Iterator[tuple[list[int], After]]:
        """Jobs that could share a submission, in groups that can wait together. The rest is left out."""
        if ANY in self._kinds:
            if together := self._with_descendants(alike):
                yield list(together), self._elements(self._places.keys() & chain.from_iterable(together.values()))
            return
        by_tokens = defaultdict(list)
        for slot in sorted(alike):
            by_tokens[frozenset(self._places[each][0].token for each in self._parents[slot])].append(slot)
        by_parents = defaultdict(list)
        for tokens, slots in by_tokens.items():
            if "each" in self._kinds and self._are_aligned(slots):
                yield slots, {token: Slots() for token in tokens}
            else:
                for slot in slots:
                    by_parents[self._parents[slot]].append(slot)
        for parents, slots in by_parents.items() if len(by_parents) <= _MOST_SUBMISSIONS_OF_A_KIND else ():
            if after := self._naming(parents):
                yield slots, after

    def _with_descendants(self, alike: Sequence[int]) -> dict[int, frozenset[int]]:
        """With their parents. So a chain of like jobs is one queue, however long."""
        together = {slot: self._parents[slot] for slot in alike if slot in self._parents}
        further = self._further.keys() & alike
        lacking = {slot: {each for each in self._further[slot] if each not in self._places} for slot in further}
        fresh = list(together)
        for parent in fresh:
            for child in self._children.get(parent, ()):
                if child in lacking:
                    lacking[child].discard(parent)
                    if not lacking[child]:
                        del lacking[child]
                        together[child] = self._further[child]
                        fresh.append(child)
        return together

    def _are_aligned(self, slots: Sequence[int]) -> bool:
        places = ((at, *self._places[each]) for at, slot in enumerate(slots, 1) for each in self._parents[slot])
        return len(slots) > 1 and all(at == element and len(sub.slots) == len(slots) for at, sub, element in places)

    def _elements(self, parents: Collection[int]) -> After:
        after: After = {}
        for submission, element in map(self._places.__getitem__, parents):
            after.setdefault(submission.token, Slots()).add(element)
        return after

    def _naming(self, parents: Collection[int]) -> After | None:
        after = self._elements(parents)
        sizes = {submission.token: len(submission.slots) for submission, _ in map(self._places.__getitem__, parents)}
        named = 0
        for token, elements in after.items():
            whole = "array" in self._kinds and len(elements) == sizes[token]
            if not whole and ("job" if sizes[token] == 1 else "element") not in self._kinds:
                return None
            named += 1 if whole else len(elements)
        return after if named <= _MOST_NAMED else None


def _latest(ledger: Ledger) -> Iterator[tuple[Submission, Slots]]:
    """Newest first, each with the jobs that it was the last to hold."""
    unseen = Slots(ledger.slots)
    for submission in reversed(ledger.submissions):
        if own := unseen & submission.slots:
            unseen -= own
            yield submission, own
