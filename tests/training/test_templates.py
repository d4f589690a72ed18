"""Every chat template that TRL bundles, and models that have none."""

import re
from importlib.resources import files

import pytest
from tokenizers import AddedToken
from transformers.utils import chat_template_utils

from environments.graders.reading import without_thinking
from recipes.chat_format import PLAIN_TEMPLATE
from recipes.definition import Prompt
from tests.training.families import family_policy, family_tokenizer
from tests.training.jobs import request_for, run
from tests.training.tiny import tiny_policy
from training.chat import Chat, end_of_turn_id
from training.samplers.base import Decoding, StopText
from training.samplers.tree import TreeSampler

FOLDER = files("trl") / "chat_templates"
# The others are TRL's own variants, or are for models that take pictures.
NAMES = sorted(
    path.name.removesuffix(".jinja")
    for path in FOLDER.iterdir()
    if path.name.endswith(".jinja") and not re.search("training|idefics|llava|smolvlm", path.name)
)
MARK = re.compile(r"<[|｜][^<>\s'\"]*>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]|</?(?:think|assistant)>")
SYSTEM, QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 5 + 7?"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Adds.",
            "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "A."}}},
        },
    }
]
CALL = {"id": "call_1_0", "type": "function", "function": {"name": "add", "arguments": '{"a": 5}'}}


def chat_with(name, **options):
    """Over a byte tokenizer that has a special token for each of the template's marks."""
    tokenizer = family_tokenizer("gemma2")
    tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text("utf-8") if name else PLAIN_TEMPLATE
    marks = sorted(set(MARK.findall(tokenizer.chat_template)))
    tokenizer.add_tokens([AddedToken(mark, special="think" not in mark, normalized=False) for mark in marks])
    return Chat(tokenizer, Prompt(system="", max_new_tokens=80, template_options=options))


@pytest.mark.parametrize("name", [*NAMES, None])
def test_a_conversation_keeps_its_system_prompt_its_turns_and_its_tools_on_any_day(name, monkeypatch):
    chat = chat_with(name)
    decode, prompt = chat.tokenizer.decode, chat.prompt_ids([SYSTEM, QUESTION])
    assert re.search(r"Be brief\..*5 \+ 7", decode(prompt), re.DOTALL)
    reply = chat.reply_ids({"role": "assistant", "content": "12"})
    assert without_thinking(chat.read(prompt, reply)["content"]) == "12"
    # GLM's turns end where the next one's mark begins, which its configuration declares.
    assert end_of_turn_id(chat.tokenizer) in reply or name.startswith("glm")
    bridge = decode(chat.bridge_ids(reply, [{"role": "user", "content": "Sure?"}]))
    assert ("Sure?" in bridge, "Be brief" in bridge, "HELDOUT" in bridge) == (True, False, False)
    assert "add" in decode(chat.prompt_ids([SYSTEM, QUESTION], TOOLS))
    result = {"role": "tool", "tool_call_id": CALL["id"], "content": "It is 12"}
    bridge = decode(chat.bridge_ids(reply, [result], [CALL]))
    assert ("It is 12" in bridge, "HELDOUT" in bridge) == (True, False)
    monkeypatch.setattr(chat_template_utils, "datetime", None)
    assert chat.prompt_ids([SYSTEM, QUESTION]) == prompt
    assert name != "llama3_2" or "Today Date: 01 Jan 2026" in decode(prompt)


@pytest.mark.parametrize(
    ("name", "options", "thinking", "answer"),
    [
        ("gptoss", {}, "<|channel|>analysis<|message|>11?", "<|end|><|start|>assistant<|channel|>final<|message|>12"),
        ("gemma4", {"enable_thinking": True}, "<|channel>thought\n11?", "<channel|>12"),
        ("mistral_medium_3_5", {}, "[THINK]11?", "[/THINK]12"),
    ],
)
def test_thinking_in_a_models_own_marks_is_saved_and_never_graded(name, options, thinking, answer):
    chat = chat_with(name, **options)
    prompt = chat.prompt_ids([QUESTION])
    for said, graded in ((thinking + answer, "12"), (thinking, "")):
        content = chat.read(prompt, chat.tokenizer.encode(said))["content"]
        assert ("11?" in content, without_thinking(content)) == (True, graded)


@pytest.mark.parametrize(
    "header",
    ["<|channel|>commentary to=functions.add <|constrain|>json", " to=functions.add<|channel|>commentary json"],
)
def test_gpt_oss_calls_a_tool_and_gets_its_result(header):
    chat = Chat(family_tokenizer("gpt-oss"), Prompt(system="", max_new_tokens=80))
    said = f'<|channel|>analysis<|message|>Add.<|end|><|start|>assistant{header}<|message|>{{"a": 5}}<|call|>'
    sampled = chat.tokenizer.encode(said)
    message = chat.read(chat.prompt_ids([QUESTION], TOOLS), sampled, TOOLS)
    assert ([call["function"] for call in message["tool_calls"]], without_thinking(message["content"])) == (
        [CALL["function"]],
        "",
    )
    result = {"role": "tool", "content": "12"}
    bridge = chat.tokenizer.decode(chat.bridge_ids(sampled, [result], message["tool_calls"]))
    assert bridge == '<|start|>functions.add to=assistant<|channel|>commentary<|message|>"12"<|end|><|start|>assistant'
    assert "analysis<|message|>Add.<|end|>" in chat.tokenizer.decode(chat.prompt_ids([QUESTION, message, result]))


def test_the_templates_end_of_turn_stops_a_model_that_does_not_declare_it():
    policy = family_policy("gemma2")
    assert set(policy.tokenizer.convert_ids_to_tokens(list(policy.stop_ids))) == {"<eos>", "<end_of_turn>"}


def test_a_base_models_reply_ends_where_it_begins_the_users_turn():
    chat = chat_with(None)
    prompt, sampled = chat.prompt_ids([SYSTEM, QUESTION]), chat.tokenizer.encode(" 12\n\nUser:")
    assert (chat.stop_text.ends(sampled[:-1]), chat.stop_text.ends(sampled)) == (False, True)
    assert chat.read(prompt, sampled)["content"] == "12"
    whole = prompt + sampled + chat.bridge_ids(sampled, [{"role": "user", "content": "Sure?"}])
    assert chat.tokenizer.decode(whole) == (
        "<bos>Be brief.\n\nUser: What is 5 + 7?\n\nAssistant: 12\n\nUser: Sure?\n\nAssistant:"
    )
    policy = tiny_policy()
    sampler, decode = TreeSampler(policy.model, 100), policy.tokenizer.decode
    [endless] = sampler.sample([[5, 6]], Decoding(20, 1, frozenset()))
    stop = StopText(decode(endless.token_ids[8:11]), decode)
    [ended] = sampler.sample([[5, 6]], Decoding(20, 1, frozenset(), stop_text=stop))
    assert (ended.token_ids, ended.finish_reason) == (endless.token_ids[:11], "stop")


def test_a_model_with_no_chat_template_is_trained_and_scored(tiny_hub, tmp_path):
    (tiny_hub / "chat_template.jinja").unlink()
    done = run(tmp_path / "run", request_for(steps=1))
    assert (done.status, done.manifest.provenance["chat_format"]) == (0, "plain")
    done.assert_manifest_matches_events()
