"""Reads a failed submission where the service's wording is not documented.

The wording only saves time. An error that is not recognised is an unknown outcome, which is looked up by token
and sent again a few times before it counts as a refusal.
"""

import re
from typing import Annotated

from pydantic import Field

from airflow_hpc_provider._core.model.faults import QueueFull
from airflow_hpc_provider._core.model.site import Settings
from airflow_hpc_provider.exceptions import HpcError, InvalidStage, OutcomeUnknown

_PASSING = re.compile(r"timed? ?out|connect|unavailable|not responding|please wait", re.IGNORECASE)


class Refusals(Settings):
    # The engine gives up on a submission after eight sends.
    submit_tries: Annotated[int, Field(ge=1, le=8)] = 3
    queue_full_pattern: re.Pattern[str] | None = None
    refusal_pattern: re.Pattern[str] | None = None

    def read(self, text: str, *, full: re.Pattern[str], final: re.Pattern[str]) -> HpcError:
        """The site's own patterns come before ``full`` and ``final``, which are the scheduler's usual words."""
        said = " ".join(text.split())[-600:]
        meanings = (
            (self.queue_full_pattern, QueueFull),
            (self.refusal_pattern, InvalidStage),
            (full, QueueFull),
            (_PASSING, OutcomeUnknown),
            (final, InvalidStage),
        )
        return next((kind for pattern, kind in meanings if pattern and pattern.search(text)), OutcomeUnknown)(said)
