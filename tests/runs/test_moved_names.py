import pytest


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
