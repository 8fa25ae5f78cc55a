import json

import pytest

from airflow_hpc_provider._core.staging import formats
from airflow_hpc_provider._core.staging.budget import MIB, TooLarge
from airflow_hpc_provider._core.staging.text import Unusable, as_log

TABLE = "step,label\n1,café\n2,b c\n"


def parse(data, format_, encoding=None):
    return formats.parse(data, format_, MIB, encoding).value


@pytest.mark.parametrize(
    "data",
    [
        TABLE.encode("utf-8-sig"),
        TABLE.encode("utf-16"),
        TABLE.encode("utf-32"),
        b"\xfe\xff" + TABLE.encode("utf-16-be"),
        TABLE.rstrip().encode(),
        f"\n{TABLE},\n\n".encode(),
        f"sep=|\n{TABLE.replace(',', '|')}".encode(),
        *(TABLE.replace("\n", end).encode() for end in ("\r\n", "\r", ",\n")),
        *(TABLE.replace(",", mark).encode() for mark in (";", "\t", ", ", ",\t", " | ")),
        *(f"{above}{TABLE}".encode() for above in ("# ", "Run 5\n", "Report,\n,\n", "# run 5, seed 3\n# ")),
        *(f"{above}\n{TABLE}".encode() for above in ("# run 5, seed 3", '# a, "b" c\n#', "Report\n\n# by me")),
        f"Results, run 5\n{TABLE.replace(',', ';')}".encode(),
    ],
)
def test_a_table_reads_the_same_however_it_was_written(data):
    assert parse(data, "csv") == [{"step": "1", "label": "café"}, {"step": "2", "label": "b c"}]


@pytest.mark.parametrize(
    ("text", "format_", "value"),
    [
        ("a;b\n1,5;2,5\n", "csv", [{"a": "1,5", "b": "2,5"}]),
        ("a,b\n1,2\n,\n\n3,4\n,\n", "csv", [{"a": "1", "b": "2"}, {"a": "", "b": ""}, {"a": "3", "b": "4"}]),
        ("a\tb\n\t\n3\t4\n", "csv", [{"a": "", "b": ""}, {"a": "3", "b": "4"}]),
        ('a\n1\n""\n\n2\n', "csv", [{"a": "1"}, {"a": ""}, {"a": "2"}]),
        ('a,b,c\n" x ", y , " z"\n', "csv", [{"a": " x ", "b": "y", "c": " z"}]),
        ("full name\nAda Lovelace\nAlan Turing\n", "csv", [{"full name": n} for n in ("Ada Lovelace", "Alan Turing")]),
        ("x,y\tn\n1,2\t3\n", "csv", [{"x,y": "1,2", "n": "3"}]),
        ("a\tb\nx,y\tz\nu,v\tw\n", "csv", [{"a": "x,y", "b": "z"}, {"a": "u,v", "b": "w"}]),
        ("# e\n1.5\n", "csv", [{"e": "1.5"}]),
        ("#id,name\n#1,x\n2,y\n", "csv", [{"#id": "#1", "name": "x"}, {"#id": "2", "name": "y"}]),
        ("#,name\n#1,x\n", "csv", [{"#": "#1", "name": "x"}]),
        ("##v4\n#CHROM\tPOS\nX\t5\n", "csv", [{"#CHROM": "X", "POS": "5"}]),
        ("key,value\nmethod,pbe\ne,1\n", "csv", [{"key": "method", "value": "pbe"}, {"key": "e", "value": "1"}]),
        ("id,2020\nx,1\n", "csv", [{"id": "x", "2020": "1"}]),
        ('"1","2"\n3,4\n', "csv", [{"1": "3", "2": "4"}]),
        ("People\nname,city\nAda,London\n", "csv", [{"name": "Ada", "city": "London"}]),
        (",a\n0,x\n", "csv", [{"": "0", "a": "x"}]),
        ("run time\n1.5\n2\n", "csv", [{"run time": "1.5"}, {"run time": "2"}]),
        ("note\na;b\nall is well\n", "csv", [{"note": "a;b"}, {"note": "all is well"}]),
        ("sep=;\nfull name\nAda Lovelace\n", "csv", [{"full name": "Ada Lovelace"}]),
        ('a,b\n"x\n""y""",5" disk\n', "csv", [{"a": 'x\n"y"', "b": '5" disk'}]),
        pytest.param("a,b\n1," + "x" * 140_000, "csv", [{"a": "1", "b": "x" * 140_000}], id="a long cell"),
        ("[1.5D-03, -.5, 010, No, 1:30:00]", "yaml", [0.0015, -0.5, 10, "No", "1:30:00"]),
        ("[0x1F, 0o17, 2., -Inf, nan, 3d10, 1_0]", "yaml", [31, 15, 2.0, "-Infinity", "NaN", "3d10", "1_0"]),
        (
            "on: True\ny: ~\nz:\nat: 2024-02-30 1:00:00",
            "yaml",
            {"on": True, "y": None, "z": None, "at": "2024-02-30 1:00:00"},
        ),
        ("a: &a {x: 1, y: 1}\nb: {<<: *a, y: 2}", "yaml", {"a": {"x": 1, "y": 1}, "b": {"x": 1, "y": 2}}),
        ('\ufeff{"a": 1}\r\n', "json", {"a": 1}),
        ("[nan, -Inf, NaN, 1e999]", "json", ["NaN", "-Infinity", "NaN", "Infinity"]),
        ('[.5, -.25, 2., +3, 1.5D-03, "nan .5"]', "json", [0.5, -0.25, 2.0, 3, 0.0015, "nan .5"]),
        ("a: 1e-3\nb: '1e-3'\n1: 2024-02-01\nc: .nan", "yaml", {"a": 1e-3, "b": "1e-3", "1": "2024-02-01", "c": "NaN"}),
    ],
)
def test_values_are_read_as_programs_print_them(text, format_, value):
    assert parse(text.encode(), format_) == value


@pytest.mark.parametrize(
    ("text", "format_", "message"),
    [
        ("a,b;c\n1,2;3\n", "csv", "could be separated by ',' or ';'"),
        ("Run 5, seed 3\nstep,e\n1,2.5\n", "csv", "title or a header in line 1, 'Run 5, seed 3'"),
        ("Run 5,seed 3\nstep,e\n1,2.5\n", "csv", "title or a header in line 1"),
        ("Run 5\ne\n2.5\n", "csv", "title or a header in line 1"),
        ("1.0e+00,2.0e+00\n3,4\n", "csv", "only numbers in line 1"),
        ("e\n1,5\n2,5\n", "csv", "only numbers in line 2"),
        ("name\nLovelace, Ada\nTuring, Alan\n", "csv", "one name in line 1"),
        ("tags\na;b\nc;d\n", "csv", "one name in line 1"),
        ("a;b\nx,y;z\nu,v;w;more\n", "csv", "3 cells in line 3"),
        ("# name,city\nAda,London\n", "csv", "a comment or a header in line 1"),
        ("# run 5\nid\te\n1\t2.5\nend\n", "csv", "1 cells in line 4 but 2 in line 2"),
        ("id   e\n 1   2.5\n", "csv", "spaces between its columns"),
        ("Results\nid e\n1 2.5\n", "csv", "spaces between its columns"),
        ("a,b\n\n1,2,3\n", "csv", "3 cells in line 3 but 2"),
        ('a,b\n1,"x\n2,y\n3,z\n', "csv", "not valid CSV from line 2 on"),
        ('a;"b\n1;2\n', "csv", "not valid CSV from line 1 on"),
        ('a\n"x\ny\n', "csv", "not valid CSV from line 2 on"),
        ("a: !!bool maybe", "yaml", "the value is no bool in line 1"),
        ("a: !!timestamp soon", "yaml", "the value is no timestamp"),
        ("a: 1\nb: 2\na: 3", "yaml", "'a' is given twice in line 3"),
        ("&a [*a]", "yaml", "nested deeper than 64"),
        ('{"a": 1, "a": 2}', "json", "'a' twice"),
        # Each of these would outlast the tests' time limit if reading took the square of the size.
        pytest.param(json.dumps({"log": json.dumps([{"k": "v"}] * 70_000)})[:MIB], "json", "Unterminated", id="cut"),
        pytest.param("1" * MIB + "x", "json", "not valid JSON", id="digits"),
        pytest.param("[" * MIB, "json", "nested deeper than 64", id="deep JSON"),
        pytest.param("[" * MIB, "yaml", "nested deeper than 64", id="deep YAML"),
        pytest.param("a" + "," * 120_000 + "\n1" * 60_000 + ",2", "csv", "only numbers|names", id="wide"),
        ("0,5", "json", "near '0,5'"),
        ("1\n2\n", "json", "line 2.*write one JSON value"),
        ("{'a': 1}", "json", "double quotes"),
        ('{"__type": 1}', "json", "XCom keeps for itself"),
        ("!!python/name:os.getcwd", "yaml", "not valid YAML"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(text, format_, message):
    with pytest.raises(Unusable, match=message):
        parse(text.encode(), format_)


def doubling(first, following):
    return "\n".join(
        [f"a0: &a0 {first}", *(f"a{n + 1}: &a{n + 1} {following.replace('@', f'*a{n}')}" for n in range(50))]
    )


@pytest.mark.parametrize(
    ("text", "format_"),
    [
        (doubling("x", "[@, @]"), "yaml"),
        (doubling("{x: 1}", "{<<: [@, @]}"), "yaml"),
        (f"- &a {'x' * 20_000}\n" + "- *a\n" * 100, "yaml"),
        ("x" * 20_000 + "\n1" * 100, "csv"),
        ("[" + "1e15," * 60_000 + "1]", "json"),
    ],
    ids=["lists", "merges", "text", "names", "numbers"],
)
def test_the_limit_is_on_the_value_and_not_on_its_file(text, format_):
    assert len(text) < MIB / 3
    with pytest.raises(TooLarge):
        parse(text.encode(), format_)


@pytest.mark.parametrize(("word", "encoding"), [("铁", "gbk"), ("テスト", "shift_jis"), ("µm° ±½", "cp1252")])
def test_an_encoding_is_named_and_never_assumed(word, encoding):
    data = f"name\n{word}\n".encode(encoding)
    assert parse(data, "csv", encoding) == parse(data.decode(encoding).encode(), "csv") == [{"name": word}]
    with pytest.raises(Unusable, match=r"not UTF-8.*set encoding"):
        parse(data, "csv")


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        ('"、"'.encode("shift_jis"), None, "set encoding"),
        ('"ソ"'.encode("shift_jis"), None, "set encoding"),
        (b'"\xff"', "gbk", "'gbk' codec can't decode byte 0xff in position 1"),
        (b"\0\1", None, "binary"),
    ],
)
def test_what_cannot_be_decoded_is_named(data, encoding, message):
    with pytest.raises(Unusable, match=message):
        parse(data, "json", encoding)


def test_a_log_is_decoded_and_never_guessed_at():
    assert as_log("résumé ".encode() + b"\x96\r\n") == "résumé \ufffd\n"
    assert as_log("铁铁".encode()[1:]) == "铁"
    assert as_log("岸铁".encode("gbk"), "gbk") == "岸铁"
