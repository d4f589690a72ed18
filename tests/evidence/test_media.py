import hashlib
import re
from pathlib import Path

import pytest
from django.core.files.storage import default_storage

from runs.actions.evidence.pruning import prune
from runs.actions.media import discard_unused_media
from runs.models import Media
from tests.evidence.builders import comparison, exported, files_of, imported, reported_run, resigned, zipped
from tests.media.files import asking, data_uri, image_url, png, tone
from tests.support.runs import completion

SOUND = hashlib.sha256(tone()).hexdigest()
PICTURE = f"data/media/{hashlib.sha256(png(0)).hexdigest()}.png"


def shown(phase, n, outcome="passed", **fields):
    trace = {"input": "What is this?", "messages": asking(image_url(png(n)))}
    return completion(phase, f"{phase == 'training'}{n}", outcome, **trace | fields)


@pytest.fixture
def run(owner, temporary_storage):
    """Eight pictures with one question, all fixed. Training saw a ninth, and heard a sound."""
    events = [shown("baseline", n, "failed") for n in range(8)]
    events += [shown("training", 8, step=1, verifier=data_uri(tone())), *(shown("evaluation", n) for n in range(8))]
    return reported_run(owner, events)


def test_the_leak_check_goes_by_the_picture_and_not_the_question(api, owner, run):
    assert comparison(api(owner), run)["verdict"] == "improved"
    events = [shown("baseline", 0, "failed"), shown("training", 0, step=1), shown("evaluation", 0)]
    assert "leak" in str(comparison(api(owner), reported_run(owner, events))["reason"])


def test_the_pages_and_the_report_show_them(web, owner, run):
    client, base = web(owner), f"/runs/{run.id}/"
    picture = f'<img src="/media/{Path(PICTURE).stem}/"'
    for page in ("attempts/1/", "attempts/1/group/", "task/?task_id=False0", "comparison/"):
        text = client.get(base + page).text
        assert picture in text, page
        assert not re.search(r"\[image \w{32}", text), page
    assert re.search(f'<audio [^>]*src="/media/{SOUND}/"', client.get(f"{base}attempts/9/").text)
    part = client.get(f"/media/{SOUND}/", headers={"Range": "bytes=4-"})
    assert (part.status_code, part["Content-Type"], part.content) == (206, "audio/wav", tone()[4:])
    assert part["X-Content-Type-Options"] == "nosniff"
    assert client.get(f"{base}report/").text.count('<img src="data:image/webp') == 8


def test_a_bundle_holds_them_and_a_changed_picture_fails(api, owner, outsider, run, verify):
    files = files_of(bundle := exported(api(owner), run))
    assert (files[PICTURE], files[f"data/media/{SOUND}.wav"], verify(bundle).status) == (png(0), tone(), 0)
    assert verify(zipped(files | {PICTURE: png(1)})).named == {PICTURE: "changed"}
    assert not verify(resigned(files | {PICTURE: png(1)})).findings["sound"]
    copy = imported(api(outsider), bundle).json()["id"]
    assert files_of(api(outsider).get(f"/api/v1/runs/{copy}/evidence/").getvalue()) == files


def test_the_console_notices_a_changed_picture(api, owner, run):
    Path(default_storage.path(Media.objects.get(sha256=Path(PICTURE).stem).key)).write_bytes(png(1))
    found = comparison(api(owner), run)
    assert (found["verdict"], PICTURE in found["detail"]) == ("unavailable", True)


def test_pruned_traces_take_their_media_along(api, owner, run, verify):
    assert PICTURE in prune(run, "traces").files
    discard_unused_media()
    assert not Media.objects.exists()
    assert comparison(api(owner), run)["verdict"] == "improved"
    assert verify(exported(api(owner), run)).findings["omitted"][PICTURE] == "pruned"
