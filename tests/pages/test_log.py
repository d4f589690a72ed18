import html
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from console.web.runs.log import Screen, coloured
from runs.actions.storage import append_log
from runs.models import LogChunk, Run
from runs.queries import logs
from runs.queries.logs import BLOCK_BYTES
from tests.pages.reading import address, links, text_of
from tests.support.runs import finish, queued_run, start


@pytest.fixture
def run(owner):
    return start(queued_run(owner))


@pytest.fixture
def client(web, viewer):
    return web(viewer)


def rows_in(response):
    return re.findall(
        r'<div(?: class="current")?>(.*?)</div>', response.content.decode().rpartition('id="terminal"')[2]
    )


def follow_address(response):
    return html.unescape(re.search(r'id="open-rows"[^>]*hx-get="([^"]*)"', response.content.decode())[1])


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        (b"\r 10%\r 50%\r100%\ndone\n", ["100%", "done"]),
        (b"10%\r50%\r", ["50%"]),
        (b"one\r\n\r\ntwo\r\r\n", ["one", "", "two"]),
        (b"outer 1\n\rinner 1\x1b[A\n\rinner 2\x1b[A\router 2\n", ["outer 2", "inner 2"]),
        (b"long text\r\x1b[2Kshort\x1b[K\n", ["short"]),
        (b"10%\b\b\b20%\n", ["20%"]),
        (b"\x1b[1;31mbad\x1b[0m <b>\n", ['<span class="ansi-red ansi-bold">bad</span> &lt;b&gt;']),
        (b"\x1b[92ma\nb\x1b[m\nc\n", ['<span class="ansi-green">a</span>', '<span class="ansi-green">b</span>', "c"]),
        (b"\x1b[38;5;196mx\x1b[0m\n", ['<span class="ansi-red">x</span>']),
        (b"\x1b]0;title\x07\x1b[?25l\x00\xffok\n", ["\ufffdok"]),
    ],
)
def test_a_log_looks_as_it_would_in_a_terminal(run, client, printed, shown):
    append_log(run.id, printed)
    assert rows_in(client.get(address("run-log", run))) == shown


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.binary(max_size=3) | st.sampled_from([b"\x1b[", b"\x1b]", *(bytes([c]) for c in b"\r\n\b<38;52mAK")]))
)
def test_no_bytes_become_markup_or_control_characters(parts):
    for _, markup in coloured(Screen(b"".join(parts)).rows):
        assert not re.search(r"[<\x00-\x08\x0a-\x1f]", re.sub(r'<span class="[a-z -]+">|</span>', "", markup))


def test_paging_either_way_shows_every_line_once(run, client):
    lines = [f"line {number} " + "x" * (number % 700) for number in range(2500)]
    append_log(run.id, "\n".join(lines).encode())
    for query, link, order in (("?from=0", "Later lines", 1), ("", "Earlier lines", -1)):
        pages = [client.get(address("run-log", run) + query)]
        while more := links(pages[-1], link):
            pages.append(client.get(more[0]))
        assert [row for page in pages[::order] for row in rows_in(page)] == lines


def test_following_sends_only_what_is_new_and_ends_with_the_run(run, client):
    append_log(run.id, b"one\n\r10%")
    url = follow_address(client.get(address("run-log", run)))
    assert client.get(url).status_code == 204
    append_log(run.id, b"\r100%\ntw")
    answer = client.get(url)
    assert rows_in(answer) == ["100%", "tw"]
    append_log(run.id, b"o\n")
    finish(run)
    last = client.get(follow_address(answer))
    assert rows_in(last) == ["two"]
    assert "HX-Retarget" not in last
    assert b"hx-get" not in last.content


def test_a_follower_that_falls_behind_skips_to_the_end(run, client):
    append_log(run.id, b"one\n")
    url = follow_address(client.get(address("run-log", run)))
    append_log(run.id, b"more\n" * 5000 + b"last\n")
    answer = client.get(url)
    assert answer["HX-Retarget"] == "#terminal"
    assert links(answer, "Earlier lines")
    assert rows_in(answer)[-1] == "last"


def test_a_gigabyte_with_no_newline_makes_a_small_page(run, client):
    size = 2**20
    append_log(run.id, b"x" * size)
    key = run.log_chunks.get().key
    LogChunk.objects.bulk_create(LogChunk(run=run, offset=n * size, size=size, key=key) for n in range(1, 1024))
    Run.objects.filter(pk=run.pk).update(log_size=2**30)
    append_log(run.id, b" the end")
    page = client.get(address("run-log", run))
    assert len(page.content) < 100_000
    assert rows_in(page)[0].endswith("x the end")
    assert "bytes of this line are not shown" in rows_in(page)[0]
    found = client.get(address("run-log", run), {"q": "the end", "from": 2**30 - 8 * size})
    assert "1 matching line" in text_of(found)


def test_search_leads_to_the_line(run, client):
    append_log(run.id, b"fine\n" * 3000 + b"\x1b[31mCUDA Error: error <1>\x1b[0m\n" + b"fine\n" * 3000)
    found = client.get(address("run-log", run), {"q": "ERROR"})
    assert b"CUDA <mark>Error</mark>: <mark>error</mark> &lt;1&gt;" in found.content
    (link,) = links(found, "data-row")
    assert b'<div class="current"><span class="ansi-red">CUDA Error' in client.get(link).content


def test_a_search_that_stops_early_says_so_and_goes_on(run, client, monkeypatch):
    monkeypatch.setattr(logs, "SEARCHED_BYTES", BLOCK_BYTES)
    append_log(run.id, b"hit\n" * 250 + b"x" * (5 * BLOCK_BYTES - 1001) + b"hit\n" + b"y\n" * BLOCK_BYTES + b"hit")
    pages = [client.get(address("run-log", run), {"q": "hit"})]
    while more := links(pages[-1], "Search further"):
        pages.append(client.get(address("run-log", run) + more[0]))
    hits = [link for page in pages for link in links(page, "data-row")]
    assert len(pages) > 2
    assert len(hits) == len(set(hits)) == 252


def test_the_download_is_the_bytes_as_printed(run, client):
    append_log(run.id, b"\x1b[31m\xff\r")
    assert b"".join(client.get(address("download-log", run)).streaming_content) == b"\x1b[31m\xff\r"


@pytest.mark.parametrize(("query", "status"), [("from=-1", 400), ("q=" + "x" * 201, 400), ("around=99999", 200)])
def test_odd_addresses(run, client, query, status):
    assert client.get(f"{address('run-log', run)}?{query}").status_code == status
