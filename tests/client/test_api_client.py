"""The API client against a real console, through a relay that loses and cuts answers."""

import itertools
import socket
import time
from urllib.parse import urlsplit

import pytest

from heldout import transport
from heldout.api import JSON_LINES, Client
from heldout.errors import ApiError, HeldoutError
from tests.support.runs import completion


@pytest.fixture(params=[0, -7], ids=["lost", "cut"])
def unlucky(stack, relay, request):
    """Every other answer is spoiled."""
    lengths = itertools.cycle([request.param, None])
    relay.spoil = lambda answer: answer[: next(lengths)]
    return Client(relay.url, stack.token)


def test_every_call_is_retried_and_happens_once(unlucky, stack, tmp_path):
    run_id = unlucky.launch({"external": True, "tags": [tmp_path.name]})["id"]
    unlucky.send_events(run_id, [completion("baseline", 1), {"kind": "metric", "values": {"loss": 1}}, {}])
    (tmp_path / "model").write_bytes(bytes(range(256)) * 1000)
    stored = unlucky.send_output(run_id, "a/model", tmp_path / "model")
    assert unlucky.finish(run_id)["events"] == {"accepted": 2, "duplicates": 0, "rejected": 1}
    unlucky.download(f"runs/{run_id}/outputs/a/model", tmp_path / "back", sha256=stored["sha256"])
    assert (tmp_path / "back").read_bytes() == (tmp_path / "model").read_bytes()
    assert [run["id"] for run in stack.api.rows("runs/", tag=tmp_path.name)] == [run_id]


def test_the_answer_to_a_large_file_is_awaited_for_longer(stack, relay, tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "BYTES_PER_TIMEOUT", 1)
    monkeypatch.setattr(transport, "MOST_TIMEOUTS", 1000)
    relay.spoil = lambda answer: time.sleep(0.3) or answer
    (tmp_path / "large").write_bytes(bytes(1000))
    assert Client(relay.url, stack.token, retry_seconds=0, timeout=0.2).upload(tmp_path / "large")["size"] == 1000


@pytest.fixture
def client(stack):
    return Client(stack.url, stack.token, retry_seconds=0)


def test_many_events_and_a_huge_one_go_in_batches(client):
    run_id = client.launch({"external": True})["id"]
    events = [
        completion("baseline", "huge", output="x" * 70_000_000),
        {},
        *(completion("training", n) for n in range(30)),
    ]
    receipt = client.send_events(run_id, [*events, *events[:2]])
    assert (receipt["accepted"], receipt["duplicates"]) == (31, 1)
    assert [each["index"] for each in receipt["rejected"]] == [1, 33]
    assert len(list(client.rows(f"runs/{run_id}/attempts/", limit=7))) == 31


def test_a_body_that_is_too_large_gets_its_refusal_and_not_a_broken_pipe(client):
    run_id = client.launch({"external": True})["id"]
    with pytest.raises(ApiError, match="limited to 64 MiB"):
        client.send("POST", f"runs/{run_id}/events/", b" " * (65 * 2**20), JSON_LINES)


def test_an_upload_that_breaks_off_replaces_nothing(client, stack, tmp_path):
    run_id = client.launch({"external": True})["id"]
    (tmp_path / "model").write_text("whole")
    client.send_output(run_id, "model", tmp_path / "model")
    with socket.create_connection(("127.0.0.1", urlsplit(stack.url).port)) as connection:
        head = f"PUT /api/v1/runs/{run_id}/output-file/?path=model HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        connection.sendall(f"{head}Authorization: Bearer {stack.token}\r\nContent-Length: 99\r\n\r\nhalf".encode())
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(12) == b"HTTP/1.1 400"
    assert stack.api.get(f"runs/{run_id}/outputs/model").text == "whole"
    with pytest.raises(HeldoutError, match="does not match"):
        client.download(f"runs/{run_id}/outputs/model", tmp_path / "back", sha256="0" * 64)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
