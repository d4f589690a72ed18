"""Commands and code that load a trained adapter as its evaluation did. Tests execute each of them."""

import json
import shlex
from pprint import pformat

from pydantic import BaseModel

from recipes.definition import Recipe
from recipes.queries.trained import Trained
from recipes.training.vllm_settings import RANKS

PORT = 8100
SERVED_AS = "trained"


class Snippets(BaseModel):
    pull: str
    peft: str
    vllm_serve: str
    vllm_request: str


def snippets_of(trained: Trained) -> Snippets:
    recipe, run_id = trained.recipe, str(trained.run.id)
    adapter = f"heldout-{run_id[:8]}/{trained.folder}"
    system = [{"role": "system", "content": recipe.prompt.system}] if recipe.prompt.system else []
    messages = [*system, {"role": "user", "content": trained.question or "Your question"}]
    return Snippets(
        pull=f"heldout pull {run_id} --model",
        peft=_peft(recipe, adapter, messages),
        vllm_serve=_vllm_serve(recipe, adapter),
        vllm_request=_vllm_request(recipe, messages),
    )


def _base(recipe: Recipe) -> str:
    return recipe.model.id if recipe.model.revision else f"/path/to/{recipe.model.id}"


def _peft(recipe: Recipe, adapter: str, messages: list[dict[str, str]]) -> str:
    options = f", **{recipe.prompt.template_options!r}" if recipe.prompt.template_options else ""
    listed = "".join(f"    {pformat(message, width=10**6, sort_dicts=False)},\n" for message in messages)
    return f"""\
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

base, revision = {_base(recipe)!r}, {recipe.model.revision!r}
tokenizer = AutoTokenizer.from_pretrained(base, revision=revision)
model = AutoModelForCausalLM.from_pretrained(base, revision=revision)
model = PeftModel.from_pretrained(model, {adapter!r})

messages = [
{listed}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors='pt'{options})
greedy = dict(do_sample=False, repetition_penalty=1.0)
output = model.generate(**inputs, max_new_tokens={recipe.prompt.max_new_tokens}, **greedy)
print(tokenizer.decode(output[0, inputs['input_ids'].size(1):], skip_special_tokens=True))"""


def _vllm_serve(recipe: Recipe, adapter: str) -> str:
    rank = next((rank for rank in RANKS if rank >= recipe.trainer.lora_rank), RANKS[-1])
    revision = ["--revision", recipe.model.revision] if recipe.model.revision else []
    return _command(
        ["vllm", "serve", _base(recipe), *revision],
        ["--enable-lora", "--max-lora-rank", str(rank), "--lora-modules", f"{SERVED_AS}={adapter}"],
        # The model's own suggestions for sampling played no part in its score.
        ["--generation-config", "vllm", "--host", "127.0.0.1", "--port", str(PORT)],
    )


def _vllm_request(recipe: Recipe, messages: list[dict[str, str]]) -> str:
    body = {"model": SERVED_AS, "messages": messages, "temperature": 0, "max_tokens": recipe.prompt.max_new_tokens}
    if recipe.prompt.template_options:
        body["chat_template_kwargs"] = recipe.prompt.template_options
    return _command(
        ["curl", f"http://127.0.0.1:{PORT}/v1/chat/completions", "-H", "Content-Type: application/json"],
        ["-d", json.dumps(body, ensure_ascii=False)],
    )


def _command(*lines: list[str]) -> str:
    return " \\\n  ".join(map(shlex.join, lines))
