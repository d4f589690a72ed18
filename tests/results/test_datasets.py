import json

import pytest

from tests.evidence.builders import managed_run, reported_run
from tests.support.runs import completion, external_run

CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
TOOLS = [{"type": "function", "function": {"name": "look"}}]


def downloaded(client, run):
    response = client.get(f"/api/v1/runs/{run.id}/dataset.jsonl")
    assert response.status_code == 200, response.content
    return [json.loads(line) for line in response.getvalue().splitlines()]


def test_only_distinct_passed_training_conversations_are_in_a_dataset(member, client):
    episode = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": None, "tool_calls": [CALL], "reward": 0.5},
        {"role": "tool", "tool_call_id": "1", "content": "A cat."},
        {"role": "assistant", "content": "A cat."},
        {"role": "user", "content": "Right."},
    ]
    events = [
        completion("training", "kept", input="Ünï?", output="007"),
        completion("training", "kept", attempt=2, input="Ünï?", output="007"),
        completion("training", "tools", messages=episode, tools=TOOLS),
        completion("training", "wrong", "failed", input="A?", output="no"),
        completion("training", "same-id", input="B?", output="b"),
        completion("training", "same-text", input="C?", output="c"),
        completion("evaluation", "same-id", input="Other words", output="b"),
        completion("baseline", "other-id", input="C?", output="c"),
        *(
            completion("training", f"odd-{number}", **trace)
            for number, trace in enumerate(
                [
                    {"messages": 7},
                    {"messages": [1]},
                    {"messages": {"role": "user"}},
                    {"input": {"a": 1}, "output": "x"},
                    {"output": "x"},
                ]
            )
        ),
    ]
    simple, with_tools = downloaded(client, reported_run(member, events))
    said = [{"role": "user", "content": "Ünï?"}, {"role": "assistant", "content": "007"}]
    assert simple == {"task_id": "kept", "messages": said}
    del episode[1]["reward"]
    assert with_tools == {"task_id": "tools", "messages": episode[:4], "tools": TOOLS}


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        (lambda member: managed_run(member, traces=False).id, 409, "kept no traces"),
        (lambda member: reported_run(member, []).id, 409, "no training attempt that passed"),
        (lambda member: reported_run(member, [completion("training", "a", output="b")]).id, 409, "nothing to learn"),
        (lambda member: external_run(member).id, 409, "has not ended"),
        (lambda member: "yesterday's", 400, "has no run"),
    ],
)
def test_a_recipe_is_refused_a_run_that_has_nothing_to_learn_from(source, status, words, member, client):
    body = {"id": "warm", "environment": {"catalog": "reasoning-gym.chain_sum"}}
    response = client.post("/api/v1/recipes/", body | {"warm_start": {"source": "run", "run": str(source(member))}})
    assert (response.status_code, response.json()["field"]) == (status, "warm_start.run")
    assert words in response.json()["detail"]
