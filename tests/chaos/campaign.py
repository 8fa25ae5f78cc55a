"""Plays trials side by side, while the triggerer and Slurm's controller fail under all of them."""

import concurrent.futures
import itertools
import threading
import time
from random import Random

from tests.chaos.tally import Tally
from tests.chaos.trial import JOBS, Trial
from tests.operators.scenes import Scene
from tests.rigs.airflow import HANDOVER_SECONDS

_AT_ONCE = 8
_BETWEEN_UPSETS = (25, 45)
_UPSETS = ("triggerer restarted", "triggerer killed", "triggerer replaced while stalled", "controller down")


def run_campaign(airflow, slurm, folder, *, jobs, faults, seed, upsets=True, report=lambda tally: None):
    """Until at least `jobs` have run and `faults` have struck. The seed decides all but the timing."""
    total, triggerers, over = Tally(), threading.Lock(), threading.Event()

    def play(index):
        scene = Scene(airflow, slurm, folder)
        try:
            return Trial(scene, seed, index, triggerers).play()
        finally:
            scene.close()

    def upset():
        random, tally = Random(seed), Tally()
        for kind in itertools.cycle(random.sample(_UPSETS, len(_UPSETS))):
            if not upsets or over.wait(random.uniform(*_BETWEEN_UPSETS)):
                return tally
            with triggerers:
                _upset(kind, airflow, slurm)
            tally.faults[kind] += 1
        return tally

    with concurrent.futures.ThreadPoolExecutor(1) as aside, concurrent.futures.ThreadPoolExecutor(_AT_ONCE) as pool:
        upsetting, indexes = aside.submit(upset), itertools.count()
        try:
            # A trial has three faults or four.
            while (count := max(-((total.jobs - jobs) // JOBS), -((total.faults.total() - faults) // 3))) > 0:
                for trial in concurrent.futures.as_completed([pool.submit(play, next(indexes)) for _ in range(count)]):
                    total.add(trial.result())
                    report(total)
                if total.wrong_verdicts:
                    break
        finally:
            over.set()
            pool.shutdown(cancel_futures=True)
        total.add(upsetting.result())
    return total


def _upset(kind, airflow, slurm):
    if kind == "controller down":
        # Slurm loses a launch that is under way when its controller stops, and takes minutes to requeue that job.
        slurm.run("scontrol", "update", "PartitionName=batch", "State=DOWN")
        time.sleep(2)
        slurm.stop_controller()
        time.sleep(5)
        slurm.start_controller()
        slurm.run("scontrol", "update", "PartitionName=batch", "State=UP")
        return
    old = airflow.triggerers[0]
    {"triggerer restarted": old.stop, "triggerer killed": old.kill}.get(kind, old.pause)()
    airflow.start_triggerer()
    if "stalled" in kind:
        time.sleep(HANDOVER_SECONDS)
        old.resume()
        time.sleep(5)
        old.stop()
