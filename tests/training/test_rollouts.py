import asyncio
import json
from concurrent.futures import Future
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace

import pytest
from transformers import AutoTokenizer
from trl.chat_template_utils import qwen2_5_chat_template, qwen3_chat_template

from environments.episodes import Task
from environments.host.client import HostedEnvironment
from recipes.definition import Prompt
from training.chat import Chat, read_tool_calls
from training.episodes import EpisodeDriver, TokenPolicy
from training.loop import health_of
from training.rollouts import Group
from training.workers import RolloutWorkers

END = "<|im_end|>"
PARAMETERS = {"type": "object", "properties": {"digit": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "guess", "description": "Tries a digit.", "parameters": PARAMETERS}}
TEMPLATES = {"smollm2": None, "qwen2.5": qwen2_5_chat_template, "qwen3": qwen3_chat_template}


def call(digit):
    return f'<tool_call>\n{{"name": "guess", "arguments": {{"digit": {digit}}}}}\n</tool_call>'


class Reciting:
    """Gives an episode's nth turn the nth reply, a character a token, which is not how a tokenizer would."""

    together = nullcontext

    def __init__(self, tokenizer, replies):
        self.tokenizer, self.replies, self.turns = tokenizer, replies, []

    def submit(self, prompt, decoding, seed):
        self.turns.append(self.tokenizer.decode(prompt).count("<|im_start|>assistant") - 1)
        text = self.replies[self.turns[-1] % len(self.replies)]
        pieces = [text] if "tool_call" in text else [*text.removesuffix(END), *[END] * text.endswith(END)]
        ids = [token for piece in pieces for token in self.tokenizer.encode(piece)][: decoding.max_new_tokens]
        (future := Future()).set_result(decoding.completion(ids, [-0.5] * len(ids)))
        return future


def played(hosted, chat, sampler, tasks, attempts=1, context=8192):
    async def play_all():
        return await asyncio.gather(*(driver.play(Group(task, attempts, 1.0)) for task in tasks))

    with closing(RolloutWorkers(sampler)) as workers:
        driver = EpisodeDriver(hosted, TokenPolicy(chat, workers, frozenset({2}), context))
        groups = workers.submit(play_all()).result()
    return [replace(rollout, group=number) for number, group in enumerate(groups) for rollout in group]


@pytest.fixture(scope="module")
def tokenizers(real_model_folder):
    found = {name: AutoTokenizer.from_pretrained(real_model_folder) for name in TEMPLATES}
    for name, template in TEMPLATES.items():
        found[name].chat_template = template or found[name].chat_template
    return found


@pytest.fixture
def play(tokenizers, guessing):
    def play(tasks, replies, attempts=1, settings=None, template="smollm2", context=8192, **limits):
        tokenizer = play.tokenizer = tokenizers[template]
        hosted = hosts.enter_context(HostedEnvironment("guessing", "digit", settings))
        chat = Chat(tokenizer, Prompt(system="Guess.", max_new_tokens=40, **limits))
        play.sampler = Reciting(tokenizer, replies)
        return played(hosted, chat, play.sampler, tasks, attempts, context)

    with ExitStack() as hosts:
        yield play


def sampled(row):
    return [token for token, own in zip(row.completion_ids, row.loss_mask, strict=True) if own]


def test_turns_join_into_the_templates_own_text_with_the_environments_tokens_masked(play):
    short, long = play([Task("One.", "1"), Task("Three.", "3")], [f"1{END}", "two", f"3{END}"])
    assert sorted(play.sampler.turns) == [0, 0, 1, 2]
    [row], tokenizer = long.rows, play.tokenizer
    assert tokenizer.decode(row.token_ids) == tokenizer.apply_chat_template(long.messages, tokenize=False).rstrip()
    assert tokenizer.convert_ids_to_tokens(sampled(row)) == ["1", END, "t", "w", "o", "3", END]
    assert short.rows[0].loss_mask == [1, 1]
    assert [message.get("reward") for message in long.messages[2::2]] == [-0.25, -0.25, 1]
    assert (long.judgement.reward, long.usage.turns, long.usage.completion_tokens) == (0.5, 3, 7)


def test_an_episode_that_cannot_start_or_ends_its_process_is_an_error_and_stays_out_of_the_figures(play):
    tasks = [Task("broken", "1"), Task("fatal", "1"), Task("One.", "1"), Task("Two.", "2")]
    rollouts = play(tasks, [f"1{END}", "2"], attempts=2, settings={"fault": "exits"})
    assert [rollout.group for rollout in rollouts] == [0, 0, 1, 1, 2, 2, 3, 3]
    assert "ConnectionError: no server" in rollouts[0].judgement.reason
    for rollout in rollouts[:4]:
        assert (rollout.judgement.outcome, rollout.judgement.reward, rollout.rows) == ("error", None, [])
    assert health_of([replace(rollout, seconds=2) for rollout in rollouts], step=3) == {
        "reward": 0.875,
        "no_contrast_share": 1,
        "truncation_rate": 0.5,
        "completion_length": 2.5,
        "turns": 1.5,
        "entropy": 0.5,
        "tokens_per_second": 5,
        "staleness": 2,
    }


def test_an_episode_that_waits_in_its_environment_holds_up_no_turn_of_another(play):
    # The first task's step returns only once the other episode has taken all three of its turns.
    tasks = [Task("waits", "1"), Task("releases", "3")]
    rollouts = play(tasks, [f"1{END}", f"2{END}", f"3{END}"], settings={"concurrency": 2})
    assert [(each.judgement.outcome, each.usage.turns) for each in rollouts] == [("passed", 1), ("passed", 3)]


def test_running_out_of_turns_fails_and_a_group_is_played_within_the_environments_capacity(play):
    rollouts = play([Task("Never.", "9")], [f"1{END}"], attempts=3, settings={"capacity": 2}, max_turns=2)
    # The third begins only when one of the others has had both of its turns.
    assert (sorted(play.sampler.turns), play.sampler.turns[:3].count(0)) == ([0, 0, 0, 1, 1, 1], 2)
    for rollout in rollouts:
        assert (rollout.judgement.outcome, rollout.judgement.reward) == ("failed", -0.5)
        assert rollout.judgement.reason == "The episode had not ended after 2 turns."
        assert rollout.rows[0].loss_mask[-1] == 1


@pytest.mark.parametrize("limits", [{"context": 50, "max_episode_tokens": 900}, {"max_episode_tokens": 50}])
def test_no_conversation_outgrows_its_limit_or_the_models_context(play, limits):
    cut, unasked = play([Task("Never.", "9"), Task("Too long. " * 50, "9")], [f"1{END}", "x" * 40], **limits)
    assert len(cut.rows[0].token_ids) == 50
    assert (unasked.rows, unasked.last_reply) == ([], None)
    for rollout in (cut, unasked):
        assert rollout.judgement.outcome == "failed"
        assert rollout.judgement.reason == "The limit of 50 tokens left no room for a reply."


@pytest.mark.parametrize("template", TEMPLATES)
def test_tools_are_offered_called_and_answered_whether_or_not_the_template_knows_them(play, template):
    replies = [f"{call(1)}{END}", f"<tool_call>{{oops</tool_call>{END}", f"Now.\n{call(7)}{END}"]
    [rollout] = play([Task("Seven.", "7")], replies, settings={"tools": [TOOL]}, template=template)
    assert (rollout.judgement.outcome, rollout.usage.tool_calls, rollout.tools) == ("passed", 2, [TOOL])
    first, result, unreadable, _, last = rollout.messages[2:]
    assert first["tool_calls"][0]["function"] == {"name": "guess", "arguments": '{"digit": 1}'}
    assert result["tool_call_id"] == first["tool_calls"][0]["id"] != last["tool_calls"][0]["id"]
    assert (unreadable["content"], last["content"]) == ("<tool_call>{oops</tool_call>", "Now.")
    [row], chat = rollout.rows, Chat(play.tokenizer, Prompt(system="", max_new_tokens=1))
    text = play.tokenizer.decode(row.token_ids)
    assert "Tries a digit." in text
    assert ("<tools>" in text) == (template != "smollm2")
    assert "<tool_response>\nNo.\n</tool_response>" in text
    assert play.tokenizer.decode(sampled(row)) == "".join(replies)
    # A harness sends the whole conversation again, and its turns join only if that gives the same tokens.
    again = chat.prompt_ids(rollout.messages[:-1], [TOOL])
    assert again == row.token_ids[: len(again)]
    assert chat.read(again, chat.reply_ids(last), [TOOL])["tool_calls"] == last["tool_calls"]


@pytest.mark.parametrize(
    "inside", ["", "[]", '{"name": 3}', '{"name": "a", "arguments": []}', pytest.param("[" * 100_000, id="deep")]
)
def test_a_call_that_cannot_be_read_stays_text_beside_one_that_can(inside):
    broken = f"<tool_call>{inside}</tool_call>"
    assert read_tool_calls(broken + call(4)) == (broken, [json.loads(call(4).splitlines()[1])])


def test_a_tasks_own_system_prompt_follows_the_recipes(tokenizers):
    own = [{"role": "system", "content": "Own."}, {"role": "user", "content": "?"}]
    chats = [Chat(tokenizers["smollm2"], Prompt(system=text, max_new_tokens=1)) for text in ("Ours.", "")]
    assert [chat.opening(own)[0]["content"] for chat in chats] == ["Ours.\n\nOwn.", "Own."]
    assert chats[1].opening(own[1:]) == own[1:]
