"""A node's CPUs, memory and GPUs, and the parts of them that jobs have."""

import glob
import os
from typing import Any, Dict, List, Mapping, NamedTuple

ROCR = "ROCR_VISIBLE_DEVICES"
# On AMD's GPUs, these count within those that ROCR leaves visible.
WITHIN_ROCR = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
GPU_VARIABLES = (*WITHIN_ROCR, ROCR, "ZE_AFFINITY_MASK")


class Need(NamedTuple):
    cpus: int
    memory: int
    gpus: int


class Share(NamedTuple):
    need: Need
    #: By their position among the allocation's on this node.
    gpus: List[int]


class Pool:
    def __init__(self, settings: Dict[str, Any], variables: Mapping[str, str], devices: str = "/dev") -> None:
        self._cpus, self._memory, count = settings["cpus"], settings["memory"], settings["gpus"]
        given = {key: variables[key].split(",") for key in GPU_VARIABLES if count and variables.get(key)}
        self._names = given or ({WITHIN_ROCR[0]: list(map(str, range(count)))} if count else {})
        self._gpus = list(range(min([count, *map(len, self._names.values())])))
        # Slurm may set every maker's variable, whichever GPUs the node has.
        self._is_amd = ROCR in given and os.path.exists(devices + "/kfd") and not glob.glob(devices + "/nvidia[0-9]*")

    def room(self, need: Need, most: int) -> int:
        for free, each in zip((self._cpus, self._memory, len(self._gpus)), need):  # noqa: B905
            if each:
                most = min(most, free // each)
        return most

    def take(self, need: Need) -> Share:
        self._cpus, self._memory = self._cpus - need.cpus, self._memory - need.memory
        self._gpus.sort()
        return Share(need, [self._gpus.pop(0) for _ in range(need.gpus)])

    def take_exactly(self, share: Share) -> bool:
        if not self.room(share.need, 1) or not set(share.gpus) <= set(self._gpus):
            return False
        self._cpus, self._memory = self._cpus - share.need.cpus, self._memory - share.need.memory
        self._gpus = [each for each in self._gpus if each not in share.gpus]
        return True

    def give(self, share: Share) -> None:
        self._cpus, self._memory = self._cpus + share.need.cpus, self._memory + share.need.memory
        self._gpus += share.gpus

    def gpu_variables(self, share: Share) -> Dict[str, str]:
        return {
            key: ",".join(
                str(n) if self._is_amd and key in WITHIN_ROCR else names[at] for n, at in enumerate(share.gpus)
            )
            for key, names in self._names.items()
        }
