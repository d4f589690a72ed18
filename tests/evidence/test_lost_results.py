"""A held-out result that the console does not have could be the one that counts, so no verdict stands without it."""

import json
import random

import pytest

from console.api import external
from heldout.capture.log import Spool
from heldout.here.feeds import FileFeed
from heldout.protocol import REWRITTEN
from heldout.reporting import event_line
from runs.models import Run
from runs.protocol.parsing import may_be_held_out_result
from runs.runtimes.capture import EventsFile
from runs.runtimes.folder import RunFolder
from runs.runtimes.masking import Masker
from tests.client.test_external_api import External
from tests.evidence.builders import exported, imported
from tests.evidence.test_checkpoints import scored
from tests.pages.reading import text_of
from tests.support.runs import completion, queued_run, start
from workers.supervisor.spools import Spools

LINES = "application/x-ndjson"
IMPROVED = [*scored("baseline", 2, 20), *scored("evaluation", 16, 20, step=1)]
WORSE = scored("evaluation", 0, 20, step=2)
LOST = ("unavailable", "missing_evidence")


def lines(events):
    return "".join(event_line(event | {"source": "job"}) for event in events).encode()


@pytest.fixture
def run(api, member):
    run = External(api(member))
    assert run.raw("events/", lines(IMPROVED), LINES).json()["accepted"] == 40
    return run


def verdict_of(run):
    run.finish("succeeded")
    found = run.get("comparison/")
    return found["verdict"], found["reason"]


def test_evaluating_each_epoch_with_no_step_gives_no_verdict(api, web, member, outsider, verify):
    run = External(api(member))
    for events in (scored("baseline", 20), *(scored("evaluation", passed) for passed in (50, 80, 20))):
        run.post("events/", events)
    assert (verdict_of(run), run.get()["results_lost"]) == (LOST, 60)
    assert "Held-out results were rejected or lost" in text_of(web(member).get(f"/runs/{run.id}/"))
    bundle = exported(run.client, run)
    checked = verify(bundle)
    assert (checked.status, checked.findings["comparison"]["reason"]) == (0, "missing_evidence")
    assert imported(api(outsider), bundle).json()["verdict"] == "unavailable"
    other = External(run.client)
    other.post("events/", IMPROVED)
    other.finish("succeeded")
    assert other.get(f"compare/?with={run.id}")["comparison"]["reason"] == "missing_evidence"


@pytest.mark.parametrize(
    "line",
    [
        lines([WORSE[0] | {"outcome": "wrong"}]),
        lines([WORSE[0] | {"phase": "eval"}]),
        lines([WORSE[0] | {"phase": None}]),
        lines([WORSE[0] | {"kind": None}]),
        lines([WORSE[0] | {"step": 2.5}]),
        lines([WORSE[0] | {"grading": {"answer": "9" * 70_000}}]),
        lines([completion("baseline", "test-5")]),
        lines([WORSE[0]])[:9],
        lines([completion("training", "a", output="long")])[:-9] + lines([WORSE[0]]),
        repr(WORSE[0]).encode(),
        json.dumps(WORSE).encode(),
        b"\0" * 200,
        REWRITTEN,
    ],
    ids=range(13),
)
def test_a_rejected_event_that_may_be_a_held_out_result_withdraws_the_verdict(run, line):
    assert len(run.raw("events/", line, LINES).json()["rejected"]) == 1
    assert verdict_of(run) == LOST


def test_other_rejections_and_true_repeats_leave_it(run):
    harmless = [
        *(lines([completion(phase, "a", "wrong")]) for phase in ("training", "train", "validation")),
        lines([completion("training", "a"), completion("training", "a", "failed")]),
        lines([{"kind": "metric", "phase": "evaluation", "values": {"note": "text"}}]),
        lines([{"kind": "task_started", "phase": "evaluation"}]),
        b'" + json.dumps(event))\n',
        lines([IMPROVED[0]]).rstrip() + b"'\n",
        lines(IMPROVED),
    ]
    assert len(run.raw("events/", b"".join(harmless), LINES).json()["rejected"]) == 8
    assert verdict_of(run) == ("improved", None)


def test_a_line_of_the_client_shows_its_phase_wherever_it_is_torn():
    chance = random.Random(0)
    for phase in ("baseline", "training", "validation", "evaluation"):
        line = lines([{"output": "x" * 500} | completion(phase, "a")])
        for cut in (*range(1, 60), *chance.sample(range(60, len(line) - 2), 50)):
            known = cut > line.index(b'"source"') - 2
            if known or phase in ("baseline", "evaluation"):
                assert may_be_held_out_result(line[:cut]) == (phase in ("baseline", "evaluation")), line[:cut]


@pytest.mark.parametrize("limit", ["MAX_BATCH_EVENTS", "MAX_BATCH_MIB", None])
@pytest.mark.parametrize("sent_again", [False, True])
def test_a_refused_batch_counts_until_it_is_sent_again(run, monkeypatch, limit, sent_again):
    with monkeypatch.context() as patch:
        if limit:
            patch.setattr(external, limit, 0)
        body = json.dumps(WORSE).encode()
        assert run.raw("events/", body if limit else body[:-9]).status_code == (413 if limit else 400)
    run.post("events/", [*WORSE * sent_again, {"kind": "metric", "values": {"loss": 1}}])
    assert verdict_of(run) == (("inconclusive", None) if sent_again else LOST)


def test_a_gap_in_a_stream_counts(run):
    metric = lines([{"kind": "metric", "values": {"loss": 1}}])
    run.raw(f"events/?spool=a&offset={len(lines(WORSE))}", metric, LINES)
    assert verdict_of(run) == LOST
    assert "never arrived" in run.get("rejections/")["results"][0]["error"]


def test_results_after_the_end_withdraw_the_verdict(run, verify):
    assert verdict_of(run) == ("improved", None)
    nothing_new = [*IMPROVED, completion("validation", "test-0"), completion("evaluation", "unknown")]
    assert run.raw("events/", lines(nothing_new), LINES).status_code == 409
    assert run.get()["verdict"] == "improved"
    assert run.post("events/", WORSE).status_code == 409
    assert (run.get()["verdict"], verdict_of(run)) == ("unavailable", LOST)
    assert "after the run had ended" in run.get("comparison/")["detail"]
    checked = verify(exported(run.client, run))
    assert (checked.status, checked.findings["comparison"]) == (1, None)


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path)
    for path in (folder.report, folder.log.path, folder.events.path):
        path.mkdir(parents=True)
    return folder


def delivered(member, folder):
    run = start(queued_run(member))
    Spools(run.id, folder).deliver(last=True)
    return Run.objects.get(pk=run.pk)


def test_a_workers_spool_that_is_torn_or_lacks_a_part_counts(owner, folder):
    folder.events.append(lines(IMPROVED))
    assert delivered(owner, folder).results_lost == 0
    folder.events.append(lines(WORSE)[:30])
    assert delivered(owner, folder).results_lost == 1
    (folder.events.path / "0").write_bytes(lines(IMPROVED))
    (folder.events.path / "99999").write_bytes(lines(WORSE))
    assert delivered(owner, folder).results_lost == 1


@pytest.mark.parametrize("last", [WORSE[:3], WORSE, WORSE * 2], ids=["shorter", "as long", "longer"])
def test_an_events_file_that_is_overwritten_counts(owner, folder, run, last):
    class Client:
        def send(self, method, route, data, media_type, **query):
            where = "&".join(f"{name}={value}" for name, value in query.items())
            return run.raw(f"events/?{where}", data, media_type).json()

    folder.events_file.with_name("0").symlink_to(folder.events_file)
    on_a_worker, here = EventsFile(folder, Masker([])), FileFeed(Spool(folder.report), "job")
    for events in (scored("evaluation", 16, 20, step=3), last):
        assert run.get()["results_lost"] == 0
        folder.events_file.write_bytes(lines(events))
        on_a_worker.drain()
        here.send(Client(), run.id, final=True)
    assert (delivered(owner, folder).results_lost, verdict_of(run)) == (1, LOST)
