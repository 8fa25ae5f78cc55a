"""`serializer="pickle"`, through hooks. `tests/decorators/test_batch.py` has Airflow's part."""

import dataclasses
import enum
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.contract.suite import FAST
from tests.rigs import apptainer
from tests.rigs.link import Link


class Unit(enum.Enum):
    METRE = 1


@dataclasses.dataclass
class Model:
    slope: float
    unit: Unit = Unit.METRE

    def predict(self, x):
        return self.slope * x


def table():
    return pd.DataFrame({"x": [1.5, 2.5]}, index=pd.Index(["a", "b"], name="sample"))


def fitted():
    return Model(2.0)


def array(megabytes):
    return np.arange(megabytes * 2**17, dtype="f8")


def same(value):
    return value


def described(value):
    return repr(value)


def predicted(models):
    return [each.predict(3) for each in models["all"]]


def is_model(value):
    return isinstance(value, Model) and value.unit is Unit.METRE


def summed(value):
    return float(value.sum())


def unpicklable():
    return lambda: 1


@pytest.fixture
def hook(make_hook, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return make_hook(
        LocalHook, {"conn_type": "local", "extra": {**QUICK, "grace_period": 1, "cpus": 2, "work_dir": "w"}}
    )


def call(function, serializer="pickle", job=(), **params):
    return {"function": function, "params": params, "serializer": serializer, "python": sys.executable, **dict(job)}


def values(hook, *jobs, **policy):
    result = hook.run_stage("s", jobs, FAST | policy)
    assert result.success, result.error_message
    return [job.objectives for job in result.job_statuses]


@pytest.mark.parametrize("pack", [None, {"cpus": 2}])
def test_objects_pass_exactly_from_stage_to_stage_also_after_cleanup(hook, pack, tmp_path):
    policy = {"pack": pack, "cleanup": "on_success"}
    frame, model, large, nothing = values(
        hook, call(table), call(fitted), call(array, megabytes=2), call(same, value=None), **policy
    )
    place = Path(frame.pop("location"))
    assert frame == {
        "serializer": "pickle",
        "type": "pandas.DataFrame",
        "size": place.stat().st_size,
        "conn_id": hook.conn_id,
    }
    assert (model["type"], nothing, (place.parents[2] / "jobs").exists()) == ("Model", None, False)
    frame["location"] = str(place)

    odd = {1: (2, b"3"), frozenset("ab"): {"c"}, None: float("inf")}
    own = {"working_dir": tmp_path / "mine"}
    *got, handed_on = values(
        hook,
        call(described, "json", value=frame),
        call(predicted, "json", own, models={"all": [model, model]}),
        call(is_model, "json", own, value=model),
        call(summed, "json", {"scratch": True}, value=large),
        call(is_model, value=Model(1)),
        call(same, value=[odd, table(), np.ones(2**18), Model(3).predict]),
        call(same, value=(model, Model(5))),
        **policy,
    )
    assert got[:4] == [repr(table()), [6, 6], True, array(2).sum()]
    assert pickle.loads(Path(got[4]["location"]).read_bytes()) is True
    assert list((tmp_path / "mine").iterdir()) == []

    def parts(value):
        return [
            value[0] == {1: (2, b"3"), frozenset("ab"): {"c"}, None: float("inf")},
            repr(value[1]),
            value[2].sum(),
            value[3](1),
        ]

    last = call(parts, "json", value=got[5]), call(predicted, "json", models={"all": handed_on})
    assert values(hook, *last, **policy) == [[True, repr(table()), 2**18, 3], [6, 15]]


def test_a_value_crosses_to_another_connection_and_stays_put_within_one(hook, slurm, make_hook):
    with Link(slurm.sshd.port) as link:
        there = make_hook(SlurmHook, {**slurm.connection(**QUICK), "port": link.port})
        (large,) = values(there, call(array, megabytes=20), cleanup="on_success")
        assert values(there, call(summed, "json", value=large)) == [array(20).sum()]
        assert sum(link.sent.values()) < 2**20
        assert values(hook, *[call(summed, "json", value=large)] * 2) == [array(20).sum()] * 2
        assert 20 * 2**20 < link.sent["down"] < 22 * 2**20


def test_a_value_that_json_cannot_hold_is_kept_and_the_message_says_where(hook):
    jobs = [call(table, "json"), call(array, "json", megabytes=1), call(unpicklable, "json"), call(unpicklable)]
    result = hook.run_stage("s", jobs, FAST)
    assert [job.reason for job in result.job_statuses] == ["bad_output"] * 4
    frame, numbers, lost, refused = (job.message for job in result.job_statuses)
    assert all('serializer="pickle"' in each for each in (frame, numbers, lost))
    kept = [
        pickle.loads(Path(re.search(r"kept, as a pickle, in (\S+)\. ", each)[1]).read_bytes())
        for each in (frame, numbers)
    ]
    assert (kept[0].equals(table()), np.array_equal(kept[1], array(1))) == (True, True)
    assert ("too large for XCom" in numbers, "is kept" in lost, "cannot be pickled" in refused) == (True, False, True)


def test_a_value_that_is_gone_changed_or_needs_a_missing_package_says_so(hook, tmp_path):
    large = call(same, value=table().assign(x=[bytes(2**20), b""]))
    frame, changed, gone = values(hook, large, call(same, value="abc"), call(same, value="gone"))
    Path(gone["location"]).unlink()
    with pytest.raises(InvalidStage, match=r"pickled str among the arguments is not at .* purged"):
        values(hook, call(same, value=[gone]))

    Path(changed["location"]).chmod(0o600)
    Path(changed["location"]).write_bytes(Path(changed["location"]).read_bytes().replace(b"abc", b"xyz"))
    bare = tmp_path / "bare"
    bare.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    bare.chmod(0o755)
    result = hook.run_stage("s", [call(same, job={"python": bare}, value=frame), call(same, value=changed)], FAST)
    lacking, altered = (job.stderr for job in result.job_statuses)
    assert "argument 'value' holds a pandas.DataFrame, which needs the module pandas" in lacking
    assert ("has been changed since it was written" in altered, "link" in result.error_message) == (True, False)


def test_a_job_whose_value_has_been_purged_is_not_reused(hook):
    def run():
        (job,) = hook.run_stage("s", [call(fitted)], FAST, reuse_completed="any_task").job_statuses
        return job.objectives["location"]

    first = run()
    assert run() == first
    Path(first).unlink()
    assert Path(run()).exists()


def test_only_what_this_accounts_stages_wrote_is_unpickled(hook, tmp_path):
    (real,) = values(hook, call(same, value=1))
    root = Path(real["location"]).parents[2]
    shutil.copytree(root, tmp_path / "elsewhere" / root.name, symlinks=True)
    inside = root / "jobs/0/work" / root.name
    shutil.copytree(tmp_path / "elsewhere" / root.name, inside, symlinks=True)
    (tmp_path / "plain.pickle").write_bytes(Path(real["location"]).read_bytes())
    for place in (tmp_path / "elsewhere" / root.name, inside, tmp_path / "plain.pickle"):
        location = real["location"].replace(str(root), str(place)) if place.is_dir() else str(place)
        with pytest.raises(InvalidStage, match="only values that this account's stages have written"):
            values(hook, call(same, value=real | {"location": location}))
    # Data that merely looks like what the worker sends stays data.
    lookalike = {"serializer": "pickle", "type": "int", "base64": "gARLAS4="}
    assert values(hook, call(described, "json", value=[lookalike, real])) == [repr([lookalike, 1])]


def test_an_argument_that_cannot_be_pickled_is_refused_and_others_are_the_same_in_each_process(hook):
    with pytest.raises(InvalidStage, match="argument 'value' of job 'job_0' cannot be pickled"):
        values(hook, call(same, value=[sys.stdout]))
    with pytest.raises(InvalidStage, match='serializer="pickle"'):
        values(hook, call(same, "json", value={1: 2}))
    program = "from airflow_hpc_provider._core.sources.arguments import pickled; print(pickled([set('abcdef')], None))"
    said = {
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": n}) for n in "12"
    }
    assert len(said) == 1


def contained(value):
    return (
        int(Path("/in-container").exists()),
        sys.version_info[:2],
        len(value["bytes"]),
        type(value["model"]).__name__,
    )


class Plain:
    pass


def made():
    return {"bytes": bytes(2**21), "model": Plain()}


@pytest.mark.parametrize("pack", [None, {"cpus": 2}])
def test_values_pass_into_and_out_of_a_container_with_python_3_6(slurm, make_hook, tmp_path, pack):
    hook = make_hook(SlurmHook, slurm.connection(login_setup=f"PATH={apptainer.BIN}:$PATH", **QUICK))
    old = (Path(__file__).parents[2] / ".venv-python").resolve()
    job = {
        "python": old / "bin/python",
        "env": {**apptainer.ENV, "APPTAINER_BIND": str(old)},
        "resources": {"image": apptainer.tiny_image(tmp_path, (*apptainer.PROGRAMS, str(old / "bin/python")))},
    }
    (value,) = values(hook, call(made), pack=pack)
    (seen,) = values(hook, call(contained, job=job, value=value), pack=pack)
    assert values(hook, call(described, "json", value=seen), pack=pack) == ["(1, (3, 6), 2097152, 'Plain')"]
