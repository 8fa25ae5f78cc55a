"""The ways in which sites differ. Where a live site's behaviour is unconfirmed, each choice is here."""

from dataclasses import dataclass
from typing import Literal

from pydantic import ConfigDict, TypeAdapter


@dataclass
class Settings:
    __pydantic_config__ = ConfigDict(extra="forbid")

    # At "jedi" a task has its id, but PanDA does not know it yet.
    hold: Literal["idds", "jedi", "panda"] | None = None
    # The runner gives its self-test 30 s, which too many jobs starting together could overrun.
    slots: int = 16
    # "stomp" advertises a broker and stores no message; "stomp_copied" is a site whose receiver stores them.
    results: Literal["rest", "stomp", "stomp_copied"] = "rest"
    # False makes results late: they are stored, but users see none.
    messages_visible: bool = True
    # Older schemas may lack the constraint on a request's work names.
    unique_names: bool = True
    # What PanDA calls a task that iDDS calls SubFinished. A paused one can be resumed, and killed.
    subfinished_task: Literal["finished", "paused"] = "finished"
    kill_permitted: bool = True
    # The agents' own call to kill a task fails with some releases of panda-client.
    abort_kills: bool = True
    # The agents count an aborted task as neither finished nor failed, so its work never ends.
    aborted_status: Literal["Transforming", "Cancelled", "Failed"] = "Transforming"

    def change(self, **changes):
        vars(self).update(vars(TypeAdapter(Settings).validate_python(vars(self) | changes)))
