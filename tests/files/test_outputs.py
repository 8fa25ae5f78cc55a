"""An output is what this job wrote."""

from pathlib import Path

from tests.files.trees import write


def test_yesterdays_file_is_not_todays_output(run, tmp_path):
    write(tmp_path / "d", {"e.json": "1", "f.json": "1", "made": "old", "a.log": "old", "b.log": "old", "c.log": "old"})
    here = {"working_dir": str(tmp_path / "d")}

    jobs = run(
        silent={"command": "true", "outputs": "e.json", **here},
        same={"command": "printf 1 > f.json", "outputs": "f.json", **here},
        some={"command": "printf new > c.log; printf new > d.log", "outputs": "*.log", **here},
        make={"command": "true", "outputs": {"path": "made", "allow_existing": True}, **here},
    )

    assert {name: (job.reason, job.outputs) for name, job in jobs.items()} == {
        "silent": ("missing_output", {}),
        "same": (None, {"f.json": "1"}),
        "some": (None, {"c.log": "new", "d.log": "new"}),
        "make": (None, {"made": "old"}),
    }
    assert "allow_existing" in jobs["silent"].message
    assert jobs["some"].message.startswith("2 file(s) matching '*.log' were there before it")


def test_an_input_is_an_output_only_once_the_job_has_written_it(run, tmp_path):
    inputs = [{"text": "in", "path": "a.txt"}, {"text": "in", "path": "b.txt"}]
    write(tmp_path / "d", {"old.txt": "old"})

    jobs = run(
        glob={"command": "printf ab > b.txt; printf c > c.txt", "inputs": inputs, "outputs": "*.txt"},
        named={"command": "true", "inputs": inputs, "outputs": "a.txt"},
        moved={"command": "mv a.txt z", "inputs": inputs, "outputs": "z"},
        passed={"command": "true", "inputs": inputs, "outputs": {"path": "a.txt", "allow_existing": True}},
        make={
            "command": "true",
            "inputs": inputs,
            "outputs": {"path": "*.txt", "allow_existing": True},
            "working_dir": str(tmp_path / "d"),
        },
    )

    assert {name: job.reason or job.outputs for name, job in jobs.items()} == {
        "glob": {"b.txt": "ab", "c.txt": "c"},
        "named": "missing_output",
        "moved": {"z": "in"},
        "passed": {"a.txt": "in"},
        "make": {"old.txt": "old"},
    }
    assert jobs["glob"].message is None
    assert "'a.txt' is an input" in jobs["named"].message


def test_what_an_earlier_slice_or_attempt_wrote_counts(run, tmp_path):
    write(tmp_path / "d", {"0.out": "old"})
    command = 'printf new > "$HPC_ATTEMPT.out"; [ "$HPC_ATTEMPT" != 1 ] || exit 85; [ "$HPC_ATTEMPT" = 3 ]'
    job = {"command": command, "outputs": "*.out", "working_dir": str(tmp_path / "d")}

    jobs = run({"continue_on": 85, "retry_max": 1}, a=job)

    assert jobs["a"].outputs == dict.fromkeys(["1.out", "2.out", "3.out"], "new")


def test_a_link_in_a_circle_is_listed_once(run):
    jobs = run(a={"command": "mkdir out; echo 1 > out/a; ln -s . out/latest", "outputs": "out"})
    assert jobs["a"].outputs == {"out/a": "1\n"}


def test_cleanup_keeps_a_file_that_a_result_reaches_through_a_link(run, tmp_path):
    (tmp_path / "ref").write_bytes(b"\0data")
    job = {"command": "mv ref out", "inputs": {"source": "ref", "mode": "link"}, "outputs": "out"}

    jobs = run({"cleanup": "on_success"}, a=job | {"working_dir": str(tmp_path / "d")})

    assert Path(jobs["a"].outputs["out"]["location"]).read_bytes() == b"\0data"


def test_cleanup_leaves_a_result_in_a_working_dir_where_it_is(run, tmp_path):
    job = {"command": r"printf '\0data' > out", "outputs": "out", "working_dir": str(tmp_path / "d")}

    jobs = run({"cleanup": "on_success"}, a=job)

    assert jobs["a"].outputs == {"out": {"location": str(tmp_path / "d/out"), "size": 5}}
    assert not list((tmp_path / "w").glob("s-*"))
