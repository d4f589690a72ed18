import hashlib
import json

import pytest
from django.core.files.storage import default_storage
from PIL import Image

import heldout
from heldout.capture.lines import StreamSplitter
from heldout.media import media_events
from runs.actions.ingest import ingest
from runs.models import Media, MediaChunk
from tests.media.files import asking, data_uri, encoded, image_url, picture, png, saved, tone
from tests.support.runs import completion, external_run, finish

LARGE = (700, 600)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def stored(team):
    return {row.sha256: default_storage.open(row.key).read() for row in Media.objects.filter(team=team)}


@pytest.fixture
def lines(tmp_path, monkeypatch):
    monkeypatch.setenv("HELDOUT_EVENTS", str(path := tmp_path / "events"))
    return lambda: path.read_bytes().splitlines()


def test_a_script_reports_a_picture_larger_than_an_event_once(owner, lines):
    sound = {"type": "input_audio", "input_audio": {"data": encoded(tone()), "format": "wav"}}
    for phase in ("baseline", "evaluation"):
        with heldout.attempt(phase, "a", messages=asking(picture(1, LARGE), sound)) as attempt:
            attempt.result(passed=True)
    assert max(map(len, lines())) < 2**20 < sum(map(len, lines())) < 2 * 2**20
    run = external_run(owner)
    for line in lines():
        assert not ingest(run.id, [line]).rejected
    assert stored(owner.team) == {sha256(each): each for each in (png(1, LARGE), tone())}
    parts = {"type": "image", "sha256": sha256(png(1, LARGE))}, {"type": "audio", "sha256": sha256(tone())}
    assert [each.trace.content["messages"] for each in run.attempts.all()] == [asking(*parts)] * 2
    assert not MediaChunk.objects.exists()


def test_a_task_id_follows_the_pixels():
    assert heldout.task_id({"image": picture(1)}) == heldout.task_id({"image": picture(1)})
    assert heldout.task_id({"image": picture(1)}) != heldout.task_id({"image": picture(2)})


def test_a_posted_event_keeps_its_trace_though_its_picture_is_large(api, owner):
    run, event = external_run(owner), completion("baseline", "a", messages=asking(image_url(png(1, LARGE))))
    answers = [api(owner).post(f"/api/v1/runs/{run.id}/events/", [event]).json() for _ in range(2)]
    assert [(each["accepted"], each["duplicates"]) for each in answers] == [(1, 0), (0, 1)]
    assert (run.attempts.get().note, run.attempts.get().has_trace) == (None, True)
    assert list(stored(owner.team).values()) == [png(1, LARGE)]


def test_a_printed_line_may_hold_a_picture_far_larger_than_an_event(owner):
    data, lines = png(1, (1200, 1200)), []
    printed = b"heldout.event " + json.dumps(completion("baseline", "a", input=data_uri(data))).encode() + b"\n"
    splitter = StreamSplitter(pytest.fail, lines.append)
    for start in range(0, len(printed), 2**16):
        splitter.feed(printed[start : start + 2**16])
    ingest((run := external_run(owner)).id, lines)
    assert run.attempts.get().trace.content == {"input": {"type": "image", "sha256": sha256(data)}}
    assert list(stored(owner.team).values()) == [data]


def test_chunks_may_repeat_and_come_in_any_order(owner):
    run, (first, second, third) = external_run(owner), media_events(png(1, LARGE))
    for chunk in (third, first, first, second, second):
        assert not ingest(run.id, [json.dumps(chunk).encode()]).rejected
    assert list(stored(owner.team).values()) == [png(1, LARGE)]


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (next(media_events(png())) | {"sha256": sha256(png(1))}, "does not match its hash"),
        (next(media_events(b"<svg onload='alert(1)'/>")), "is not PNG"),
        (next(media_events(png())) | {"size": 2**27}, "size"),
    ],
)
def test_a_bad_file_is_rejected_and_costs_no_verdict(owner, event, cause):
    run = external_run(owner)
    [rejected] = ingest(run.id, [event, completion("baseline", "a")]).rejected
    run.refresh_from_db()
    assert cause in rejected["error"]
    assert (stored(owner.team), run.results_lost, run.attempts.count()) == ({}, 0, 1)


def test_an_attempt_says_that_its_picture_was_refused_and_keeps_its_words(owner):
    run, words = external_run(owner), data_uri(png()) + " is my answer"
    huge = data_uri(saved(Image.new("1", (8001, 8000))))
    assert not ingest(run.id, [completion("baseline", "a", input=huge, output=words)]).rejected
    attempt = run.attempts.get()
    assert (attempt.outcome, attempt.trace.content["output"], stored(owner.team)) == ("passed", words, {})
    assert "more than 64 million pixels" in attempt.note


def test_media_must_fit_in_the_disk_quota(owner, settings):
    settings.DISK_MB, run = 2, external_run(owner)
    assert not ingest(run.id, list(media_events(png(1, LARGE)))).rejected
    assert "disk quota of 2 MiB" in ingest(run.id, list(media_events(png(2, LARGE)))).rejected[0]["error"]
    assert list(stored(owner.team)) == [sha256(png(1, LARGE))]


def test_a_file_goes_with_the_last_run_that_uses_it(api, owner, django_capture_on_commit_callbacks):
    runs = [external_run(owner) for _ in range(2)]
    for run in runs:
        ingest(run.id, [completion("baseline", "a", messages=asking(image_url(png())))])
        finish(run)
    key = Media.objects.get().key
    for run, is_kept in zip(runs, (True, False), strict=True):
        with django_capture_on_commit_callbacks(execute=True):
            assert api(owner).delete(f"/api/v1/runs/{run.id}/").status_code == 204
        assert (Media.objects.exists(), default_storage.exists(key)) == (is_kept, is_kept)
