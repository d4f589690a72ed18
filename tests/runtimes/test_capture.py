"""Splitting, masking and spooling give the same result wherever a read happens to end."""

import base64
import json
from itertools import pairwise
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heldout.capture import log as spool
from heldout.capture.lines import FileSplitter, StreamSplitter
from heldout.protocol import MAX_EVENT_BYTES
from runs.runtimes.masking import Masker

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
cuts = st.lists(st.integers(0, 300), max_size=12)
events = st.dictionaries(st.text(max_size=5), st.text(max_size=8) | st.just("}heldout.event {"), max_size=3)
noise = st.lists(st.sampled_from([b"\r50%", b"\n", b"\x00\xff", b"heldout.", b"nodus", b"{", b"text "])).map(b"".join)


def pieces(data, at):
    return [data[start:end] for start, end in pairwise([0, *sorted(at), len(data) + 300])]


def split(chunks):
    text, found = bytearray(), []
    splitter = StreamSplitter(text.extend, found.append)
    for chunk in chunks:
        splitter.feed(chunk)
    splitter.close()
    return bytes(text), found


@quick
@given(st.lists(st.tuples(noise, events), max_size=4), noise, cuts)
def test_every_event_is_found_and_no_text_is_lost(lines, last, at):
    data = b"".join(text + b"heldout.event " + json.dumps(event).encode() + b"\n" for text, event in lines) + last
    text, found = split(pieces(data, at))
    assert [json.loads(line) for line in found] == [event for _, event in lines]
    assert text.replace(b"\n", b"") == (b"".join(text for text, _ in lines) + last).replace(b"\n", b"")
    assert (text, found) == split([data])


def test_two_ranks_that_share_a_line_both_count():
    assert split([b'heldout.event {"a": 1}nodus.rl_event {"b": 2}\n\n'])[1] == [b'{"a": 1}', b'{"b": 2}']


def test_the_events_file_may_come_from_windows():
    splitter = FileSplitter((found := []).append)
    splitter.feed(b'\xef\xbb\xbf{"a": 1}\r\n\r\nheldout.event {"b": 2}\r\n{"c": 3}')
    splitter.close()
    assert found == [b'{"a": 1}', b'{"b": 2}', b'{"c": 3}']


@pytest.mark.parametrize("read_size", [65_537, 2**20])
def test_a_huge_event_keeps_its_result_on_both_sides_of_its_trace(read_size):
    result = {"task_id": 'a"},b', "grading": {"answer": [1, 2]}, "outcome": "passed"}
    event = {"kind": "task_completed", "messages": [{"content": ("x" * 999 + '"},\\') * 6000}], **result}
    data = b"heldout.event " + json.dumps(event).encode() + b"\n"
    [line] = split(pieces(data, range(0, len(data), read_size)))[1]
    assert json.loads(line) == {"kind": "task_completed", **result}
    assert MAX_EVENT_BYTES < len(line) < 2 * MAX_EVENT_BYTES


@quick
@given(st.text('ab"\\/é ', min_size=8, max_size=12).map(lambda text: f"K{text}K"), noise, cuts)
def test_a_secret_is_masked_in_each_spelling_and_across_reads(secret, between, at):
    spellings = [secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(secret, safe="")]
    masker, log, held = Masker([secret]), b"", b""
    for chunk in pieces(b" ".join(between + each.encode() for each in spellings), at):
        ready, held = masker.split(held + chunk)
        log += ready
    assert log + masker.text(held) == b" ".join([between + b"[secret]"] * 4)


@pytest.mark.parametrize("user", ["", "a:", "me:", "api:"])
def test_a_secret_is_masked_inside_base64(user):
    secret = "wandb-0123456789abcdef"
    header = b"Basic " + base64.b64encode(f"{user}{secret}".encode())
    before, after = Masker([secret]).text(header).split(b"[secret]")
    assert len(before.removeprefix(b"Basic ")) <= 8
    assert len(after) <= 4


def test_a_secret_spelt_with_json_escapes_is_masked_in_an_event():
    escaped = "".join(f"\\u{ord(letter):04x}" for letter in "hunter2-hunter2")
    masked = Masker(["hunter2-hunter2"]).event(f'{{"messages": [{{"{escaped}": "is {escaped}"}}], "r": NaN}}'.encode())
    assert masked.strip() == b'{"messages":[{"[secret]":"is [secret]"}],"r":NaN}'


def test_a_spool_deletes_only_what_has_been_delivered(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "SEGMENT_BYTES", 4)
    stream = spool.Spool(tmp_path)
    (tmp_path / ".nfs0001").touch()
    for word in (b"first", b"second", b"third"):
        stream.append(word)
    stream.discard_before(7)
    assert (stream.read(7, 99), stream.read(11, 99), stream.size(), stream.backlog()) == (b"cond", b"third", 16, 11)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "utf-32-be"])
@pytest.mark.parametrize("secret", ["hunter2-hunter2", "пароль-пароль", 'a "quoted" pass'])
def test_a_secret_is_masked_in_wide_encodings(secret, encoding):
    masker = Masker([secret])
    assert masker.text(f"{secret} {json.dumps(secret)}".encode(encoding)).count(b"[secret]") == 2
    assert not masker.found_in(secret[:-1].encode(encoding))
