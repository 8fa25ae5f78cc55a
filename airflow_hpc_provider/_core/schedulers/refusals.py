"""What a failed submission means. An error that is not recognised is looked up by token, and sent again."""

import enum
import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from airflow_hpc_provider._core.model.site import Settings, shown


class Refusal(enum.Enum):
    FINAL = enum.auto()
    FULL = enum.auto()
    #: A cap on this user's jobs alone. If it is met while the user has none, it can never clear.
    OWN_CAP = enum.auto()
    #: A smaller array may be taken.
    ARRAY_SIZE = enum.auto()
    #: A job may have been made all the same.
    UNCLEAR = enum.auto()


#: Regular expressions. The first that is found in the error decides.
RefusalTable = Mapping[str | re.Pattern[str], Refusal]


def meaning_of(said: str, table: RefusalTable) -> Refusal:
    return next((meaning for pattern, meaning in table.items() if re.search(pattern, said)), Refusal.UNCLEAR)


class RefusalSettings(Settings):
    """For a scheduler whose errors are not documented."""

    # The engine gives up on a submission after eight sends.
    submit_tries: Annotated[int, Field(ge=1, le=8)] = shown(3, "Submit tries", "Sends after unclear errors, up to 8")
    queue_full_pattern: re.Pattern[str] | None = shown(
        None, "Queue full wording", "A regular expression: wait for room"
    )
    refusal_pattern: re.Pattern[str] | None = shown(None, "Refusal wording", "A regular expression: do not try again")

    def refusals(self, *, full: str, final: str) -> RefusalTable:
        """The site's own patterns come before the scheduler's usual words."""
        own = {self.queue_full_pattern: Refusal.FULL, self.refusal_pattern: Refusal.FINAL}
        return {
            **{pattern: meaning for pattern, meaning in own.items() if pattern},
            f"(?i){full}": Refusal.FULL,
            r"(?i)timed? ?out|connect|unavailable|not responding|please wait": Refusal.UNCLEAR,
            f"(?i){final}": Refusal.FINAL,
        }
