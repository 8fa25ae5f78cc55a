"""Decides when a fault strikes, and keeps the story's log."""

import random
from collections import Counter

from tests.engine.simulation.clock import now


class Dice(random.Random):
    """It is also the engine's log."""

    def __init__(self, seed):
        super().__init__(seed)
        self.faults, self.lines = Counter(), []
        #: How much more often than usual faults strike. At 0, payloads succeed too.
        self.storm = self.choice([0.3, 1, 2, 3])

    def strikes(self, fault, probability):
        if self.random() >= probability * self.storm:
            return False
        self.faults[fault] += 1
        self.info("FAULT: %s", fault)
        return True

    def info(self, message, *args):
        self.lines.append(f"{now():9.2f} {message % args}")

    warning = info
