"""A local judge is loaded and prompted as the policy is."""

import json

import pytest

from environments import media
from runs.protocol.endpoints import ChatRequest
from tests.training.families import family_policy
from tests.training.multimodal import picture, save_media_model
from training.judge import LocalJudge

MESSAGES = [{"role": "system", "content": "Judge it."}, {"role": "user", "content": "It is 7."}]


@pytest.mark.parametrize(("family", "shown"), [("llama3", "01 Jan 2026"), ("gemma2", "Judge it.")])
def test_its_prompt_has_a_fixed_date_and_its_instructions_and_no_hub_kernel_is_run(family, shown, tmp_path):
    tokenizer = family_policy(family, tmp_path, max_position_embeddings=512).tokenizer
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"attn_implementation": "not a kernel"}))
    judge, prompts = LocalJudge(str(tmp_path)), []
    generate = judge._generate
    judge._generate = lambda batch, requests: prompts.extend(batch["input_ids"]) or generate(batch, requests)
    [reply] = judge.answer([ChatRequest(messages=MESSAGES, max_tokens=9, reply_schema={"type": "boolean"})])
    assert reply["text"] in ("true", "false")
    assert shown in tokenizer.decode(prompts[0])


def test_a_picture_is_shown_to_a_judge_that_sees_and_is_never_dropped_for_one_that_does_not(tmp_path):
    shown = [MESSAGES[0], {"role": "user", "content": media.inline([picture(0), media.text("It is 7.")])}]
    requests = [
        ChatRequest(messages=each, max_tokens=9, reply_schema={"type": "boolean"}) for each in (shown, MESSAGES)
    ]
    seeing, pixels = LocalJudge(str(save_media_model("qwen3-vl", tmp_path / "seeing"))), []
    seeing._model.model.visual.register_forward_hook(lambda *call: pixels.append(call[1]))
    assert {reply["text"] for reply in seeing.answer(requests)} <= {"true", "false"}
    assert len(pixels) == 1
    family_policy("llama3", tmp_path / "blind", max_position_embeddings=512)
    refusal, reply = LocalJudge(str(tmp_path / "blind")).answer(requests)
    assert refusal.startswith("These tasks have images") and reply["text"] in ("true", "false")
