"""The folders that a job has to itself without packing. Scripts count on that, so a packed job gets its own."""

import contextlib
import functools
import itertools
import os
import re
import shutil
from typing import Callable, Dict, List, Mapping

_SUBMITTED_FROM = ("SLURM_SUBMIT_DIR", "PBS_O_WORKDIR", "LS_SUBCWD", "SGE_O_WORKDIR", "JH_SUB_CWD")
_TEMPORARY = ("TMPDIR", "TMP", "TEMP", "SLURM_TMPDIR", "PBS_JOBFS", "_CONDOR_SCRATCH_DIR")
_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID", "JH_JOBID")


def submitted_from(variables: Mapping[str, str]) -> List[str]:
    """Those that say from where the allocation was submitted."""
    return [key for key in _SUBMITTED_FROM if key in variables]


def temporary(variables: Mapping[str, str]) -> Dict[str, str]:
    """Those that were made for the allocation, by their variables. One that unpacked jobs share stays shared."""
    # Schedulers name them after the job, but HTCondor after its own process.
    numbers = {number for key in _IDS for number in re.findall(r"^\d+", variables.get(key, ""))}
    condor = variables.get("_CONDOR_SCRATCH_DIR")
    return {
        key: folder
        for key, folder in variables.items()
        if key in _TEMPORARY and os.path.isdir(folder)
        if numbers.intersection(re.findall(r"\d+", folder)) or (condor and folder.startswith(condor))
    }


class SpareFolders:
    """For jobs' scripts, params and objectives. One that is left empty serves again, which spares making one."""

    def __init__(self, parent: str) -> None:
        self._names = ("%s/%d" % (parent, number) for number in itertools.count())
        self._empty: List[str] = []

    def take(self) -> str:
        """It may have yet to be made."""
        return self._empty.pop() if self._empty else next(self._names)

    def give_back(self, folder: str, later: Callable[[Callable[[], None]], None]) -> None:
        with contextlib.suppress(OSError):
            if os.listdir(folder):
                later(removal(folder))
            else:
                self._empty.append(folder)


def removal(folder: str) -> Callable[[], None]:
    return functools.partial(shutil.rmtree, folder, ignore_errors=True)
