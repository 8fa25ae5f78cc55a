"""Where a scheduler gives each of its jobs a temporary folder, each packed job gets one within the allocation's.

Scripts count on that: they use fixed names there, and empty it. A folder that unpacked jobs share stays shared.
"""

import os
import re
from typing import Dict, Mapping

NAMES = ("TMPDIR", "TMP", "TEMP", "SLURM_TMPDIR", "PBS_JOBFS")
IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID", "JH_JOBID")


def of_allocation(variables: Mapping[str, str]) -> Dict[str, str]:
    """By the variable that names each. Schedulers name them after the job, but HTCondor after its own process."""
    numbers = {number for key in IDS for number in re.findall(r"^\d+", variables.get(key, ""))}
    condor = variables.get("_CONDOR_SCRATCH_DIR")
    return {
        key: folder
        for key, folder in variables.items()
        if key in NAMES and os.path.isdir(folder)
        if numbers.intersection(re.findall(r"\d+", folder)) or (condor and folder.startswith(condor))
    }
