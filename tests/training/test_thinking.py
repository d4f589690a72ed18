"""Chat templates that open a model's thinking, as TRL bundles them."""

from importlib.resources import files

import pytest
from transformers import AutoTokenizer

from environments.graders import Submission
from environments.graders.composed import open_grader
from environments.graders.spec import GraderSpec
from recipes.definition import Prompt
from training.chat import Chat

QUESTION = [{"role": "user", "content": "What is 5 + 7?"}]
FORM = {"parts": [{"kind": "numeric"}, {"kind": "format", "tags": ["think", "answer"]}]}
NUMBER = {"parts": [{"kind": "numeric"}]}


def chat_with(folder, template, special=False):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    if template:
        tokenizer.chat_template = (files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    return Chat(tokenizer, Prompt(system="", max_new_tokens=80))


def outcome(chat, sampled, grader):
    message = chat.read(chat.prompt_ids(QUESTION), sampled)
    return open_grader(GraderSpec(**grader)).grade(Submission(message["content"], "12")).outcome


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("template", ["deepseek_r1_distill", "qwen3_6_v2", "olmo3_think_v3"])
def test_thinking_that_the_template_opens_is_part_of_the_form_and_never_the_answer(
    real_model_folder, template, special
):
    chat = chat_with(real_model_folder, template, special)
    encode = chat.tokenizer.encode
    assert outcome(chat, encode("Maybe 11.\n</think>\n<answer>12</answer><|im_end|>"), FORM) == "passed"
    assert outcome(chat, encode("Maybe 12.<|im_end|>"), NUMBER) == "failed"
    for content in ("12", "<think>\nMaybe 11.\n</think>\n12"):
        taught = chat.reply_ids({"role": "assistant", "content": content})
        assert outcome(chat, taught, NUMBER) == "passed"
        assert ("Maybe" in chat.text(taught)) == ("Maybe" in content)


def test_a_model_whose_template_opens_nothing_must_write_the_tag_itself(real_model_folder):
    chat = chat_with(real_model_folder, None)
    encode = chat.tokenizer.encode
    assert outcome(chat, encode("Hmm.</think><answer>12</answer><|im_end|>"), FORM) == "failed"
    assert outcome(chat, encode("<think>Hmm.</think><answer>12</answer><|im_end|>"), FORM) == "passed"


def test_a_tool_call_that_was_only_considered_is_not_made(real_model_folder):
    chat = chat_with(real_model_folder, None)
    tools = [{"type": "function", "function": {"name": "guess", "parameters": {}}}]
    call = '<tool_call>{"name": "guess", "arguments": {}}</tool_call>'
    said = (f"<think>{call}", f"<think>{call}</think>No.", f"<think>Yes.</think>{call}")
    assert ["tool_calls" in chat.read([1], chat.tokenizer.encode(text), tools) for text in said] == [False, False, True]
