"""What ingest stores does not depend on the order, the batching or the version of Heldout."""

import json
import uuid

import pytest
from django.db import DataError, transaction
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from runs.actions.ingest import ingest
from runs.actions.ingest.rows import bulk_copy
from runs.actions.workers import deliver_events
from runs.models import Attempt, MetricPoint, Run
from runs.protocol.events import EventError
from runs.protocol.parsing import fingerprint, parse_event
from runs.runtimes.masking import Masker
from teams.actions.secrets import set_secret
from tests.support.runs import completion, external_run

quick = settings(derandomize=True, max_examples=40, deadline=None, database=None)
START = {"kind": "task_started", "phase": "baseline", "task_id": "é", "input": {"b": [1e-7, 2**70], "a": None}}
END = completion("baseline", "é", reward=-0.0, output="a\n😀", grading={"answer": 4}, usage={"turns": 1}, tools=[])
METRIC = {"kind": "metric", "step": 3, "values": {"z": 1, "a": "NaN"}}


def lines(events):
    return [json.dumps(event).encode() for event in events]


def test_what_the_first_release_stored_still_tells_its_repeats(owner):
    run = Run.objects.create(id=uuid.UUID(int=1), team=owner.team, kind="external", last_seq=1)
    run.attempts.create(
        id="10a4e911aa826e78ac47e7baf271764d",
        start_fingerprint=bytes.fromhex("a24f4c09285419997b8e7df4b2b4ddd8"),
        completion_fingerprint=bytes.fromhex("dcf0d8570f37252f2a492498079d601e"),
        **{"seq": 1, "phase": "baseline", "task_id": "é", "attempt": 1, "received_at": run.created_at},
    )
    run.metric_series.create(name="z", count=1).points.create(id="f82902c6978940143550cdfaf4aab472", seq=1, value=1)
    report = ingest(run.id, lines([START, END, METRIC, END | {"output": "b"}]))
    assert (report.accepted, report.duplicates, [each["index"] for each in report.rejected]) == (0, 3, [3])


def test_a_fingerprint_is_the_same_in_every_version_and_key_order():
    assert fingerprint(parse_event(END)).hex() == "ec9cdeb6e8bc65c4598e1d50c5037a0c"
    outputs = [{"a": 1, "b": {"c": 2, "d": 3}}, {"b": {"d": 3, "c": 2}, "a": 1}]
    assert len({fingerprint(parse_event(END | {"output": output})) for output in outputs}) == 1
    assert len({fingerprint(parse_event(END | {"reward": each})) for each in (None, "NaN", "Infinity", 0)}) == 4


_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text('a"\\\0é\ud800😀\n', max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("ab\0", max_size=2), inner, max_size=2),
    max_leaves=4,
)


def parsed(item):
    try:
        return repr(parse_event(item))
    except EventError as error:
        return str(error)


@quick
@given(_json, st.booleans())
@example(json.loads("[" * 100 + "1" + "]" * 100), True)
@example([2**64, -(2**64), 1e22, 5e-324, -0.0], True)
def test_bytes_are_read_as_the_standard_parser_reads_them(value, ascii_only):
    line = json.dumps(END | {"output": value}, ensure_ascii=ascii_only).encode(errors="surrogatepass")
    assert parsed(line) == parsed(json.loads(line.decode(errors="replace")))


@quick
@given(st.text('ab"\\/é\n ', min_size=8, max_size=10).map(lambda text: f"é{text}/"), st.data())
def test_a_secret_is_masked_however_json_spells_each_of_its_characters(secret, data):
    spellings = ([json.dumps(each, ensure_ascii=False)[1:-1], f"\\u{ord(each):04X}"] for each in secret)
    spelt = "".join(data.draw(st.sampled_from(each)) for each in spellings)
    if data.draw(st.booleans()):
        spelt = spelt.replace("/", "\\/")
    masked = Masker([secret]).events([b"{}", f'{{"output": "is {spelt}"}}'.encode()])
    assert [json.loads(line) for line in masked] == [{}, {"output": "is [secret]"}]


_identity = {"phase": st.sampled_from(["baseline", "training"]), "step": st.sampled_from([None, 0, 1])}
_number = st.sampled_from([0.5, -0.0, 3, "NaN"])
_start = st.fixed_dictionaries({"input": _json, "message": st.sampled_from([None, "began"])})
_end = st.fixed_dictionaries(
    {
        "outcome": st.sampled_from(["passed", "failed", "scored", "error"]),
        "reward": st.none() | _number,
        "duration_ms": st.sampled_from([None, -0.0, 0.1]),
        "output": _json,
        "grading": st.sampled_from([None, {"answer": "4"}]),
        "usage": st.sampled_from([None, {"turns": 2}]),
    }
)


@st.composite
def histories(draw):
    """Events of which no two disagree."""
    events = []
    for task in range(draw(st.integers(1, 4))):
        shared = draw(st.fixed_dictionaries(_identity)) | {"task_id": task}
        both = [shared | {"kind": "task_started"} | draw(_start), shared | {"kind": "task_completed"} | draw(_end)]
        events += draw(st.sampled_from([both, both[:1], both[1:]]))
        events.append(shared | {"kind": "metric", "step": task, "values": {"a": draw(_number), "b": task}})
    return lines(events)


def stored(run):
    """As text, where NaN equals itself and -0.0 is not 0.0. Only what records the order of arrival is left out."""
    attempts = run.attempts.values(*(field.name for field in Attempt._meta.fields), "trace__content")
    points = MetricPoint.objects.filter(series__run=run).values("series__name", "series__phase", "step", "value")
    tables = [attempts, points, *(rows.values() for rows in (run.phase_tallies, run.step_tallies, run.metric_series))]
    of_arrival = {"id", "run", "run_id", "seq", "received_at", "first_at", "last_at", "last_value"}
    return [
        sorted(repr({name: row[name] for name in row if name not in of_arrival}) for row in rows) for rows in tables
    ]


def test_any_order_and_any_batching_store_the_same_rows_and_counters(owner):
    @settings(quick, max_examples=10, phases=[Phase.generate])
    @given(histories(), st.randoms(use_true_random=False))
    def check(events, chance):
        whole, pieces = (Run.objects.create(team=owner.team, kind="external") for _ in range(2))
        assert ingest(whole.id, events).accepted == len(events)
        left = chance.sample(events * 2, 2 * len(events))
        while left:
            size = chance.randint(1, 4)
            assert ingest(pieces.id, left[:size]).rejected == []
            del left[:size]
        assert stored(pieces) == stored(whole)
        pieces.refresh_from_db()
        assert (pieces.events_accepted, pieces.events_duplicate) == (len(events), len(events))

    check()


def test_a_row_that_copy_refuses_raises_djangos_error_which_the_supervisor_handles(db):
    with pytest.raises(DataError), transaction.atomic():
        bulk_copy(MetricPoint, [MetricPoint(source="x" * 257)])


def attempts(numbers):
    return [completion("training", number, step=1, output="4") for number in numbers]


def metrics(numbers):
    return [{"kind": "metric", "step": number, "values": {"loss": 1, "kl": 2}} for number in numbers]


@pytest.mark.parametrize(("events", "queries"), [(attempts, 10), (metrics, 8)])
def test_a_batch_takes_the_same_few_queries_whatever_its_size(api, owner, django_assert_num_queries, events, queries):
    """Two of them begin and end the transaction. HTTP adds the token, the run's team and the secrets."""
    run, client = external_run(owner), api(owner)
    for name in ("ONE", "TWO"):
        set_secret(owner, name, f"the value of {name}")
    route = f"/api/v1/runs/{run.id}/events/"
    client.post(route, events([0]))
    with django_assert_num_queries(queries):
        deliver_events(run.id, lines(events([1])), 0, 1)
    with django_assert_num_queries(queries + 3):
        assert client.post(route, events(range(2, 200))).json()["accepted"] == 198


def test_a_points_id_is_the_same_in_every_version(owner):
    run = Run.objects.create(id=uuid.UUID(int=1), team=owner.team, kind="external")
    ingest(run.id, lines([METRIC]))
    assert MetricPoint.objects.get(series__name="z").id.hex == "00000100000003f120aa54f12e995469"


def test_repeats_are_told_among_series_of_an_earlier_version_and_new_ones(owner):
    run = external_run(owner)
    run.metric_series.create(name="old")
    steps = (5, 1, 2**32 + 1)
    shapes = (["old"], ["new"], ["new", "old"])
    events = lines(
        {"kind": "metric", "step": at, "values": dict.fromkeys(names, 1)} for at in steps for names in shapes
    )
    assert [ingest(run.id, batch).accepted for batch in (events[:4], events[2:], events)] == [4, 5, 0]
    assert dict(run.metric_series.values_list("name", "count")) == {"old": 6, "new": 6}


def test_a_large_batch_of_metrics_finds_a_repeat_wherever_it_lies(owner):
    for repeated in (100, 150, 199):
        run = external_run(owner)
        ingest(run.id, lines(metrics([99, repeated, 200])))
        report = ingest(run.id, lines(metrics(range(100, 200))))
        assert (report.accepted, report.duplicates) == (99, 1)
