"""What a function uses from its own module travels with it."""

import json
import subprocess
import sys

import pytest

from airflow_hpc_provider._core.sources.functions import ship
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.local import LocalHook
from tests.conftest import QUICK
from tests.sources.test_functions import oldest_python

POOL = """
import functools, multiprocessing as mp, airflow
from math import pow, tau
SCALE = int(airflow.__version__[0]) * 0 + 10

class Box:
    def __init__(self, value: "Unknown"):
        self.value = value

def prepare(value):
    global OFFSET
    OFFSET = value

@functools.lru_cache(None)
def square(x: list[int] | int):
    return pow(x, 2)

def helper(x):
    return Box(SCALE * square(x) + OFFSET)

def main(method):
    with mp.get_context(method).Pool(2, prepare, [1]) as pool:
        return [box.value for box in pool.map(helper, [1, 2])]
"""
STYLES = {
    "values": "T = {'a': (1,), 2: [float('inf'), b'x', None]}\nT['s'] = {'p', 'q'}\n"
    "def main(): return [T['a'], str(T[2]), sorted(T['s'])]",
    "counter": "CALLS = 4\ndef main():\n global CALLS\n CALLS += 1\n return CALLS",
    "submodule": "import xml.dom, xml.etree.ElementTree\ndef main(): return xml.etree.ElementTree.XML('<a/>').tag",
    "optional": "try:\n import absent as j\nexcept ImportError:\n import json as j\ndef main(): return j.dumps(1)",
    "object": "import re\nP = 'a+'\nWORD: re.Pattern = re.compile(P)\ndef main(s='baa'): return WORD.findall(s)",
    "logger": "import logging\nlog = logging.getLogger('x')\nlog.debug('parsed')\ndef main(): return log.name",
    "table": "def one(): return 1\nBY = {'one': one, 'two': lambda: 2}\ndef main(by=BY): return by['two']() + one()",
    "mutual": "def main(n=3): return n and odd(n)\ndef odd(n): return f'{n}{main(n - 1)}'",
    "in_dag": "from airflow.sdk import DAG\nwith DAG('d'):\n def two(): return 2\n def main(): return two()",
    "neighbours_value": "from neighbour import RATE\ndef main(): return RATE",
    "dataclass": "from __future__ import annotations\nimport dataclasses as d\nfrom typing import ClassVar\n"
    "@d.dataclass\nclass P:\n n: ClassVar[int] = 1\n x: int = 2\n next: P | Absent = None\n"
    "def main(): return d.asdict(P())",
}


@pytest.fixture
def hook(make_hook, tmp_path):
    return make_hook(LocalHook, {"conn_type": "local", "extra": {"work_dir": str(tmp_path / "work"), **QUICK}})


@pytest.fixture
def main_of(tmp_path, monkeypatch):
    (tmp_path / "neighbour.py").write_text("RATE = 3\ndef rate(): return RATE\n")
    monkeypatch.syspath_prepend(tmp_path)

    def load(text, name="dag"):
        (file := tmp_path / f"{name}.py").write_text(text + "\n")
        monkeypatch.setitem(sys.modules, "unusual_prefix_dag", module := type(sys)("unusual_prefix_dag"))
        module.__file__ = str(file)
        exec(compile(file.read_text(), file, "exec"), vars(module))
        return module.main

    yield load
    sys.modules.pop("neighbour", None)


def test_a_pool_of_any_kind_can_use_the_modules_helpers(hook, main_of):
    job = {"function": main_of(POOL), "python": oldest_python()}
    jobs = [{**job, "params": {"method": method}} for method in ("spawn", "forkserver", "fork")]
    result = hook.run_stage("pools", jobs, {"timeout_sec": 60})
    assert [job.objectives for job in result.job_statuses] == [[11, 41]] * 3, result.error_message


def test_a_function_returns_on_the_node_what_it_does_in_its_module(hook, main_of):
    functions = {name: main_of(text, name) for name, text in STYLES.items()}
    result = hook.run_stage("styles", [{"name": name, "function": each} for name, each in functions.items()])
    assert result.success, result.error_message
    expected = {name: json.loads(json.dumps(each())) for name, each in functions.items()}
    assert {job.name: job.objectives for job in result.job_statuses} == expected


def test_a_neighbouring_module_comes_with_source_dir(hook, main_of, tmp_path):
    main = main_of("from neighbour import rate\ndef main(): return rate()")
    (job,) = hook.run_stage("beside", [{"function": main, "source_dir": str(tmp_path)}]).job_statuses
    assert job.objectives == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("from airflow.sdk import Variable as X", "comes from airflow.sdk"),
        ("from neighbour import rate as X", "comes from neighbour"),
        ("X = object()\nX = object()", "is not made by one"),
        ("for X in [object()]: pass", "is not made by one"),
        ("X = bytearray(2)\nX[0] = 1", "is changed after it is made, in line 2"),
        ("X = []\ndef note(f): X.append(f)\n@note\ndef a(): pass", "is changed after it is made, in line 2"),
        ("import functools\n@functools.singledispatch\ndef X(a): pass\n@X.register\ndef _(a: int): pass", "line 4"),
        ("X = 'x' * 2**21", "is over 1 MiB"),
        ("import pathlib\nX = pathlib.Path(__file__)", "__file__ .* the file that stays here"),
        ("", "is not defined"),
    ],
)
def test_what_cannot_travel_is_refused_with_the_remedy(hook, main_of, tmp_path, text, message):
    main = main_of(f"{text}\ndef helper(): return X\ndef main(): return helper()")
    with pytest.raises(InvalidStage, match=rf"main\(\) needs .*{message}.*through params"):
        hook.run_stage("refused", [{"function": main}])
    assert not (tmp_path / "work").exists()


def test_every_process_sends_the_same_text(tmp_path):
    """Or else each try would take the job for a changed one."""
    (file := tmp_path / "dag.py").write_text(
        f"import os, re\nfrom {ship.__module__} import ship\nA, B = set('abcdefgh'), 2\n"
        "def main(): return A, B, os, re\nprint(ship(main, None))\n"
    )
    assert len({subprocess.check_output([sys.executable, file], env={"PYTHONHASHSEED": seed}) for seed in "12"}) == 1
