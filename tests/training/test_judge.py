"""A local judge is loaded and prompted as the policy is."""

import json

import pytest

from runs.protocol.endpoints import ChatRequest
from tests.training.families import family_policy
from training.judge import LocalJudge

MESSAGES = [{"role": "system", "content": "Judge it."}, {"role": "user", "content": "It is 7."}]


@pytest.mark.parametrize(("family", "shown"), [("llama3", "01 Jan 2026"), ("gemma2", "Judge it.")])
def test_its_prompt_has_a_fixed_date_and_its_instructions_and_no_hub_kernel_is_run(family, shown, tmp_path):
    tokenizer = family_policy(family, tmp_path, max_position_embeddings=512).tokenizer
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"attn_implementation": "not a kernel"}))
    judge, prompts = LocalJudge(str(tmp_path)), []
    generate = judge._generate
    judge._generate = lambda ids, requests: prompts.extend(ids) or generate(ids, requests)
    [reply] = judge.answer([ChatRequest(messages=MESSAGES, max_tokens=9, reply_schema={"type": "boolean"})])
    assert reply["text"] in ("true", "false")
    assert shown in tokenizer.decode(prompts[0])
