import pytest

from airflow_hpc_provider._core.staging.formats import Unusable, parse

TABLE = "step,label\n1,café\n2,b c\n"


@pytest.mark.parametrize(
    "data",
    [
        TABLE.encode("utf-8-sig"),
        TABLE.encode("utf-16"),
        TABLE.encode("cp1252"),
        TABLE.rstrip().encode(),
        f"\n{TABLE},\n\n".encode(),
        f"sep=|\n{TABLE.replace(',', '|')}".encode(),
        *(TABLE.replace("\n", end).encode() for end in ("\r\n", "\r", ",\n")),
        *(TABLE.replace(",", mark).encode() for mark in (";", "\t", ", ")),
    ],
)
def test_a_table_reads_the_same_however_it_was_written(data):
    assert parse(data, "csv") == [{"step": "1", "label": "café"}, {"step": "2", "label": "b c"}]


@pytest.mark.parametrize(
    ("text", "format_", "value"),
    [
        ("a;b\n1,5;2,5\n", "csv", [{"a": "1,5", "b": "2,5"}]),
        (",a\n0,x\n", "csv", [{"": "0", "a": "x"}]),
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
        ("Report,,\na,b,c\n1,2,3\n", "csv", "begin the file with the header"),
        ("a,b\n1,2,3\n", "csv", "3 cells in row 2 but 2 in its header"),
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
