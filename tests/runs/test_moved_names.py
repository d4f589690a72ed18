import pytest

from tests.support.runs import external_run


def test_released_names_work_from_their_old_modules():
    from recipes.definition import Grader
    from recipes.queries.catalog import get_recipe
    from runs.protocol.events import fingerprint, parse_event
    from runs.protocol.results import canonical_json
    from runs.queries import curves, reward_curve

    event = parse_event(b'{"kind": "task_started", "phase": "baseline", "task_id": 7}')
    assert (event.task_id, len(fingerprint(event))) == ("7", 16)
    assert canonical_json({"b": 1, "a": 2}) == b'{"a":2,"b":1}'
    assert isinstance(get_recipe("arithmetic-135m").grader, Grader)
    assert curves.step_buckets is reward_curve.step_buckets
    with pytest.raises(ImportError):
        from runs.protocol.events import never_there  # noqa: F401


def test_the_released_metric_writer_stores_each_event_once(owner):
    from runs.actions.ingest.metrics import MetricWriter
    from runs.protocol.events import parse_event

    run = external_run(owner)
    events = [parse_event(b'{"kind": "metric", "step": %d, "values": {"loss": 0.5}}' % step) for step in (1, 2, 1)]
    writer = MetricWriter(run, events)
    assert [writer.add(event) for event in events] == [True, True, False]
    writer.save()
    assert list(run.metric_series.values_list("name", "count", "last_value")) == [("loss", 2, 0.5)]
