"""A job's inputs are its own, and arrive as they were."""

import os
from pathlib import Path

import pytest

from airflow_hpc_provider._core.model import links
from airflow_hpc_provider.exceptions import InvalidStage
from tests.files.trees import read, said, write

KIND = "if [ -L {0} ]; then echo link $(stat -Lc %A {0}); else echo copy $(stat -c %A {0}); fi".format


@pytest.fixture
def small_limits(monkeypatch):
    """100 kB each and 250 kB in all; 5 files each and 12 in all."""
    for name, value in {"LINK_FROM": 100_000, "COPIES_UP_TO": 250_000, "FILES_FROM": 5, "MANY_FILES": 12}.items():
        monkeypatch.setattr(links, name, value)


def test_a_child_cannot_change_its_parents_files(run):
    make = "mkdir case; echo 1 > case/v; ln -s v case/near; ln -s $PWD/case/v case/far; truncate -s 20M big"
    inputs = [{"job": "p", "source": "case"}, {"job": "p", "source": "big"}]
    jobs = run(
        p={"command": make, "outputs": ["case/v", "big"]},
        writer={"command": "echo 2 > case/near; echo 3 > case/far; echo 4 > big; cat case/v big", "inputs": inputs},
        reader={"command": "cat case/v case/far; wc -c < big", "inputs": inputs, "after": "writer"},
    )

    assert said(jobs) == {"p": "", "writer": "2\n4", "reader": f"1\n1\n{20 * 2**20}"}
    assert jobs["p"].outputs["case/v"] == "1\n"


def test_modes_times_and_empty_folders_arrive(run, tmp_path):
    write(tmp_path, {"data/a.bam": "x" * 70_000, "data/a.bai": "i", "lone": "x" * 70_000})
    (tmp_path / "data/empty").mkdir(mode=0o750)
    for name, mode, second in (
        ("data/a.bam", 0o600, 1),
        ("data/a.bai", 0o750, 2),
        ("lone", 0o640, 3),
        ("data/empty", 0o750, 4),
    ):
        (tmp_path / name).chmod(mode)
        os.utime(tmp_path / name, ns=(0, (1_500_000_000 + second) * 10**9 + 5))
    show = "stat -c '%n %a %.9Y' data/* lone"
    taken = [{"job": "first", "source": name} for name in ("data", "lone")]

    jobs = run(first={"command": show, "inputs": ["data", "lone"]}, second={"command": show, "inputs": taken})

    assert said(jobs) == dict.fromkeys(
        jobs,
        "data/a.bai 750 1500000002.000000005\ndata/a.bam 600 1500000001.000000005\n"
        "data/empty 750 1500000004.000000005\nlone 640 1500000003.000000005",
    )


@pytest.mark.parametrize("origin", ["upload", "parent"])
def test_only_what_is_large_for_all_its_takers_is_linked(run, tmp_path, small_limits, origin):
    files = {"twice": "x" * 110_000, "thrice": "y" * 110_000, "mixed/big": "z" * 110_000, "mixed/small": "s"}
    write(
        tmp_path / "in", files | {f"many/{number}": "m" for number in range(5)} | {"asked": "a", "own": "o" * 300_000}
    )
    modes = {"asked": {"mode": "link"}, "own": {"mode": "copy"}}

    def job(*names):
        source = {"upload": lambda name: {"source": f"in/{name}"}, "parent": lambda name: {"job": "p", "source": name}}
        shown = ("twice", "thrice", "mixed", "mixed/big", "mixed/small", "many", "asked", "own")
        return {
            "command": "; ".join(KIND(path) for path in shown if path.partition("/")[0] in names),
            "inputs": [source[origin](name) | modes.get(name, {}) for name in names],
        }

    all_take = ("thrice", "mixed", "many")
    jobs = run(
        p={"command": f"cp -R {tmp_path}/in/* ."},
        a=job("twice", *all_take, "asked", "own"),
        b=job("twice", *all_take),
        c=job(*all_take),
    )

    assert said(jobs)["a"].splitlines() == [
        *("copy -rw-r--r--", "link -r--r--r--"),
        *("copy drwxr-xr-x", "link -r--r--r--", "copy -rw-r--r--", "link dr-xr-xr-x"),
        *("link -r--r--r--", "copy -rw-r--r--"),
    ]
    assert said(jobs)["c"] in said(jobs)["a"]


@pytest.mark.parametrize("source", ["ref/a", "ref"])
@pytest.mark.parametrize("origin", ["upload", "parent"])
def test_a_link_whose_target_is_changed_fails_its_holders_and_is_not_given_again(run, tmp_path, trace, origin, source):
    write(tmp_path, {"ref/a": "good"})
    given = {"source": source, "path": source, "mode": "link"} | ({"job": "p"} if origin == "parent" else {})
    wait = f"until [ -e {trace.here}/{{}} ]; do sleep 0.05; done".format

    jobs = run(
        p={"command": "mkdir ref; echo good > ref/a"},
        vandal={
            "command": f"{wait('held')}; chmod u+w ref/a; echo bad > ref/a; touch {trace.here}/done",
            "inputs": given,
        },
        holder={"command": f"touch {trace.here}/held; {wait('done')}; cat ref/a", "inputs": given},
        pause={"command": wait("done")},
        later={"command": f"{trace.count}; cat ref/a", "inputs": given, "after": "pause"},
        child={"command": trace.count, "after": "holder"},
    )

    assert said(jobs) == {"p": "", "pause": "", "child": "upstream_failed"} | dict.fromkeys(
        ["vandal", "holder", "later"], "changed_input"
    )
    assert source in jobs["holder"].message
    assert trace.runs() == []


def test_a_job_that_fails_with_a_link_is_told_of_it(run, tmp_path):
    write(tmp_path, {"ref": "x"})
    inputs = [{"source": "ref", "path": path, "mode": "link"} for path in ("one", "two")]
    (job,) = run(a={"command": "echo two: Permission denied >&2; exit 3", "inputs": inputs}).values()
    assert job.message.startswith("exited with code 3; it had read-only links as inputs ('two', 'one'); ")
    assert '"mode": "copy"' in job.message


def test_a_folder_that_a_job_says_it_writes_in_is_copied(run, tmp_path, small_limits):
    write(tmp_path, {f"case/{number}": "m" for number in range(13)})
    jobs = run(
        writes={"command": f"{KIND('case')}; echo 1 > case/out", "inputs": "case", "outputs": "case/out"},
        adds={"command": "cat case/0 case/more", "inputs": ["case", {"text": "t", "path": "case/more"}]},
    )
    assert said(jobs) == {"writes": "copy drwxr-xr-x", "adds": "mt"}


def test_a_glob_of_a_parents_files_is_expanded(run):
    listing = "find . -type f | sort | xargs"
    jobs = run(
        p={"command": "mkdir -p out/deep; touch a.bam b.bam 'c[1].txt' out/d.vcf out/deep/e.vcf"},
        flat={"command": listing, "inputs": {"job": "p", "source": "*.bam"}},
        deep={"command": listing, "inputs": {"job": "p", "source": "out/**/*.vcf", "path": "in"}},
        literal={"command": listing, "inputs": {"job": "p", "source": "c[1].txt", "path": "c"}},
        none={"command": listing, "inputs": {"job": "p", "source": "*.cram"}},
    )
    assert said(jobs) == {
        "p": "",
        "flat": "./a.bam ./b.bam",
        "deep": "./in/d.vcf ./in/deep/e.vcf",
        "literal": "./c",
        "none": "exit_code",
    }
    assert jobs["none"].message.endswith("*.cram is not there")


def test_a_retry_finds_its_inputs_as_it_left_them(run):
    command = 'echo more >> in; echo more >> made; [ "$HPC_ATTEMPT" = 2 ]; cat in made | xargs'
    inputs = [{"text": "in\n", "path": "in"}, {"job": "p", "source": "made"}]
    jobs = run({"retry_max": 1}, p={"command": "echo made > made"}, a={"command": command, "inputs": inputs})
    assert said(jobs)["a"] == "in more more made more more"


def test_a_remote_input_is_a_plain_link_unless_a_copy_is_asked_for(run, tmp_path):
    write(tmp_path, {"data/a": "theirs"})
    remote = {"remote": str(tmp_path / "data")}
    jobs = run(
        link={"command": KIND("data"), "inputs": remote},
        copy={"command": "echo mine > data/a; cat data/a", "inputs": remote | {"mode": "copy"}},
    )
    assert said(jobs) == {"link": "link drwxr-xr-x", "copy": "mine"}
    assert read(tmp_path / "data") == {"a": "theirs"}
    with pytest.raises(InvalidStage, match="'data/b' would be written into"):
        run(a={"command": "true", "inputs": [remote, {"text": "b", "path": "data/b"}]})


def test_an_upload_is_untouched_by_a_job_that_changes_its_copy(run, tmp_path):
    with Path(tmp_path, "big").open("wb") as file:
        file.truncate(17 * 2**20)
    jobs = run(
        a={"command": "echo > big", "inputs": "big"}, b={"command": "wc -c < big", "inputs": "big", "after": "a"}
    )
    assert said(jobs) == {"a": "", "b": str(17 * 2**20)}
