"""What the routes that read jobs are asked with."""

from typing import Annotated

from fastapi import Query

MOST_SLOTS = 200

Slot = Annotated[int, Query(ge=0, lt=2**32)]
#: Some jobs, as ``3,4,9``.
SlotList = Annotated[str, Query(pattern=rf"^[0-9]{{1,9}}(,[0-9]{{1,9}}){{0,{MOST_SLOTS - 1}}}$")]
#: The job's, only for the command that an error gives: finding it may take the cluster.
Name = Annotated[str, Query(max_length=400)]
Offset = Annotated[int | None, Query(ge=0, lt=2**60)]
