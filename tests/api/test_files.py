import hashlib
import io

import pytest

from runs.actions.outputs import store_output
from runs.actions.storage import append_log
from tests.support.runs import external_run, finish


@pytest.fixture
def log(api, owner):
    run, client = external_run(owner), api(owner)
    for chunk in (b"0123", b"456", b"789"):
        append_log(run.id, chunk)
    return run, lambda query="", **headers: client.get(f"/api/v1/runs/{run.id}/logs/{query}", headers=headers)


@pytest.mark.parametrize(
    ("asked", "status", "text"),
    [
        ("", 200, b"0123456789"),
        ("bytes=2-7", 206, b"234567"),
        ("bytes=7-", 206, b"789"),
        ("bytes=-4", 206, b"6789"),
        ("bytes=8-99", 206, b"89"),
        ("lines=1-2", 200, b"0123456789"),
    ],
)
def test_a_range_of_the_log_crosses_its_chunks(log, asked, status, text):
    response = log[1](Range=asked)
    assert (response.status_code, response.getvalue()) == (status, text)


def test_a_range_past_the_end_gives_the_size(log):
    response = log[1](Range="bytes=10-")
    assert (response.status_code, response["Content-Range"]) == (416, "bytes */10")


def test_following_gives_each_byte_once_even_when_a_chunk_is_sent_twice(log):
    run, get = log
    first = get()
    assert first["X-Log-Complete"] == "false"
    append_log(run.id, b"789ab", offset=7)
    finish(run)
    rest = get(f"?offset={first['X-Log-Size']}")
    assert (rest.getvalue(), rest["X-Log-Complete"]) == (b"ab", "true")


@pytest.mark.parametrize("path", ["adapter/w.bin", "a b/ü?#%41.html", 'two\r\nlines".txt'])
def test_an_output_of_any_name_downloads_from_its_url_and_is_never_a_page(api, owner, path):
    run, client = external_run(owner), api(owner)
    store_output(run.id, path, io.BytesIO(b"<script>"))
    (row,) = client.get(f"/api/v1/runs/{run.id}/outputs/").json()["results"]
    assert (row["path"], row["size"], row["sha256"]) == (path, 8, hashlib.sha256(b"<script>").hexdigest())
    response = client.get(row["url"])
    assert (response.getvalue(), response["Content-Type"]) == (b"<script>", "application/octet-stream")
    assert response["Content-Disposition"].startswith("attachment")


def test_a_declared_output_is_missing_only_once_nothing_more_can_come(api, owner):
    run, client = external_run(owner, outputs=["model/**", "report.txt"]), api(owner)
    store_output(run.id, "model/w.bin", io.BytesIO(b"w"))
    assert client.get(f"/api/v1/runs/{run.id}/outputs/").json()["missing"] == []
    finish(run)
    assert client.get(f"/api/v1/runs/{run.id}/outputs/").json()["missing"] == ["report.txt"]


def test_a_search_of_the_log_gives_offsets_that_a_range_can_use(log):
    assert log[1]("search/?q=345").json() == {"hits": [{"offset": 3, "text": "0123456789"}], "next_offset": None}
