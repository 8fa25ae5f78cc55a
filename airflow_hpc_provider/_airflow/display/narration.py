"""The log's lines while a stage runs. Pure."""

from collections import Counter

from airflow_hpc_provider._airflow.display.stage_view import Change, Row, StageView
from airflow_hpc_provider._airflow.display.wording import inert, moment, span
from airflow_hpc_provider._core.model.outcomes import COMPLETED, REASONS, RECALLED
from airflow_hpc_provider.models.results import StageStatus

_REASONS_SHOWN = 3


def job_title(name: str | None, native_id: str | None, runs: int, slices: int = 1) -> str:
    """``runs`` counts its slices too."""
    counts = (f"{word} {count}" for word, count in (("attempt", runs - slices + 1), ("slice", slices)) if count > 1)
    facts = ", ".join(filter(None, [native_id and f"id {native_id}", *counts]))
    return f"Job {name!r} ({facts})" if facts else f"Job {name!r}"


def change_line(board: StageView, change: Change) -> str:
    row, at = change.row, change.at
    if change.state not in ("queued", "running"):
        return ending_line(board, row, at)
    title, note, start = _title(board, row, at), row.notes[at], row.starts[at]
    why = f": {note}" if note else ""
    if change.state == "queued":
        again = " again" if change.was == "running" else ""
        return inert(f"{title} is queued{again}{why}." + (f" Expected to start at {moment(start)}." if start else ""))
    waited = f", after {span(start - row.submitted_at)} in the queue" if start else ""
    return inert(f"{title} is running{waited}{why}.")


def slice_line(board: StageView, change: Change) -> str:
    title = job_title(board.name_of(change.slot), change.row.ids[change.at], 1)
    return inert(f"{title} has ended slice {change.row.slice}, and goes on with the next.")


def ending_line(board: StageView, row: Row, at: int) -> str:
    outcome, note, start, end = str(row.states[at]), row.notes[at], row.starts[at], row.ends[at]
    words = {**REASONS, COMPLETED: COMPLETED, RECALLED: "has left the queue, and will be sent again"}
    how = words.get(outcome, f"ended as {outcome}")
    result = board.results.get(str(row.slots[at]), {})
    if outcome in ("exit_code", "missing_output", "changed_input") and result.get("reason") == outcome:
        how, note = result["message"], None
    after = f" after {span(end - start)}" if start and end else ""
    return inert(f"{_title(board, row, at)} {how}{after}{f': {note}' if note else ''}".rstrip(".") + ".")


def progress_line(board: StageView, status: StageStatus) -> str:
    def tally(*statuses: str) -> str:
        return ", ".join(f"{status.counts[each]:,} {each}" for each in statuses if status.counts.get(each))

    ended, live = tally("completed", "failed", "cancelled"), tally("running", "queued")
    line = f"{status.completed_jobs:,} of {status.total_jobs:,} jobs have ended" + (f" ({ended})" if ended else "")
    return inert(" ".join([f"{line}; {live}." if live else f"{line}.", *_waits(board)]))


def _title(board: StageView, row: Row, at: int) -> str:
    return job_title(board.name_of(row.slots[at]), row.ids[at], row.attempt, row.slice)


def _waits(board: StageView) -> list[str]:
    counts: Counter[str] = Counter()
    ids: dict[str, dict[str, None]] = {}
    estimates: list[float] = []
    for row in board.rows.values():
        if "queued" in row.states:
            queued = [at for at, state in enumerate(row.states) if state == "queued"]
            notes = row.why_queued()
            counts.update(notes)
            for note in notes:
                ids.setdefault(note, {}).update(dict.fromkeys(filter(None, [row.native_id])))
            estimates += filter(None, map(row.starts.__getitem__, queued))
    sentences = []
    for note, count in counts.most_common(_REASONS_SHOWN):
        where = f" in {', '.join([*ids[note]][:3])}{' and others' * (len(ids[note]) > 3)}" if ids[note] else ""
        sentences.append(f"{count:,} queued{where}: {note.rstrip('.')}.")
    return sentences + ([f"The next is expected to start at {moment(min(estimates))}."] if estimates else [])
