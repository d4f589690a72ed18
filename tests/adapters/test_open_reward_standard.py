"""Real servers on ors-sdk."""

import json
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sse_starlette import ServerSentEvent

from environments import media
from environments.adapters.registry import open_environment
from environments.adapters.servers import server_events
from environments.episodes import EnvironmentFailure, Reply, Split
from environments.host.client import HostedEnvironment
from environments.splits import scored_tasks, training_tasks
from tests.adapters.playing import assert_script_passes_and_silence_fails, calling, first, played, results
from tests.media.files import png

ADAPTER = "open_reward_standard"
APP = "tests.adapters.ors_apps:app"


@pytest.fixture
def opened(server):
    return lambda name, **more: open_environment(ADAPTER, name, {"url": server.url, **more}, None)


def response(environment, reply):
    with closing(environment.episode(first(environment, 1)[0])) as episode:
        episode.start()
        return episode.step(reply)


def test_a_scripted_player_passes_sums_and_a_silent_one_fails(server):
    options = {"url": server.url, "pass_at": 1, "answer_tool": "submit", "answer_field": "answer"}
    with HostedEnvironment(ADAPTER, "sums", options) as sums:
        assert_script_passes_and_silence_fails(sums, first(sums, 10))


def test_a_prompt_and_a_tools_result_may_be_pictures(opened):
    pictures = opened("pictures")
    tasks = first(pictures, 2)
    assert ([task.prompt for task in tasks], tasks[0].id != tasks[1].id) == (["Sum?"] * 2, True)
    assert [part["type"] for part in tasks[0].opening[0]["content"]] == ["image", "text"]
    [zoomed] = response(pictures, calling(("zoom", {}))).messages[0]["content"]
    assert media.read(zoomed) == png(1, (200, 200))
    [blind] = response(opened("pictures", text_only=True), calling(("zoom", {}))).messages
    assert blind["content"] == "[image left out]"


def test_the_servers_test_split_is_held_out_and_never_trained_on(opened):
    sums = opened("sums")
    assert {task.data["split"] for task in scored_tasks(sums, Split.HELD_OUT, 3)} == {"test"}
    assert {task.data["split"] for task in training_tasks(sums, 1, 3)} == {"train"}
    for split in (Split.QUALIFICATION, Split.VALIDATION):
        [task] = scored_tasks(sums, split, 1)
        assert (task.data["split"], task.split) == ("train", split)
    assert {task.split for task in opened("workshop").tasks(0)} == {None}


def test_the_answers_in_the_task_list_reach_neither_the_model_nor_the_evidence(opened):
    workshop = opened("workshop", hidden=["answer"])
    tasks = list(workshop.tasks(0))
    assert len({task.id for task in tasks}) == 3
    with closing(workshop.episode(tasks[0])) as episode:
        seen = repr([tasks, episode.start(), episode.tools()])
    assert "count_sessions" in seen
    assert not any(answer in seen for answer in ("7301", "7302", "7303"))


def test_a_call_after_the_end_is_neither_sent_nor_paid(opened):
    workshop = opened("workshop", pass_at=1)
    guesses = [("submit", {"answer": answer}) for answer in ("0", "7301", "7302", "7303")]
    judgement = response(workshop, calling(*guesses))
    assert (judgement.outcome, judgement.reward, len(judgement.last_turn.messages)) == ("failed", 0.0, 1)


def test_sessions_are_deleted(opened):
    workshop = opened("workshop")
    assert len(list(workshop.tasks(0))) == 3
    assert response(workshop, calling(("count_sessions", ""))).messages[0]["content"] == "1"


def test_a_long_result_arrives_whole(opened):
    text = " " * 9000 + "\u2028é\n" * 2000
    assert response(opened("workshop"), calling(("echo", {"text": text}))).messages[0]["content"] == text


def test_bad_arguments_are_told_to_the_model_and_a_reply_with_no_call_or_no_end_fails(opened):
    workshop = opened("workshop")
    assert "validation error" in response(workshop, calling(("echo", {}))).messages[0]["content"]
    assert response(workshop, Reply("7301")).outcome == "failed"
    assert "cut off" in response(opened("workshop", answer_tool="submit"), Reply("7301", truncated=True)).reason


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("other", {}, "no environment other. It has: sums, workshop, pictures"),
        ("sums", {"splits": {"dev": "held_out"}}, "no split dev"),
        ("sums", {"hidden": ["secret"]}, "no hidden field secret"),
        ("workshop", {"answer_tool": "crash"}, "not a tool that takes one text"),
        ("sums", {"pass": 1}, "no setting pass"),
        ("sums", {"sessions": 0}, "setting sessions is not valid"),
    ],
)
def test_what_cannot_work_is_named(opened, name, options, message):
    with pytest.raises(EnvironmentFailure, match=message):
        response(opened(name, **options), Reply(""))


def test_a_tool_that_raises_and_a_server_that_dies_are_errors_and_no_zero(server):
    with HostedEnvironment(ADAPTER, "workshop", {"url": server.url, "pass_at": 1}) as workshop:
        task = first(workshop, 1)[0]
        crashed, episodes = played(workshop, task, calling(("crash", {}))), workshop.start([task])
        server.kill()
        workshop.step(episodes, [calling(("submit", {"answer": "7301"}))])
        assert results([crashed, *episodes, *workshop.start([task])]) == [("error", None)] * 3
    assert "disk is full" in crashed.judgement.reason


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(st.text()), st.sampled_from(["\n", "\r\n", "\r"]))
def test_events_are_read_as_the_servers_library_wrote_them(texts, separator):
    events = [("chunk", f" {json.dumps(text, ensure_ascii=False)} ") for text in texts]
    stream = [ServerSentEvent(comment="ping", sep=separator)]
    stream += [ServerSentEvent(data, event=name, sep=separator) for name, data in events]
    assert server_events(b"".join(event.encode() for event in stream).decode()) == events
