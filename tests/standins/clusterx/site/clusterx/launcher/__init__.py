from clusterx.config import _PLATFORM, _SECTION, CLUSTER
from clusterx.launcher import _backends

_BRAINPP = "brainpp" if CLUSTER in ("aliyun", "volc", "ssp") else CLUSTER
_MISSING = "Traceback (most recent call last):\nModuleNotFoundError: No module named '{}_sdk'\n"


def _entry(name, cluster, params):
    if name == CLUSTER and _PLATFORM["installed"]:
        return {"type": cluster, "params": params, "partition": [_SECTION["partition"]], "traceback": None}
    return {"type": None, "params": None, "partition": None, "traceback": _MISSING.format(name)}


CLUSTER_MAPPING = {
    "aliyun": _entry("aliyun", _backends.Aliyun, _backends.AliyunParams),
    "volc": _entry("volc", _backends.Volc, _backends.VolcParams),
    "ssp": _entry("ssp", _backends.Ssp, _backends.Params),
    _BRAINPP: _entry(_BRAINPP, _backends.Brainpp, _backends.Params),
}
