import asyncio
import itertools
import time
from types import SimpleNamespace

import pytest

from environments.harbor.suite.generator import generate
from environments.harnesses import engine as calls
from environments.harnesses.check import check_task, scripted_answer, scripted_policy, shell_call
from environments.harnesses.definition import Shell, shipped_harnesses
from environments.harnesses.engine import TooLong
from scripts.install_harnesses import ONE_FOR_EACH_API
from tests.support.harnesses import play


def outcome(played):
    return played.judgement.outcome, played.judgement.reward


def always(command):
    async def policy(call):
        return scripted_answer(call, shell_call(Shell(tool="bash"), command, len(call.messages)))

    return policy


def test_the_tested_harnesses_cover_the_four_apis():
    assert {shipped_harnesses()[name].api for name in ONE_FOR_EACH_API} == {"chat", "responses", "messages", "gemini"}


@pytest.mark.parametrize("name", ONE_FOR_EACH_API)
def test_a_real_harness_solves_a_task_through_the_proxy(harnesses, name):
    task = generate("sort_lines", "1")
    [played] = play(name, tasks=[task])
    assert outcome(played) == ("passed", 1), played.judgement.reason
    messages = played.capture.messages
    assert any(task.instruction in message["content"] for message in messages)
    assert [message["role"] for message in messages if message["role"] in ("assistant", "tool")] == [
        "assistant",
        "tool",
        "assistant",
    ]


@pytest.mark.parametrize(("name", "answered"), [("codex", 0), ("pi-minimal", 1)])
def test_an_outage_of_the_policy_is_an_error_even_after_the_work_is_done(harnesses, name, answered):
    numbers = itertools.count()

    async def failing(call):
        if next(numbers) >= answered:
            raise ConnectionError("The engine is down.")
        return await scripted_policy(call)

    [played] = play(name, failing)
    assert outcome(played) == ("error", None)
    assert "The engine is down." in played.judgement.reason


def test_a_harness_that_never_calls_the_model_is_an_error_whatever_its_exit_code(own_harness):
    [played] = play(own_harness("console.log('Nothing to do.')"))
    assert outcome(played) == ("error", None)
    assert "exited with code 0" in played.judgement.reason and "Nothing to do." in played.judgement.reason


def test_a_model_that_never_stops_fails_at_the_turn_limit_without_having_seen_the_tests(harnesses):
    [played] = play("pi-minimal", always("find /tests /solution -type f | wc -l"), limits={"turns": 3})
    assert outcome(played) == ("failed", 0)
    assert played.judgement.reason.startswith("The harness was ended at its limit of 3 turns.")
    said = [(each["role"], each["content"].strip()) for each in played.capture.messages[2:]]
    assert said == [("assistant", ""), ("tool", "0"), ("assistant", ""), ("tool", "0"), ("assistant", "")]


@pytest.mark.parametrize(("fitting", "expected"), [(0, "error"), (1, "failed")])
def test_a_full_context_is_the_models_failure_unless_the_first_prompt_filled_it(own_harness, fitting, expected):
    numbers = itertools.count()

    async def policy(call):
        if next(numbers) >= fitting:
            raise TooLong("Full.")
        return await always("true")(call)

    [played] = play(own_harness(), policy)
    assert played.judgement.outcome == expected


def test_side_calls_are_left_out_and_each_sampled_token_is_marked_once(own_harness):
    script = """
    await ask([{ role: "user", content: "Give this a title." }]);
    const first = await ask([task], bash), result = act(first);
    await ask([task, first, result], bash);
    await ask([task, first, result, { role: "user", content: "A fork." }], bash);
    await ask([{ role: "user", content: "A summary." }, first, result], bash);
    """
    answers = []

    async def policy(call):
        answers.append(await scripted_policy(call))
        return answers[-1]

    [played] = play(own_harness(script), policy)
    sequences = played.capture.sequences
    marked = [token for each in sequences for token in itertools.compress(each.token_ids, each.loss_mask)]
    assert (outcome(played), len(sequences), len(answers)) == (("passed", 1), 3, 5)
    assert marked == [token for answer in answers[1:] for token in answer.token_ids]
    assert "title" not in str(played.capture.messages)


def test_a_rollout_waits_for_no_others_turn_and_keeps_its_own_task(own_harness):
    tasks, later_turns, others_are_done = [check_task() for _ in range(4)], [], asyncio.Event()

    async def policy(call):
        if call.trial.task is tasks[0]:
            await asyncio.wait_for(others_are_done.wait(), 120)
        elif len(call.messages) > 1:
            later_turns.append(call)
            if len(later_turns) == 3:
                others_are_done.set()
        return await scripted_policy(call)

    played = play(own_harness(), policy, tasks)
    assert [outcome(each) for each in played] == [("passed", 1)] * 4
    assert [each.capture.messages[0]["content"] for each in played] == [task.instruction for task in tasks]


def test_waiting_for_the_model_costs_a_rollout_no_time(own_harness, monkeypatch):
    waits = []
    monkeypatch.setattr(calls, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + sum(waits)))

    async def slow(call):
        waits.append(86_400)
        return await scripted_policy(call)

    [played] = play(own_harness(), slow)
    assert (outcome(played), played.judgement.reason) == (("passed", 1), "The tests gave a reward of 1.")


def test_an_instruction_reaches_the_model_as_it_was_written(own_harness):
    text = "--help 'a' \"b\" $(true) ${key} é\n\\n"
    [played] = play(own_harness(), tasks=[check_task().model_copy(update={"instruction": text})])
    assert played.capture.messages[0]["content"] == text


def test_a_rollouts_key_does_not_open_the_proxys_own_routes(own_harness):
    script = (
        "await ask([{ role: 'user', content: String((await fetch(url + '/sessions', { headers })).status) }], bash);"
    )
    [played] = play(own_harness(script))
    assert played.capture.messages[0]["content"] == "401"
