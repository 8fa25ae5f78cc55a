"""The stage folders, and the way in which a process reaches their `packs`."""

import json
import re
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

from airflow_hpc_provider._core.model.observations import JobFiles
from airflow_hpc_provider._core.model.packing import News, QueueNews, QueuePlan, RunNews
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.packs import events
from tests.engine.simulation.runners import Packs, Queue
from tests.engine.simulation.truth import Work


class Disk:
    """What outlasts a process."""

    def __init__(self):
        #: By revision and slot: a job's name and the version of its command, or an allocation.
        self.definitions = defaultdict(dict)
        self.packs = defaultdict(Packs)
        #: The `packs` that each allocation was dealt and will send back, by its stage and slot.
        self.parcels = {}

    def queue(self, stage, token, plan, definitions, try_number):
        work = {
            slot: Work(stage, token, slot, *definitions[slot], plan.attempt, plan.slice, try_number, plan.stall_after)
            for slot in Slots.of_ranges(plan.slots)
        }
        return Queue(token, plan, work)

    def unpack(self, stage, job, try_number):
        """An allocation's inputs are a stage folder of its own."""
        files = {file.path: file for file in job.definition.inputs[0].files}
        definitions, packs = _definitions(files.items()), Packs()
        for path, file in files.items():
            if path.endswith("/plan"):
                token, plan = path.split("/")[-2], QueuePlan.model_validate_json(file.content)
                packs.queues[token] = self.queue(stage, token, plan, definitions, try_number)
        self.parcels[stage, job.slot] = packs


def version_in(text):
    return re.search(r"version-\d+", text)[0]


def files_of(truth, attempts):
    """What these attempts left."""
    found = {}
    for each in attempts:
        runs = [run for run in truth.runs[each.job.name] if run.work.token == each.submission.token]
        if runs:
            run, completed = runs[-1], runs[-1].state == "completed"
            found[each.job.slot] = JobFiles(run.code, objectives=run.value if completed else None, nodes=run.node)
            found[each.job.slot].fault = "bad_output" if run.unusable else None
    return found


def news_of(files, read):
    news = RunNews(dict(read))
    for name, file in files.items():
        lines = file.read()[read.get(name, 0) :]
        news.read[name] = read.get(name, 0) + len(lines)
        events.take(news, name, lines)
    return news


def _definitions(files):
    found = {}
    for path, file in files:
        for line in Path(file.source).read_text().splitlines() if "/packed/" in path else ():
            slot, _, text = line.partition(" ")
            found[int(slot)] = json.loads(text)["name"], version_in(text)
    return found


class _Reports:
    def __init__(self, process):
        self._process, self._truth = process, process.cluster.truth

    def _lines(self, stage, slot, path):
        for run in self._truth.runs[self._truth.names.get((stage.stage_id, slot))]:
            work = run.work
            if (work.stage, layout.reports(work.slot, work.attempt - work.slice + 1)) == (stage.stage_id, path):
                return self._truth.reports_of(run)
        return []

    async def read(self, stage, paths, mask):
        async with self._process.reaching():
            return {slot: lines for slot, path in paths.items() if (lines := self._lines(stage, slot, path))}

    async def mark(self, stage, paths):
        async with self._process.reaching():
            return sum(len(self._lines(stage, _slot_in(path), path)) for path in paths)


def _slot_in(path):
    return int(re.search(r"\d+", path)[0])


class Folder:
    """Stands in for `SharedFolder`, and for its `packs` and `transport`."""

    def __init__(self, process):
        self._process, self._disk, self._truth = process, process.disk, process.cluster.truth
        self.packs, self.transport, self.reports = self, self, _Reports(process)

    async def fill(self, workspace, revision, entries):
        async with self._process.reaching():
            self._disk.definitions[revision] |= _definitions((each.path, each.content) for each in entries)
            for slot, (name, _) in self._disk.definitions[revision].items():
                self._truth.names[workspace.stage.stage_id, slot] = name

    async def collect(self, workspace, attempts, index=None):
        async with self._process.reaching():
            return files_of(self._truth, attempts)

    async def put(self, stage, path, data):
        async with self._process.reaching():
            pass

    async def write_in(self, stage, script):
        async with self._process.reaching():
            for folder, slots in re.findall(r"(?m)^hpc_tell (\S+) '(.*)'$", script):
                self._truth.left_out[stage.stage_id, _slot_in(folder)] = list(map(int, slots.split()))

    async def run(self, script):
        """Only whether kept jobs' files are intact is asked in this way, and they always are."""
        async with self._process.reaching():
            return SimpleNamespace(text="1" * script.count("\nhpc_check "))

    async def read_records(self, stage, attempts, index=None):
        return {}

    async def publish(self, stage, plans):
        queues = self._disk.packs[stage.stage_id].queues
        for token, plan in plans.items():
            async with self._process.reaching():
                definitions = self._disk.definitions[plan.revision]
                queue = self._disk.queue(stage.stage_id, token, plan, definitions, stage.current.number)
                queues.setdefault(token, queue)
                self._process.dice.info("queue %s is published: %s %s", token, plan.slots, plan.parents or "")

    async def is_published(self, stage, token, *, abandon):
        async with self._process.reaching():
            queues = self._disk.packs[stage.stage_id].queues
            return bool(queues.setdefault(token, None) if abandon else queues.get(token))

    async def mark(self, marks):
        async with self._process.reaching():
            for stage, token, slots in marks:
                self._disk.packs[stage.stage_id].queues[token].marked.update(slots)
                self._process.dice.info("queue %s is marked: %s", token, sorted(slots))

    async def dismiss(self, stage, slots):
        async with self._process.reaching():
            self._disk.packs[stage.stage_id].dismissed.update(slots)

    async def news(self, questions):
        """The queues first, and the events a moment later."""
        answers = [(each, self._disk.packs[each.stage.stage_id], News()) for each in questions]
        async with self._process.reaching():
            for question, packs, news in answers:
                for token in question.queues:
                    queue = packs.queues[token]
                    news.queues[token] = QueueNews(Slots(queue.marked), Slots(queue.claimed))
        async with self._process.reaching():
            for question, packs, news in answers:
                news.runs = {slot: news_of(packs.runs.get(slot, {}), read) for slot, read in question.runs.items()}
        return [news for *_, news in answers]

    async def bring_home(self, stage, slot):
        """The archive of an allocation that was dealt its jobs. Only one that ended in good order has made it."""
        async with self._process.reaching():
            packs = self._disk.parcels[stage, slot]
            files = packs.runs.get(slot, {})
            if files and all(file.text.endswith(b"bye\n") for file in files.values()):
                for file in files.values():
                    file.stale_until = 0
                return news_of(files, {})
            return "sent nothing back"
