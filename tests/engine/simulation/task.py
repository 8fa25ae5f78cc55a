"""Airflow's part: tries, deferrals, marks and clears. Every process starts from stored JSON."""

import asyncio
import contextlib
import json
from pathlib import Path
from types import SimpleNamespace

from airflow_hpc_provider._core.engine.stage import Stage
from airflow_hpc_provider._core.engine.state.store import LEDGER, ledger_text
from airflow_hpc_provider._core.engine.steps import orders
from airflow_hpc_provider._core.engine.steps.try_setup import begin_try
from airflow_hpc_provider._core.engine.watch import trigger_event
from airflow_hpc_provider._core.model.ledger import Ledger, Try
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.exceptions import HpcError
from tests.engine.simulation.folder import Disk
from tests.engine.simulation.process import Evicted, Killed, Process


class Task:
    """`site` is what the scheduler can do. `between_turns()` is called whenever a worker has deferred."""

    def __init__(self, cluster, site, between_turns):
        self.cluster, self.dice, self.disk, self.site = cluster, cluster.dice, Disk(), site
        self.stored, self.number, self.clears = {}, 0, 0
        self._between_turns, self._aside = between_turns, []
        #: The jobs that a user may stop or rerun.
        self.steerable = []
        self._defers = self.dice.random() < 0.9

    async def run_try(self, declare):
        """The result; or "marked", "cleared", "killed" or "failed"."""
        self.number += 1
        self.dice.info("TRY %d", self.number)
        current = Try(number=self.number, max_tries=self.clears)
        ledger, event = Ledger(stage_name="s", scheduler="simulated", current=current), None
        if LEDGER in self.stored:
            begin_try(ledger := _load(self.stored[LEDGER]), current)
            self.stored[LEDGER] = ledger_text(ledger)
        while (ending := await self._turn(ledger, declare, event)) is None:
            self._between_turns()
            if isinstance(event := await self._defer(self.stored[LEDGER]), str):
                return event
            ledger = _load(self.stored[LEDGER])
        return ending

    async def _turn(self, ledger, declare, event):
        """As `WorkerSession.run`. None to defer."""
        process = Process(self, "worker", ledger)
        stage = Stage(process.tracker, process, Storage(Path(), Path))

        async def work():
            try:
                if event:
                    trigger_event.take_event(ledger, event)
                return await stage.run(declare, until=lambda: self._defers)
            except HpcError as error:
                self.dice.info("The try raises %r", error)
                self.cluster.truth.may_cancel = True
                await stage.abort(str(error))
                return "failed"

        try:
            result = await process.run(work())
        except Killed:
            return "killed"
        except Evicted:
            result = None
        if result is None:
            stage.save()
        return result

    async def _defer(self, arguments):
        """The trigger's event, or what a user did first."""
        while True:
            ledger = _load(arguments)
            process, tokens = Process(self, "triggerer", ledger), {sub.token for sub in ledger.watched()}
            watching = asyncio.create_task(process.run(process.tracker.until_worker_is_needed()))
            while not (await asyncio.wait([watching], timeout=self.dice.uniform(0, 30)))[0]:
                if self.dice.strikes("triggerer replaced while stalled", 0.02):
                    self._aside.append(asyncio.create_task(_quietly(watching)))
                    break
                if self.steerable and self._gives_an_order(ledger):
                    watching.cancel()
                    return trigger_event.NOTHING
                for action in ("cleared", "marked"):
                    if self.dice.strikes(f"task {action}", 0.015):
                        watching.cancel()
                        await self._end_by(action, ledger)
                        return action
            else:
                with contextlib.suppress(Killed):
                    watching.result()
                    self.dice.info("The trigger wakes a worker.")
                    return json.loads(json.dumps(trigger_event.event_of(ledger, tokens, None)))

    def _gives_an_order(self, ledger):
        dice, truth = self.dice, self.cluster.truth
        action = next((each for each in ("rerun", "stop") if dice.strikes(f"a user's {each}", 0.04)), None)
        if action:
            names = dice.sample(self.steerable, min(len(self.steerable), 3))
            dice.info("ORDER: %s %s", action, names)
            truth.may_cancel = True
            truth.wanted_again.update(names if action == "rerun" else ())
            order = orders.Order(id="", action=action, names=names, stage_id=ledger.stage_id, try_number=self.number)
            orders.give(SimpleNamespace(read=self.stored.get, write=self.stored.__setitem__), order)
        return bool(action)

    async def _end_by(self, action, ledger):
        """As the trigger's `on_kill`. After a clear, it may not run, or run beside the next try."""
        self.cluster.truth.may_cancel = True
        tracker = Process(self, "triggerer", ledger).tracker

        async def cancel():
            while not await tracker.cancel():
                await asyncio.sleep(10)
            await tracker.watcher.close()

        if action == "marked":
            await cancel()
        elif self.dice.random() < 0.5:
            self._aside.append(asyncio.create_task(cancel()))


def _load(text):
    return Ledger.load(json.loads(text))


async def _quietly(watching):
    """A stalled triggerer goes on looking, and cancelling, for a while. Nobody takes its event."""
    with contextlib.suppress(Killed, TimeoutError):
        await asyncio.wait_for(watching, 60)
