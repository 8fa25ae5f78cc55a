"""The folders that a scheduler names to its job. Scripts take them for their own, so a packed job gets its own."""

import os
import re
from typing import Dict, List, Mapping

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
