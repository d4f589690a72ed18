import pytest

from runs.actions.ingest import ingest
from tests.pages.reading import address, links, text_of
from tests.support.runs import completion, external_run


@pytest.fixture
def run(owner):
    return external_run(owner)


@pytest.fixture
def client(web, viewer):
    return web(viewer)


def test_chips_count_what_choosing_them_would_list(run, client):
    outcomes = ["passed", "failed", "failed"]
    ingest(run.id, [completion("baseline", n, outcome) for n, outcome in enumerate(outcomes)])
    ingest(run.id, [completion("evaluation", 0, "failed"), {"kind": "task_started", "phase": "baseline", "task_id": 9}])
    page = text_of(client.get(address("attempts", run), {"phase": "baseline", "outcome": "failed"}))
    assert "Remove filter Baseline 2 Evaluation 1 Passed 1 Remove filter Failed 2 In progress 1" in page
    assert "Baseline 1 Evaluation 1 Passed 1 Failed 1" in text_of(client.get(address("attempts", run), {"task_id": 0}))


def test_pages_and_neighbours_keep_the_filter(run, client, django_assert_num_queries):
    ingest(run.id, [completion("training", n, "failed" if n % 2 else "passed") for n in range(120)])
    with django_assert_num_queries(6):
        first = client.get(address("attempts", run), {"outcome": "failed"})
    second = client.get(links(first, 'rel="next"')[0])
    rows = links(first, "data-row") + links(second, "data-row")
    assert rows == [address("attempt", run, seq) + "?outcome=failed" for seq in range(2, 121, 2)]
    page = client.get(rows[1])
    assert links(page, 'rel="prev"') + links(page, 'rel="next"') == [rows[0], rows[2]]
    assert not links(client.get(rows[-1]), 'rel="next"')
    assert links(client.get(rows[1] + "&sort=-seq"), 'rel="next"') == [rows[0] + "&sort=-seq"]


def test_the_result_comes_above_the_transcript(run, client):
    grading = {"task": "2 + 2", "expected": "4", "answer": "0", "reason": "It is not 4."}
    messages = [{"role": "assistant", "content": [{"type": "text", "text": "Zero."}], "tool_calls": ["calc"]}]
    ingest(run.id, [completion("baseline", "a", "failed", reward=0, grading=grading, messages=messages)])
    page = text_of(client.get(address("attempt", run, 1)))
    result = "Extracted answer 0 Expected answer 4 Reward 0 Grader's reason It is not 4."
    assert f'{result} Transcript ATIF Assistant Zero. {{ "tool_calls": [ "calc" ] }}' in page


def test_long_messages_start_collapsed_and_many_are_paged(run, client):
    messages = [{"role": "user", "content": "x" * 2000}] + [
        {"role": "user", "content": f"turn {n}."} for n in range(60)
    ]
    ingest(run.id, [completion("baseline", "a", messages=messages)])
    first = client.get(address("attempt", run, 1))
    assert "All 2,000 characters" in text_of(first)
    assert "turn 59." not in text_of(first)
    assert "turn 59." in text_of(client.get(links(first, 'rel="next"')[0]))


@pytest.mark.parametrize("trace", [7, "text", [], [1, None], [{"role": None}], {"role": "x"}, [{"role": "a", "b": 1}]])
def test_a_trace_of_any_shape_is_shown(run, client, trace):
    ingest(run.id, [completion("baseline", "a", messages=trace)])
    assert "No transcript" not in text_of(client.get(address("attempt", run, 1)))


@pytest.mark.parametrize("query", ["phase=train", "step=x", "cursor=x", "q=%00"])
def test_a_filter_that_cannot_be_read_is_refused(run, client, query):
    assert client.get(f"{address('attempts', run)}?{query}").status_code == 400


def test_a_transcript_shows_turns_tool_calls_and_rewards(run, client):
    def call(arguments):
        return [{"id": "c", "type": "function", "function": {"name": "bash", "arguments": arguments}}]

    messages = [
        {"role": "user", "content": "List."},
        {"role": "assistant", "content": None, "tool_calls": call('{"command": "ls <b>\\npwd"}'), "reward": 0},
        {"role": "tool", "tool_call_id": "c", "content": "a.txt"},
        {"role": "assistant", "content": "Done.", "tool_calls": call("{oops"), "reward": 0.5},
    ]
    usage = {"turns": 2, "tool_calls": 2, "prompt_tokens": 1200}
    ingest(run.id, [completion("baseline", "a", input="List.", output="Done.", messages=messages, usage=usage)])
    page = text_of(client.get(address("attempt", run, 1)))
    assert (
        "Transcript ATIF User List. Assistant Turn 1 Calls bash command ls <b> pwd Reward 0 Tool bash a.txt "
        "Assistant Turn 2 Done. Calls bash unreadable {oops Reward 0.5 Phase"
    ) in page
    assert "Turns 2 Tool calls 2 Tokens in 1,200 Tokens out not reported" in page


@pytest.mark.parametrize("usage", ["high", {"turns": -1}, {"cost": 3}])
def test_a_usage_of_another_shape_does_not_cost_the_event(run, usage):
    assert ingest(run.id, [completion("baseline", "a", usage=usage)]).accepted == 1
    assert run.attempts.get().usage is None
