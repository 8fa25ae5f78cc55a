"""Pages and searches of real files, through a real shell."""

import asyncio
import random

import pytest

from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.staging import log_pages
from airflow_hpc_provider._core.staging.job_index import Log
from airflow_hpc_provider._core.transports.local import LocalTransport
from airflow_hpc_provider.exceptions import HpcError

SECRET = "QZJX-WKVY-0987"


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """Of a packed job's log, between those of two others."""
    monkeypatch.setattr(log_pages, "PAGE", 20)
    monkeypatch.setattr(log_pages, "SEARCHED", 20)

    def make(text, secret=SECRET, encoding=None):
        data = text.encode(encoding or "utf-8")
        (tmp_path / "a log").write_bytes(b"other\n" + data + b"other\n")
        log = Log(str(tmp_path / "a log"), 6, len(data))
        return log_pages.LogReader(LocalTransport(Endpoint()), log, encoding, Mask([secret]))

    return make


async def pages(reader, *, backwards):
    found = [await (reader.page_until(None) if backwards else reader.page_from(0))]
    while found[-1].start if backwards else found[-1].end < found[-1].size:
        found.append(await (reader.page_until(found[-1].start) if backwards else reader.page_from(found[-1].end)))
    return [each.text for each in sorted(found, key=lambda each: each.start)]


async def matches(reader, query):
    lines, found = [], None
    while found is None or found.end < found.size:
        found = await reader.search(query, found.end if found else 0)
        lines += found.lines
    return lines


@pytest.mark.parametrize("backwards", [False, True])
def test_pages_make_the_whole_log_and_cut_no_character(reader, backwards):
    text = "one\ntwo\nthree\nfour\nfive\n" + "日本語é" * 9 + "\n\nlast"

    found = asyncio.run(pages(reader(text), backwards=backwards))

    assert "".join(found) == text
    assert backwards or found[0] == "one\ntwo\nthree\nfour\n"


@pytest.mark.parametrize("secret", [SECRET, "QZ" + "".join(random.Random(1).choices("JXWKVY", k=3000))])
def test_no_page_shows_a_letter_of_a_secret_wherever_it_is_cut(reader, secret):
    log, length = reader(f"{'a' * 30}{secret}{'b' * 30}", secret), len(secret)

    async def read():
        places = [*range(10, 14), *range(29, 34), 30 + length // 2, *range(27 + length, 31 + length)]
        return [page.text for at in places for page in (await log.page_from(at), await log.page_until(at))]

    assert set("".join(asyncio.run(read()))) == set("ab*")


def test_a_search_finds_each_line_once_and_nothing_of_a_secret(reader):
    log = reader(f"{'.' * 17}Ärger[1]\nkey {SECRET} ärger[1] ärger[1]\nplain\n")

    assert asyncio.run(matches(log, "äRGER[1]")) == [(0, f"{'.' * 17}Ärger[1]"), (27, "key *** ärger[1] ärger[1]")]
    for query in (SECRET, "Q", "key Q", "87 ä", "other"):
        assert asyncio.run(matches(log, query)) == []


def test_a_log_is_read_and_searched_in_the_connections_encoding(reader):
    log = reader("开始\n口令 秘密的口令字\n", "秘密的口令字", "gbk")

    assert [text for _, text in asyncio.run(matches(log, "口令"))] == ["口令 ***"]
    assert asyncio.run(matches(log, "😀")) == []


def test_a_page_beyond_the_end_is_empty_and_a_missing_log_is_named(reader, tmp_path):
    log = reader("short\n")
    assert asyncio.run(log.page_from(10**12)) == ("", 6, 6, 6)

    (tmp_path / "a log").unlink()
    with pytest.raises(HpcError, match="a log cannot be read"):
        asyncio.run(log.page_until(None))
