"""Downloads wheels on the worker, for the Python of a cluster that reaches no index."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from airflow_hpc_provider._core.transports.local import clean_environment, run_program

_LONGEST = 3600
_PASSED_ON = re.compile(r"PIP_.*|(?i:\w+_proxy)|SSL_CERT_\w+|\w+_CA_BUNDLE|NETRC|XDG_\w+|PYTHONPATH")
_AS_FOR_PIP = {
    "UV_INDEX_URL": "PIP_INDEX_URL",
    "UV_DEFAULT_INDEX": "PIP_INDEX_URL",
    "UV_EXTRA_INDEX_URL": "PIP_EXTRA_INDEX_URL",
}
_OLD_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
# Whichever Python it downloads for, pip judges markers such as python_version < "3.11" by its own, and has no option.
_PIP = """
import json, runpy, sys
from pip._vendor.packaging import markers
theirs = {**markers.default_environment(), **json.loads(sys.argv.pop(1))}
markers.default_environment = theirs.copy
runpy.run_module("pip", run_name="__main__")
"""


class NoWheels(Exception):
    """With pip's words, which may hold a password."""


async def download(
    folder: Path, recipe: Mapping[str, Any], python: Mapping[str, Any], variables: Mapping[str, str]
) -> Path:
    """Gives the wheels' folder. ``python`` is from ``build_environment.sh``, and ``variables`` are the job's."""
    text = recipe["requirements"]
    for name, source in recipe["files"].items():
        text = text.replace(f"./files/{name}", source if "://" in source else Path(source).as_uri())
    (folder / "requirements.txt").write_text(text)
    (folder / "constraints.txt").write_text(recipe["constraints"])
    env = clean_environment() | {name: value for name, value in os.environ.items() if _PASSED_ON.fullmatch(name)}
    # The job's proxy and certificates are the cluster's.
    env |= {_AS_FOR_PIP.get(n, n): value for n, value in variables.items() if "INDEX" in n or f"${{{n}}}" in text}
    markers = python["markers"]
    command = [
        *(sys.executable, "-c", _PIP, json.dumps(markers), "download", "--no-input", "--disable-pip-version-check"),
        *("--quiet", "--only-binary=:all:", f"--dest={folder}/wheels", f"--abi={python['abi']}"),
        f"--python-version={markers['python_full_version'].rstrip('+')}",
        f"--implementation={python['abi'][:2]}",
        *(f"--platform={each}" for each in _platforms(python)),
    ]
    lists = [f"--requirement={folder}/requirements.txt", f"--constraint={folder}/constraints.txt"]
    for arguments in [lists] if python["has_installer"] else [lists, [f"--dest={folder}/wheels/pip", "pip"]]:
        try:
            code, said = await run_program([*command, *arguments], env, _LONGEST)
        except TimeoutError:
            raise NoWheels(f"pip had not finished after {_LONGEST} s") from None
        if code:
            raise NoWheels(said)
    return folder / "wheels"


def _platforms(python: Mapping[str, Any]) -> Iterator[str]:
    machine = python["markers"]["platform_machine"]
    if glibc := re.match(r"glibc 2\.(\d+)", python["libc"]):
        for minor in range(int(glibc[1]), 4, -1):
            yield f"manylinux_2_{minor}_{machine}"
            yield from [f"{_OLD_NAMES[minor]}_{machine}"] if minor in _OLD_NAMES else []
    elif python["platform"].startswith("linux"):
        yield from (f"musllinux_1_{minor}_{machine}" for minor in (2, 1))
    yield re.sub("[-.]", "_", python["platform"])
