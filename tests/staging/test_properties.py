"""The parsers that we wrote, on generated input. The seed is fixed, so every run sees the same."""

import contextlib
import csv
import io
import json
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from airflow_hpc_provider._core.model.slots import format_ranges, parse_ranges
from airflow_hpc_provider._core.model.units import parse_duration, parse_memory
from airflow_hpc_provider._core.schedulers.batch.directives import without
from airflow_hpc_provider._core.schedulers.gridengine import options as gridengine
from airflow_hpc_provider._core.schedulers.gridengine import replies as gridengine_replies
from airflow_hpc_provider._core.schedulers.htcondor import replies as htcondor_replies
from airflow_hpc_provider._core.schedulers.lsf import options as lsf
from airflow_hpc_provider._core.schedulers.lsf import replies as lsf_replies
from airflow_hpc_provider._core.schedulers.pbs import options as pbs
from airflow_hpc_provider._core.schedulers.pbs import replies as pbs_replies
from airflow_hpc_provider._core.schedulers.slurm import options as slurm
from airflow_hpc_provider._core.schedulers.slurm import replies as slurm_replies
from airflow_hpc_provider._core.schedulers.unischeduler import options as unischeduler
from airflow_hpc_provider._core.schedulers.unischeduler import replies as unischeduler_replies
from airflow_hpc_provider._core.sources.scripts import mended
from airflow_hpc_provider._core.staging import formats, records
from airflow_hpc_provider._core.staging.budget import MIB, Allowance, TooLarge, fitting
from airflow_hpc_provider._core.staging.text import Unusable
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.shell import join
from airflow_hpc_provider.exceptions import HpcError, InvalidStage

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)
WORD = st.text(st.characters(categories=["L", "N", "P", "S"]) | st.sampled_from(" \"'#\\$"), min_size=1, max_size=12)
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    SCALARS | TEXT, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(WORD, inner, max_size=4), max_leaves=8
)
RECORD = b"1 code=%d term=0 timeout=0 missing=0 restarts=0 parts=1 run=0 objectives=7 start=1,5 end=2.5\n"
RECORD += b"0m1,5s 0m0s\n1m0s 0m0s\n/w\0"
REPLIES = Path(__file__).parents[1] / "schedulers"


def pieces(*words):
    return st.lists(st.sampled_from(words) | TEXT, max_size=14).map("".join)


@st.composite
def damaged(draw, data):
    """With a few spans cut out or replaced."""
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        filler = draw(
            st.binary(max_size=4) | st.sampled_from([b"\n", b"|", b"-", b":", b",", b"\0", "²".encode(), b"x"])
        )
        data = data[:at] + filler + data[at + draw(st.sampled_from([0, 1, 5, 80, len(data)])) :]
    return data


def parse(text, format_):
    return formats.parse(text.encode(), format_, MIB).value


@seeded
@given(VALUES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.sampled_from([None, 1]))
def test_json_comes_back_as_it_was_written(value, encoding, indent):
    # The Fortran number sends the whole text through the respelling.
    text = f"[1.5D0, {json.dumps(value, ensure_ascii=False, indent=indent)}]"
    assert formats.parse(text.encode(encoding), "json", MIB).value == [1.5, value]


@seeded
@given(VALUES, st.booleans())
def test_yaml_comes_back_as_it_was_written(value, flow):
    assert parse(yaml.safe_dump(value, default_style='"', default_flow_style=flow), "yaml") == value


@seeded
@given(st.floats(-1e300, 1e300), st.sampled_from(["{!r}", "{:.17e}", "{:+.17E}"]), st.sampled_from(["json", "yaml"]))
def test_a_number_is_the_same_in_every_spelling(number, spelling, format_):
    assert parse(f"[{spelling.format(number).replace('E', 'D')}]", format_) == [number]


@seeded
@given(st.data(), st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_a_table_comes_back_as_it_was_written_or_is_refused_as_ambiguous(data, separator, quoting):
    cell = st.text('ab1.é ,;|"\n', min_size=1, max_size=5).map(lambda text: text.strip() or "x")
    names = data.draw(st.lists(cell, min_size=2, max_size=4, unique=True))
    rows = data.draw(st.lists(st.fixed_dictionaries(dict.fromkeys(names, cell)), min_size=1, max_size=4))
    writer = csv.DictWriter(file := io.StringIO(), names, delimiter=separator, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    try:
        outcome = parse(file.getvalue(), "csv")
    except Unusable as error:
        outcome = str(error)
    doubts = ("could be separated by", "has only numbers", "has a title or a header")
    assert outcome == rows or (quoting != csv.QUOTE_ALL and str(outcome).startswith(doubts))


@pytest.mark.parametrize("format_", ["json", "yaml", "csv", None])
@seeded
@given(
    pieces(*"[]{}:,\"'\n\r\t-?\\", "- ", ": ", "&a ", "*a ", "<<: ", "nan", "1e9", "\\ud800", "\\U00110000", "sep=")
    | st.tuples(
        st.sampled_from(
            ["bool", "int", "float", "timestamp", "set", "omap", "pairs", "binary", "map", "merge", "null"]
        ),
        pieces("[a]", "{a: b}", "{[a]: b}", "1", "2024-13-01", "''"),
    ).map(lambda pair: "a: !!{} {}".format(*pair))
)
def test_any_file_gives_a_value_that_xcom_can_hold_or_a_refusal(format_, text):
    with contextlib.suppress(Unusable, TooLarge):
        value = parse(text, format_)
        assert json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode()) == value


@seeded
@given(st.lists(st.integers(1, 50), max_size=20, unique=True), st.integers(0, 300))
def test_the_same_values_fit_in_whatever_order_they_come(sizes, room):
    allowance = Allowance(50, room)
    dropped = {allowance.admit(size, size) for size in sizes}
    assert sum(set(sizes) - dropped) <= room
    assert set(sizes) - dropped >= fitting(zip(sizes, sizes, strict=True), 50, room)


@pytest.mark.parametrize(
    ("syntax", "line"),
    [
        (slurm.SYNTAX, "#SBATCH --comment={} --qos=q"),
        (pbs.SYNTAX, "#PBS -N {} -q q"),
        (lsf.SYNTAX, "#BSUB -J {} -q q"),
        (gridengine.SYNTAX, "#$ -N {} -q q"),
        (unischeduler.SYNTAX, "#JSUB -J {} -q q"),
    ],
)
class TestDirectives:
    @seeded
    @given(value=WORD.map(lambda word: f"v{word}v"), end=st.sampled_from(["\n", "\r\n", " # why\n"]))
    def test_a_quoted_value_is_read_whole_and_can_be_taken_out(self, syntax, line, value, end):
        header = syntax.header(mended(f"#!/bin/sh{end}{line.format(shlex.quote(value))}{end}true{end}".encode(), "s"))
        first, second = syntax.read(header)
        assert (first.value, second.value) == (value, "q")
        assert [each.value for each in syntax.read(without(header, [first]))] == ["q"]

    @seeded
    @given(text=pieces(*" \"'\\#=\t\r\x0c\xa0", "-a", "--b", "à", "\x85"))
    def test_any_line_is_read_or_refused(self, syntax, line, text):
        with contextlib.suppress(InvalidStage):
            header = syntax.header(line.format(text).encode())
            assert all(0 <= each.start < each.end <= len(header[each.line]) for each in syntax.read(header))


@seeded
@given(st.integers(0, 400), st.integers(0, 23), st.integers(0, 59), st.integers(1, 59))
def test_a_duration_is_the_same_in_every_spelling(d, h, m, s):
    spellings = [
        f"{d}-{h}:{m:02}:{s:02}",
        f"{d * 24 + h}:{m}:{s}",
        f"{d}d{h}h{m}m{s}s",
        f"{d} days, {h} hr {m} MIN {s} sec",
    ]
    assert set(map(parse_duration, spellings)) == {((d * 24 + h) * 60 + m) * 60 + s}


@seeded
@given(st.integers(1, 10**6), st.integers(0, 3), st.sampled_from(["", "b", "B", "iB"]))
def test_an_amount_of_memory_is_binary(number, power, suffix):
    assert parse_memory(f"{number} {'kMGt'[power]}{suffix}") == number * 1024 ** (power + 1)


@pytest.mark.parametrize("read", [parse_memory, parse_duration])
@seeded
@given(pieces(*"019.:- ,", "9" * 400, "h", "m", "gb", "d"))
def test_any_amount_is_positive_or_refused(read, text):
    with contextlib.suppress(ValueError):
        assert read(text) > 0


@seeded
@given(st.sets(st.integers(0, 60)))
def test_ranges_come_back(numbers):
    assert list(parse_ranges(format_ranges(numbers))) == sorted(numbers)


@settings(seeded, max_examples=30)
@given(st.lists(TEXT | WORD, min_size=1, max_size=20))
def test_bash_gets_each_word_as_it_is(words):
    printed = subprocess.run(["bash"], input=f"printf '%s\\0' {join(words)}".encode(), capture_output=True, check=True)
    assert printed.stdout.decode().split("\0")[:-1] == words


@seeded
@given(st.data(), st.integers(0, 255), st.lists(TEXT.map(lambda name: f"f{name.replace('/', '')}"), max_size=3))
def test_a_record_is_read_whole_and_a_part_never_passes_for_it(data, code, names):
    whole = RECORD % code + b"".join(b"0\x003\0./%s\0" % name.encode() for name in names) + b"end\0"

    def read(text):
        return records.parse_all({"tokens/t/ends/1": text}).get(("t", 1))

    record, part = read(whole), read(whole[: data.draw(st.integers(0, len(whole) - 1))])
    assert (record.code, record.cpu_seconds, [file.path for file in record.outputs]) == (code, 61.5, names)
    assert part is None or (part.code, part.outputs) == (code, None)
    if spoilt := read(data.draw(damaged(whole))):
        assert not any(file.path.startswith(("/", "../")) for file in spoilt.outputs or ())


def _saved(name):
    return (REPLIES / name).read_bytes()


_SLURM = json.loads(_saved("slurm/replies/24.11.json"))
_LSF = {"JOBID": "7", "JOBINDEX": "2", "STAT": "EXIT", "EXIT_CODE": "3", "COMMAND": "x", "CPU_USED": "1.5 second(s)"}
_JJOBS = b"JOBID USER STAT QUEUE JOB_NAME\n7[1-5:2] me PEND normal hpc-0123456789abcdef[1-5:2]\n8 me RUN normal x\n"
_PBS = (
    b"Job Id: 7[2].s\n    Job_Name = hpc-0123456789abcdef\n    job_state = F\n    Exit_status = 3\n    run_count = 1\n"
)


@pytest.mark.parametrize(
    ("read", "reply"),
    [
        pytest.param(slurm_replies.queue_rows, _SLURM["squeue"]["out"].encode(), id="squeue"),
        pytest.param(lambda reply: slurm_replies.history_rows(reply, []), _SLURM["sacct"]["out"].encode(), id="sacct"),
        pytest.param(gridengine_replies.queue_rows, _saved("gridengine/replies/qstat.txt"), id="qstat"),
        pytest.param(htcondor_replies.queue_rows, _saved("htcondor/replies/condor_q.xml"), id="condor_q"),
        pytest.param(htcondor_replies.history_rows, _saved("htcondor/replies/condor_history.xml"), id="condor_history"),
        pytest.param(
            lsf_replies.queue_rows, json.dumps({"COMMAND": "bjobs", "JOBS": 1, "RECORDS": [_LSF]}).encode(), id="bjobs"
        ),
        pytest.param(lambda reply: unischeduler_replies.queue_rows(reply, 9), _JJOBS, id="jjobs"),
        pytest.param(lambda reply: pbs_replies.rows(reply, ["7"], torque=False), _PBS, id="pbs"),
    ],
)
@seeded
@given(data=st.data())
def test_a_damaged_reply_gives_rows_or_an_error_of_ours(read, reply, data):
    assert read(Reply(0, reply, ""))
    with contextlib.suppress(HpcError):
        assert all(row.observation.state for row in read(Reply(0, data.draw(damaged(reply)), "")) or ())
