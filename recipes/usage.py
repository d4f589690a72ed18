"""How to use trained weights: code that loads them as their evaluation did, and their model card.

Tests execute each snippet. The card has the hub's format, and claims no more than the run's comparison does.
"""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from pprint import pformat
from typing import Any

from django.utils.text import Truncator
from pydantic import BaseModel

from recipes.chat_format import NEXT_TURN, PLAIN_TEMPLATE, without_system_turns
from recipes.compile import is_loaded
from recipes.definition import Recipe
from recipes.queries.trained import Trained, outputs_in
from recipes.runtime import VLLM_LORA_RANKS
from runs.actions.evidence.export import places_of_secrets
from runs.actions.outputs import holds_secret, masker_for
from runs.evidence import wording
from runs.evidence.report import plain
from teams.access import require_role
from teams.models import Membership, Role
from teams.refusals import Conflict, Refused

PORT = 8100
SERVED_AS = "trained"

CARD_NAME, BUNDLE_NAME = "README.md", "evidence.zip"
ROUNDED_BASE = (
    "It was trained and scored on the base model rounded to 4 bits (NF4), and the baseline is that rounded model. "
    "The merged weights start from it too. The vLLM command puts the adapter on the unrounded model, which was not "
    "scored."
)
_FILES = {"image": "picture.png", "audio": "sound.wav"}
_IN_4_BITS = """\
nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type='nf4', bnb_4bit_use_double_quant=True)
model = {kind}.from_pretrained(base, revision=revision, quantization_config=nf4)"""


class Snippets(BaseModel):
    pull: str
    push: str
    peft: str
    vllm_serve: str
    vllm_request: str


def snippets_of(trained: Trained, repo: str | None = None) -> Snippets:
    """They load the weights from `repo` on the hub, or else from where `heldout pull` puts them."""
    recipe, run_id = trained.recipe, str(trained.run.id)
    adapter = repo or f"heldout-{run_id[:8]}/{trained.folder}"
    system = [{"role": "system", "content": recipe.prompt.system}] if recipe.prompt.system else []
    messages = [*system, {"role": "user", "content": trained.question or "Your question"}]
    chat_format = trained.manifest.provenance.get("chat_format")
    if chat_format == "own, with no system turn":
        messages = without_system_turns(messages)
    is_plain = chat_format == "plain"
    return Snippets(
        pull=f"heldout pull {run_id} --model",
        push=f"heldout push {run_id} OWNER/NAME",
        peft=_peft(recipe, adapter, messages, is_plain, "modalities" in trained.manifest.provenance),
        vllm_serve=_vllm_serve(recipe, adapter, is_plain),
        vllm_request=_vllm_request(recipe, messages, is_plain),
    )


def _base(recipe: Recipe) -> str:
    return recipe.model.id if recipe.model.revision else f"/path/to/{recipe.model.id}"


def _loading(recipe: Recipe, folder: str, has_encoders: bool) -> str:
    kind = "AutoModelForMultimodalLM" if has_encoders else "AutoModelForCausalLM"
    name = "processor" if recipe.media else "tokenizer"
    reader = f"Auto{name.title()}"
    if recipe.trainer.method == "full":
        return f"""\
from transformers import {kind}, {reader}

{name} = {reader}.from_pretrained({folder!r})
model = {kind}.from_pretrained({folder!r})"""
    is_qlora = recipe.trainer.method == "qlora"
    return f"""\
from peft import PeftModel
from transformers import {kind}, {reader}{", BitsAndBytesConfig" * is_qlora}

base, revision = {_base(recipe)!r}, {recipe.model.revision!r}
{name} = {reader}.from_pretrained(base, revision=revision)
{_IN_4_BITS.format(kind=kind) if is_qlora else f"model = {kind}.from_pretrained(base, revision=revision)"}
model = PeftModel.from_pretrained(model, {folder!r})"""


def _peft(recipe: Recipe, adapter: str, messages: list[dict[str, Any]], is_plain: bool, has_encoders: bool) -> str:
    options = f", **{recipe.prompt.template_options!r}" if recipe.prompt.template_options else ""
    name = "processor" if recipe.media else "tokenizer"
    if recipe.media:
        messages = _with_parts(messages, [{"type": kind, "path": _FILES[kind]} for kind in recipe.media])
        options += f", tokenize=True, return_dict=True, processor_kwargs={recipe.prompt.processor_options!r}"
    listed = "".join(f"    {pformat(message, width=10**6, sort_dicts=False)},\n" for message in messages)
    template = f"\ntokenizer.chat_template = {PLAIN_TEMPLATE!r}" * is_plain
    stop = f", stop_strings={NEXT_TURN!r}, tokenizer=tokenizer" * is_plain
    return f"""\
{_loading(recipe, adapter, has_encoders)}{template}

messages = [
{listed}]
inputs = {name}.apply_chat_template(messages, add_generation_prompt=True, return_tensors='pt'{options})
greedy = dict(do_sample=False, repetition_penalty=1.0{stop})
output = model.generate(**inputs, max_new_tokens={recipe.prompt.max_new_tokens}, **greedy)
print({name}.decode(output[0, inputs['input_ids'].size(1):], skip_special_tokens=True))"""


def _with_parts(messages: list[dict[str, Any]], parts: list[Any]) -> list[dict[str, Any]]:
    """They come before the question."""
    listed = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]
    listed[-1]["content"][:0] = parts
    return listed


def _vllm_serve(recipe: Recipe, adapter: str, is_plain: bool) -> str:
    rank = next((rank for rank in VLLM_LORA_RANKS if rank >= recipe.trainer.lora_rank), VLLM_LORA_RANKS[-1])
    revision = ["--revision", recipe.model.revision] if recipe.model.revision else []
    with_adapter = [
        ["vllm", "serve", _base(recipe), *revision],
        ["--enable-lora", "--max-lora-rank", str(rank), "--lora-modules", f"{SERVED_AS}={adapter}"],
    ]
    whole = [["vllm", "serve", adapter, "--served-model-name", SERVED_AS]]
    return _command(
        *(whole if recipe.trainer.method == "full" else with_adapter),
        *[["--chat-template", PLAIN_TEMPLATE]] * is_plain,
        *[["--mm-processor-kwargs", json.dumps(recipe.prompt.processor_options)]]
        * bool(recipe.prompt.processor_options),
        # The model's own suggestions for sampling played no part in its score.
        ["--generation-config", "vllm", "--host", "127.0.0.1", "--port", str(PORT)],
    )


def _vllm_request(recipe: Recipe, messages: list[dict[str, Any]], is_plain: bool) -> str:
    if recipe.media:
        urls = {f"{kind}_url": {"url": f"https://example.com/{_FILES[kind]}"} for kind in recipe.media}
        messages = _with_parts(messages, [{"type": name, name: url} for name, url in urls.items()])
    body = {"model": SERVED_AS, "messages": messages, "temperature": 0, "max_tokens": recipe.prompt.max_new_tokens}
    if is_plain:
        body["stop"] = NEXT_TURN
    if recipe.prompt.template_options:
        body["chat_template_kwargs"] = recipe.prompt.template_options
    return _command(
        ["curl", f"http://127.0.0.1:{PORT}/v1/chat/completions", "-H", "Content-Type: application/json"],
        ["-d", json.dumps(body, ensure_ascii=False)],
    )


def _command(*lines: list[str]) -> str:
    return " \\\n  ".join(map(shlex.join, lines))


def model_card(trained: Trained, *, merged: bool = False, repo: str | None = None) -> str:
    blocks = [
        _metadata(trained, merged),
        *_introduction(trained, merged),
        *_comparison(trained),
        *([] if merged else _use(trained, repo)),
        *_training(trained),
        *_provenance(trained, repo),
    ]
    return "\n\n".join(blocks) + "\n"


def _metadata(trained: Trained, merged: bool) -> str:
    model, is_whole = trained.recipe.model, merged or trained.is_whole
    tags = [
        "heldout",
        trained.recipe.trainer.algorithm.lower(),
        "sft" * bool(trained.manifest.warm_start),
        "lora" * (not trained.is_whole),
    ]
    base = [f"base_model: {json.dumps(model.id)}", f"base_model_relation: {'finetune' if is_whole else 'adapter'}"]
    lines = [
        *(base if model.revision else []),
        f"library_name: {'transformers' if is_whole else 'peft'}",
        "pipeline_tag: text-generation",
        f"tags: [{', '.join(filter(None, tags))}]",
    ]
    return "\n".join(["---", *lines, "---"])


def _introduction(trained: Trained, merged: bool) -> Iterator[str]:
    model, job = trained.recipe.model.id, trained.manifest
    weights = f"The weights of {model} with a LoRA adapter merged in" if merged else f"A LoRA adapter for {model}"
    weights = f"All the weights of {model}" if trained.is_whole else weights
    method = "a supervised warm start and " * bool(job.warm_start) + (
        "on-policy distillation" if trained.recipe.distillation else "GRPO"
    )
    yield f"# {_escaped(trained.run.name)}"
    yield _escaped(f"{weights}, trained with {method} on {trained.recipe.tasks_label}.")
    if trained.recipe.trainer.method == "qlora":
        yield ROUNDED_BASE
    if job.settings.get("random_rewards"):
        yield "**This is a control.** Its training rewards were coin flips."
    if merged:
        yield (
            "The comparison below scored the adapter. Merging rounds it into the base model's number format, so some "
            "replies differ."
        )


def _comparison(trained: Trained) -> Iterator[str]:
    comparison, measure = trained.comparison, trained.comparison.measure
    yield "## Held-out comparison"
    yield f"**{comparison.verdict.capitalize()}.** {_escaped(comparison.summary)} {_escaped(comparison.detail)}"
    for warning in comparison.warnings:
        yield f"> **Warning.** {_escaped(warning)}"
    if comparison.pairs:
        start = "The weights that training began from" if trained.recipe.model.adapter else "Base model"
        scores = {start: comparison.baseline_score}
        if comparison.warm_start:
            scores["After the warm start"] = comparison.warm_start.supervised.after
        scores["Trained"] = comparison.evaluation_score
        texts = {weights: wording.score_text(score, measure) for weights, score in scores.items()}
        yield _table("Weights", "Mean reward" if measure == "reward" else "Pass rate", texts)
        yield _escaped(
            f"{wording.counted(comparison.pairs, 'task')}, {comparison.missing} missing, p-value "
            f"{wording.p_text(comparison.p_value)}. {wording.ONE_CHECKPOINT} "
            f"Nothing was measured on other kinds of task{' than those below' if comparison.environments else ''}."
        )
    if environments := comparison.environments:
        moves = {
            row.label: [wording.score_text(score, row.measure) for score in (row.before, row.after)]
            for row in environments
        }
        results = {row.label: f"{' to '.join(moves[row.label])}, {row.verdict}" for row in environments}
        yield _table("Environment", "Result", results)
    yield _escaped(wording.TRUST[comparison.trust])


def _use(trained: Trained, repo: str | None) -> list[str]:
    snippets = snippets_of(trained, repo)
    return ["## Use", _fenced(snippets.peft, "python"), _fenced(snippets.vllm_serve, "sh")]


def _training(trained: Trained) -> list[str]:
    recipe, job = trained.recipe, trained.manifest
    rows: dict[str, object] = {"System prompt": recipe.prompt.system or "None", "Grader": recipe.grader.description}
    if job.warm_start:
        conversations = wording.counted(job.warm_start.examples, "conversation")
        rows["Warm start"] = f"{conversations}, SHA-256 {job.warm_start.dataset_sha256}"
    for each in recipe.environments[1:]:
        rows |= {
            f"System prompt, {each.name}": each.prompt.system or "None",
            f"Grader, {each.name}": each.grader.description,
        }
    rows["Steps"] = trained.comparison.step or job.settings["steps"]
    unused = {"algorithm", "checkpoint_steps", *recipe.trainer.unused}
    for name, value in recipe.trainer.model_dump(exclude=unused).items():
        rows[_label(name).replace("Lora", "LoRA").replace("Kl", "KL")] = value
    return ["## Training", _table("Setting", "Value", rows)]


def _provenance(trained: Trained, repo: str | None) -> list[str]:
    reported = {
        _label(name): Truncator(plain(value)).chars(1000)
        for name, value in sorted(trained.manifest.provenance.items())
        if value is not None
    }
    weights = f"{trained.recipe.trainer.weights_folder.capitalize()}'s SHA-256"
    known = {"Run": trained.run.id, "Recipe": trained.recipe.id, weights: trained.sha256}
    # A manifest may be a stranger's, so what it reports replaces nothing that the console knows.
    rows = {**known, **reported} | known | {"Signing key": trained.run.evidence.signer}
    check = "get the run's evidence bundle and run `heldout verify BUNDLE`."
    if repo:
        check = (
            f"run `heldout verify {BUNDLE_NAME}`. That bundle is in this repository, and names the weights by their "
            "SHA-256, which is under `outputs` in its `data/manifest.json`."
        )
    unsigned = f"This card is a summary, and is not signed. To check it, {check}"
    return ["## Provenance", _table("Fact", "Value", rows), unsigned]


def _label(name: str) -> str:
    return name.replace("_", " ").capitalize()


def _table(left: str, right: str, rows: Mapping[str, object]) -> str:
    lines = (f"| {_escaped(name)} | {_escaped(value)} |" for name, value in rows.items())
    return "\n".join([f"| {left} | {right} |", "|---|---|", *lines])


def _escaped(value: object) -> str:
    """Users' text stays text: on one line, and with no link, tag or table of its own."""
    return re.sub(r"[\\`*\[\]<>|&]|(?<!\w)_|_(?!\w)", r"\\\g<0>", re.sub(r"\s+", " ", str(value)))


def _fenced(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"


class HubFile(BaseModel):
    # In the repository, and among the run's outputs.
    name: str
    path: str
    sha256: str


class HubRepository(BaseModel):
    """What a push uploads. `bundle` is the name for the run's evidence, exported without its outputs."""

    run: str
    verdict: str
    summary: str
    card: str
    files: list[HubFile]
    bundle: str = BUNDLE_NAME


def hub_repository(member: Membership, trained: Trained, repo: str) -> HubRepository:
    """Refuses if any part holds a secret of the team's. Masking cannot help: the evidence is signed."""
    require_role(member, Role.MEMBER)
    if not re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", repo, re.ASCII):
        raise Refused("Name the repository as OWNER/NAME, in letters, digits, dots, dashes and underscores.", "repo")
    trained.require_sound_evidence()
    run, card, masker = trained.run, model_card(trained, repo=repo), masker_for(trained.run.team_id)
    outputs = {name: each for name, each in outputs_in(run, trained.folder).items() if is_loaded(name)}
    places = [*([CARD_NAME] if masker.found_in(card.encode()) else []), *places_of_secrets(run, masker)]
    if places := places + [each.path for each in outputs.values() if holds_secret(each)]:
        raise Conflict(
            f"One of the team's secrets is in {wording.some_of(places)}, so this run is not pushed. "
            "Revoke that secret and replace it here, and then push again."
        )
    files = [HubFile(name=name, path=each.path, sha256=each.sha256) for name, each in sorted(outputs.items())]
    comparison = trained.comparison
    return HubRepository(
        run=str(run.id), verdict=comparison.verdict, summary=comparison.summary, card=card, files=files
    )
