import pytest

from tests.chaos.audit import duplicates, parse_runs, too_early, wrong_file, wrong_verdict


@pytest.mark.parametrize(
    ("lines", "clears", "count"),
    [
        ("start 1 1 /a;end 1 4;start 2 1 /a;end 2 0", 0, 0),
        ("start 1 1 /a;start 2 1 /b;end 2 0", 1, 0),
        ("start 1 1 /a;end 1 0;start 2 1 /a", 0, 1),
        ("start 1 1 /a;start 2 1 /a", 0, 1),
        ("start 1 1 /a;start 2 0 /b", 1, 1),
        ("start 1 1 /a;end 1 0;start 2 1 /b", 0, 1),
    ],
    ids=["retry", "clear", "after success", "after a healthy run was killed", "overlap", "afresh with no clear"],
)
def test_duplicates(lines, clears, count):
    assert len(list(duplicates("j", parse_runs(lines.replace(";", "\n")), clears))) == count


def test_a_child_needs_a_success_of_its_parent_before_it_and_in_its_stage():
    parent = parse_runs("start 1 1 /a\nend 1 4\nstart 3 1 /a\nend 3 0")
    children = parse_runs("start 2 1 /a\nstart 4 1 /a\nstart 5 1 /b")
    assert [len(list(too_early("j", [child], parent))) for child in children] == [1, 0, 1]


def test_only_the_last_runs_own_ending_is_a_true_verdict():
    runs = parse_runs("start 1 1 /a\nend 1 4\nstart 2 1 /a\nend 2 0")
    status = {"name": "j", "status": "completed", "return_code": 0, "objectives": 2}
    assert wrong_verdict(status, runs) is None
    assert wrong_verdict(status, runs[:1])
    assert wrong_verdict(status, None)
    assert wrong_verdict({**status, "objectives": 1}, runs)
    assert wrong_verdict({**status, "status": "failed", "return_code": 4}, runs)


def test_a_file_must_be_there_and_be_made_from_the_last_runs(tmp_path):
    line, file = [parse_runs("start 1 1 /a\nstart 2 1 /a"), parse_runs("start 3 1 /a")], tmp_path / "j"
    assert wrong_file(file, line)
    file.write_text("1\n3\n")
    assert wrong_file(file, line)
    file.write_text("2\n3\n")
    assert not wrong_file(file, line)
