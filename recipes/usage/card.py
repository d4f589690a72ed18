"""A model card in the hub's format. It claims what the run's comparison claims, and no more."""

import json
import re
from collections.abc import Iterator, Mapping

from django.utils.text import Truncator

from recipes.queries.trained import Trained
from recipes.usage.snippets import snippets_of
from runs.evidence import wording
from runs.evidence.report import plain

CARD_NAME = "README.md"


def model_card(trained: Trained, *, merged: bool = False) -> str:
    blocks = [
        _metadata(trained, merged),
        *_introduction(trained, merged),
        *_comparison(trained),
        *([] if merged else _use(trained)),
        *_training(trained),
        *_provenance(trained),
    ]
    return "\n\n".join(blocks) + "\n"


def _metadata(trained: Trained, merged: bool) -> str:
    model = trained.recipe.model
    base = [f"base_model: {json.dumps(model.id)}", f"base_model_relation: {'finetune' if merged else 'adapter'}"]
    lines = [
        *(base if model.revision else []),
        f"library_name: {'transformers' if merged else 'peft'}",
        "pipeline_tag: text-generation",
        f"tags: [heldout, grpo, {'sft, ' if trained.manifest.warm_start else ''}lora]",
    ]
    return "\n".join(["---", *lines, "---"])


def _introduction(trained: Trained, merged: bool) -> Iterator[str]:
    model, job = trained.recipe.model.id, trained.manifest
    weights = f"The weights of {model} with a LoRA adapter merged in" if merged else f"A LoRA adapter for {model}"
    method = "a supervised warm start and GRPO" if job.warm_start else "GRPO"
    yield f"# {_escaped(trained.run.name)}"
    yield _escaped(f"{weights}, trained with {method} on {trained.recipe.environment.label}.")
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
        start = "The adapter that training began from" if trained.recipe.model.adapter else "Base model"
        scores = {start: comparison.baseline_score}
        if comparison.warm_start:
            scores["After the warm start"] = comparison.warm_start.supervised.after
        scores["Trained"] = comparison.evaluation_score
        texts = {weights: wording.score_text(score, measure) for weights, score in scores.items()}
        yield _table("Weights", "Mean reward" if measure == "reward" else "Pass rate", texts)
        yield _escaped(
            f"{wording.counted(comparison.pairs, 'task')}, {comparison.missing} missing, p-value "
            f"{wording.p_text(comparison.p_value)}. {wording.ONE_CHECKPOINT} "
            "Nothing was measured on other kinds of task."
        )
    yield _escaped(wording.TRUST[comparison.trust])


def _use(trained: Trained) -> list[str]:
    snippets = snippets_of(trained)
    return ["## Use", _fenced(snippets.peft, "python"), _fenced(snippets.vllm_serve, "sh")]


def _training(trained: Trained) -> list[str]:
    recipe, job = trained.recipe, trained.manifest
    rows: dict[str, object] = {"System prompt": recipe.prompt.system or "None", "Grader": recipe.grader.description}
    if job.warm_start:
        conversations = wording.counted(job.warm_start.examples, "conversation")
        rows["Warm start"] = f"{conversations}, SHA-256 {job.warm_start.dataset_sha256}"
    rows["Steps"] = job.settings["steps"]
    for name, value in recipe.trainer.model_dump(exclude={"algorithm", "checkpoint_steps"}).items():
        rows[_label(name).replace("Lora", "LoRA").replace("Kl", "KL")] = value
    return ["## Training", _table("Setting", "Value", rows)]


def _provenance(trained: Trained) -> list[str]:
    reported = {
        _label(name): Truncator(plain(value)).chars(1000)
        for name, value in sorted(trained.manifest.provenance.items())
        if value is not None
    }
    known = {"Run": trained.run.id, "Recipe": trained.recipe.id, "Adapter's SHA-256": trained.sha256}
    # A manifest may be a stranger's, so what it reports replaces nothing that the console knows.
    rows = {**known, **reported} | known | {"Signing key": trained.run.evidence.signer}
    return [
        "## Provenance",
        _table("Fact", "Value", rows),
        "This card is a summary, and is not signed. To check it, get the run's evidence bundle and run "
        "`heldout verify BUNDLE`.",
    ]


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
