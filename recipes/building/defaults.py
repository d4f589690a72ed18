"""Defaults for what a recipe's builder leaves out, derived from its tasks, grader and model.

A reply that is cut off fails. So a token limit that is too low turns a comparison into one of brevity, while one that
is too high costs only the time of the replies that never end.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import islice
from math import ceil
from typing import Any

from django.core.files.storage import default_storage

from environments.adapters.registry import adapter_named
from environments.episodes import Split
from environments.graders.spec import (
    ANSWER_MARK,
    AnswerPlace,
    ChoicePart,
    ExactPart,
    FormatPart,
    GraderSpec,
    JudgePart,
    MathPart,
    NumericPart,
    PythonPart,
)
from environments.graders.structured import structure_of
from environments.models import TaskSet
from environments.queries import source_of, suggested_grader
from environments.task_sets.programs import are_tests
from environments.task_sets.stored import StoredTask
from recipes.building.choices import choices_of
from recipes.building.environment import ChosenTasks
from recipes.definition import (
    LABELS,
    LORA_RATE_FACTOR,
    QUICKSTART,
    Prompt,
    Recipe,
    TaskSource,
    all_recipes,
    find_recipe,
    round_limit,
)
from recipes.hub import ModelFacts
from runs.protocol.media import text_in
from teams.refusals import Conflict

TABLES = ("trainer", "runtime", "defaults", "qualification")
# The quickstart's rate and size. From there the rate falls about as the shipped recipes' do.
HIGHEST_RATE, SMALLEST_MODEL, RATE_EXPONENT = 3e-4, 135e6, 2 / 3
LOWEST_RATE, RATE_OF_UNKNOWN_SIZE = 1e-5, 5e-5

STEP_BY_STEP = "Work it out step by step."
ANSWER_ONLY = "Reply with only the final answer."
ONE_MOVE = "Reply with one move at a time, in the form that the instructions give."

SAMPLED_TASKS = 5000
# Under a lower limit, a model is not asked to reason.
MIN_TOKENS_TO_REASON = 128
# The least that a reply gets. A move or a question of a few words needs little. Worked solutions show how long
# the reasoning is, and without them it may be that of a competition problem.
SHORT_TOKENS, SOLVED_TOKENS, UNSOLVED_TOKENS, COMMAND_TOKENS = 256, 512, 1024, 512
SHORT_QUESTION_TOKENS = 24
# Models are wordier than reference solutions, and those of this size or more are wordier still.
HEADROOM = 1.5
LARGE_MODEL = 10**9
THINKING_TOKENS = 8192
# What the template and the system prompt add to a task.
FRAME_TOKENS = 128
# Answers are labels if there are this few, and each comes this often on average.
MAX_LABELS, MIN_TASKS_PER_LABEL = 100, 8

_TOKEN = re.compile(rb" ?[A-Za-z]{1,8}| ?[^\s\d]|\s|\d")
_NAMED_MARK = re.compile(r"\\boxed|####|<answer>")


def quickstart() -> Recipe:
    recipe = find_recipe(QUICKSTART)
    assert recipe is not None
    return recipe


def default_choices(tasks: ChosenTasks) -> dict[str, Any]:
    """The `RecipeChoices` that follow from the tasks alone. Tasks with no answers get no grader."""
    shipped = tasks.shipped
    start = choices_of(shipped or quickstart())
    choices = {name: start[name] for name in ("model", "grader", "harnesses", *TABLES) if name in start}
    if not shipped and "image" in tasks.media:
        choices["model"] = choices_of(next(each for each in all_recipes() if "image" in each.media))["model"]
    choices["trainer"]["open"] = list(LABELS)
    del choices["trainer"]["learning_rate"]
    if not shipped or shipped.id == QUICKSTART:
        # These suit the quickstart's 40 steps. A file that leaves them out means TRL's behaviour.
        choices["trainer"] |= {"lr_scheduler_type": "constant", "skip_steps_without_contrast": False}
    # The sizes of another game's or page's recipe carry over, but its grader's description does not.
    if not _same_rules(tasks):
        choices["grader"] = GraderSpec(kind="environment").model_dump(mode="json")
    if tasks.task_set:
        source = source_of(tasks.task_set)
        held_out = source["held_out_tasks"] or 0
        scored = held_out if source["evaluation_only"] else source["qualification_tasks"]
        choices["defaults"]["tasks"] = max(1, min(choices["defaults"]["tasks"], held_out))
        choices["qualification"]["tasks"] = max(1, min(choices["qualification"]["tasks"], scored))
    elif tasks.name in tasks.declared.names and (most := tasks.declared.source(tasks.name, {}).get("held_out_tasks")):
        # A benchmark's score is of all its tasks.
        choices["defaults"]["tasks"] = most
    if tasks.task_set and tasks.declared.judge == "grader":
        grader = suggested_grader(tasks.task_set)
        choices["grader"] = grader and grader.model_dump(mode="json", exclude_none=True)
    if tasks.task_set and tasks.declared.needs_harness:
        checked = tasks.task_set.report
        choices["harnesses"] |= {name: checked[name] for name in ("limits", "sandbox", "image") if checked[name]}
    return choices


def prompt_for(
    tasks: ChosenTasks, source: TaskSource, grader: GraderSpec, model: ModelFacts, given: Mapping[str, Any]
) -> Prompt:
    """A shipped recipe's limits fit only its own tasks, prompt and model, so they are used only if all three match."""
    for recipe in all_recipes():
        prompt = recipe.prompt.with_limit(given.get("max_new_tokens")).model_copy(update=given)
        asks_alike = (prompt.system, prompt.template_options) == (recipe.prompt.system, recipe.prompt.template_options)
        if asks_alike and _is_for(recipe, source, grader, model):
            return prompt
    shipped = _same_rules(tasks)
    if shipped and shipped.grader.kind == grader.kind == "environment":
        given = shipped.prompt.model_dump(include={"system", "max_turns"}) | dict(given)
    return _default_prompt(tasks, grader, model, given)


def learning_rate_for(tasks: ChosenTasks, model: ModelFacts, method: str) -> float:
    """Larger models need smaller steps, and so does full fine-tuning."""
    usual = quickstart().environment.adapter
    for recipe in (tasks.shipped, *(each for each in all_recipes() if each.environment.adapter == usual)):
        if recipe and recipe.model.id == model.name:
            return recipe.trainer.overridden({"method": method}).learning_rate
    rate = RATE_OF_UNKNOWN_SIZE
    if model.parameters is not None:
        rate = min(max(HIGHEST_RATE * (SMALLEST_MODEL / model.parameters) ** RATE_EXPONENT, LOWEST_RATE), HIGHEST_RATE)
    return float(f"{rate / (LORA_RATE_FACTOR if method == 'full' else 1):.0e}")


def _is_for(recipe: Recipe, source: TaskSource, grader: GraderSpec, model: ModelFacts) -> bool:
    own = recipe.environment
    named = (own.adapter, own.name, recipe.grader.kind, recipe.model.id)
    # A server's settings are its address.
    same_settings = own.settings == source.settings or bool(adapter_named(own.adapter).protocol)
    return same_settings and named == (source.adapter, source.name, grader.kind, model.name)


def _same_rules(tasks: ChosenTasks) -> Recipe | None:
    shipped = tasks.shipped
    return shipped if shipped and (shipped.environment.name == tasks.name or shipped.harnesses) else None


def _default_prompt(tasks: ChosenTasks, grader: GraderSpec, model: ModelFacts, given: Mapping[str, Any]) -> Prompt:
    """`given` are the fields that were chosen, which the others then suit."""
    rows = _sample(tasks.task_set) if tasks.task_set and not tasks.declared.needs_harness else []
    training = [row for row in rows if row.split is Split.TRAINING]
    # A set with nothing to train on must still say in what form it wants its answers.
    rows = training or rows
    wants_thoughts = any(isinstance(part, FormatPart) and "think" in part.tags for part in grader.parts)
    options = given.get("template_options", {} if wants_thoughts else model.thinking_off)
    limit = given.get("max_new_tokens") or _limit(tasks, training, model, options, given.get("max_episode_tokens"))
    system = _system(tasks, grader, rows, reasons=limit >= MIN_TOKENS_TO_REASON and not given.get("brevity"))
    system = " ".join(filter(None, (system, _labels(grader, rows))))
    derived = {"system": system, "max_new_tokens": limit, "template_options": options, "brevity": False}
    return Prompt(**{**derived, "processor_options": _processor_options(model), **given})


def _processor_options(model: ModelFacts) -> dict[Any, Any]:
    """A shipped recipe's, for its own model. Another model's processor would read them in another way."""
    return next((each.prompt.processor_options for each in all_recipes() if each.model.id == model.name), {})


def for_another_model(prompt: Prompt, model: ModelFacts) -> Prompt:
    """A recipe's prompt, for a model whose thinking its limit may not allow for."""
    options = model.thinking_off | prompt.template_options
    needed = _within(THINKING_TOKENS, model.context, 0) if model.thinks(options) else 0
    own = {"template_options": options, "processor_options": _processor_options(model)}
    return prompt.with_limit(max(prompt.max_new_tokens, needed)).model_copy(update=own)


def estimated_tokens(text: str) -> int:
    """About as many as a small vocabulary needs: one for each digit, sign, short word or byte of another script."""
    return len(_TOKEN.findall(text.encode(errors="replace")))


def _sample(task_set: TaskSet) -> list[StoredTask]:
    try:
        with default_storage.open(task_set.key) as file:
            return list(map(StoredTask.from_line, islice(file, 0, None, ceil(task_set.tasks / SAMPLED_TASKS))))
    except FileNotFoundError:
        raise Conflict(f"The storage no longer has the tasks of {task_set.name}.", "environment") from None


def _limit(
    tasks: ChosenTasks, rows: list[StoredTask], model: ModelFacts, options: Mapping[str, Any], episode: int | None
) -> int:
    question = _longest(map(_opening, rows))
    solutions = [row.solution for row in rows if row.solution]
    if tasks.declared.needs_harness:
        least = COMMAND_TOKENS
    elif 2 * len(solutions) > len(rows):
        least = SOLVED_TOKENS
    elif tasks.declared.replies == "move" or (rows and question <= SHORT_QUESTION_TOKENS):
        least = SHORT_TOKENS
    else:
        least = UNSOLVED_TOKENS
    # Tests are no part of a reply.
    reference = max(_longest(solutions), _longest(row.answer for row in rows if not are_tests(row.answer)))
    wanted = round_limit(
        max(least if (model.parameters or LARGE_MODEL) < LARGE_MODEL else 2 * least, HEADROOM * reference)
    )
    if model.thinks(options):
        wanted = max(wanted, THINKING_TOKENS)
    return _within(wanted, min(filter(None, (model.context, episode)), default=None), question)


def _within(limit: int, context: int | None, question: int) -> int:
    """Where the longest questions fill the context, the shorter ones still get room."""
    return limit if context is None else min(limit, max(context - question - FRAME_TOKENS, ceil(context / 4)))


def _longest(texts: Iterable[str]) -> int:
    """The tokens that 99% of them fit in."""
    lengths = sorted(map(estimated_tokens, texts))
    return lengths[len(lengths) * 99 // 100] if lengths else 0


def _opening(row: StoredTask) -> str:
    text = "\n".join(text_in(message["content"]) for message in row.messages) if row.messages else row.prompt
    return f"{row.tools}\n{text}" if row.tools else text


def _system(tasks: ChosenTasks, grader: GraderSpec, rows: list[StoredTask], reasons: bool) -> str:
    if tasks.declared.replies == "move":
        return ONE_MOVE
    if grader.kind == "environment" and tasks.declared.replies != "answer":
        # It gives its own instructions, and judges by them.
        return ""
    if grader.judges and grader.parts == grader.judges and not (grader.answer or grader.example):
        # The rubric says what a reply should be like, and there may be no final answer.
        return ""
    if grader.example:
        return f"Reply in this form:\n{grader.example.replace(ANSWER_MARK, 'the final answer')}"
    forms = [part for part in grader.parts if isinstance(part, FormatPart)]
    if tags := next((form.tags for form in forms if form.tags), None):
        return _in_tags(tags, grader.answer)
    if (asked := _structure(grader, rows)) is not None:
        return asked
    reasons = reasons and not any(form.max_characters for form in forms if form in grader.deciding)
    if grader.answer and grader.answer.place != "reply":
        return " ".join(filter(None, (STEP_BY_STEP * reasons, _ending(grader.answer))))
    reads_its_own_way = any(
        isinstance(part, PythonPart | JudgePart) or getattr(part, "pattern", None) for part in grader.deciding
    )
    if reads_its_own_way or 2 * sum(bool(_NAMED_MARK.search(_opening(row))) for row in rows) > len(rows):
        # Another form than the one that the grader or the tasks have in mind would only compete with it.
        return ""
    if not reasons or 20 * sum("\n" in row.answer for row in rows) > len(rows):
        return ANSWER_ONLY
    return f"{STEP_BY_STEP} {_usual_ending(grader)}"


def _structure(grader: GraderSpec, rows: list[StoredTask]) -> str | None:
    """What to ask for where the answer is JSON, code, a call, a point or a whole text."""
    kinds = {part.kind for part in grader.deciding}
    keys = [set(each) for row in rows if "json" in kinds and isinstance(each := structure_of(row.answer), dict)]
    if shared := sorted(set.intersection(*keys)) if keys else []:
        return f"Reply with one JSON object, with the fields {', '.join(shared)}."
    if "json" in kinds or any(isinstance(part, FormatPart) and part.valid_json for part in grader.parts):
        return "Reply with JSON only."
    if "tests" in kinds and not grader.answer:
        return "Reply with the complete Python code in a fenced code block."
    if kinds & {"edit_distance", "wer", "cer"} and not grader.answer:
        # All of the reply is compared.
        return ANSWER_ONLY
    if "point" in kinds and not grader.answer:
        return "Reply with one point, as (x, y)."
    # The chat template, or the task itself, says how to call a tool.
    return "" if "tool_call" in kinds else None


def _labels(grader: GraderSpec, rows: list[StoredTask]) -> str:
    """A model that is not told that the answers are positive and negative would fail for saying good."""
    labels = sorted({row.answer for row in rows})
    are_few = 1 < len(labels) <= min(MAX_LABELS, len(rows) / MIN_TASKS_PER_LABEL)
    if are_few and labels == ["0", "1"] and any(isinstance(part, NumericPart) for part in grader.deciding):
        return "The final answer is 1 or 0. To a question of yes or no, 1 is yes."
    are_plain = all(isinstance(part, ExactPart) and not part.separator for part in grader.deciding)
    if grader.deciding and are_plain and are_few and max(map(estimated_tokens, labels)) <= SHORT_QUESTION_TOKENS:
        return f"The final answer is one of: {', '.join(labels)}."
    return ""


def _usual_ending(grader: GraderSpec) -> str:
    """With no place set, a grader reads any of these."""
    if grader.kind == "environment":
        return _ending(AnswerPlace(place="tag", text="answer"))
    if any(isinstance(part, MathPart) for part in grader.deciding):
        return _ending(AnswerPlace(place="boxed"))
    is_choice = any(isinstance(part, ChoicePart) for part in grader.deciding)
    return _ending(AnswerPlace(place="after", text="Answer:"), "the letter of your choice" if is_choice else "")


def _ending(where: AnswerPlace, answer: str = "") -> str:
    answer = answer or "the final answer"
    return {
        "last_line": f"End your reply with a line that holds only {answer}.",
        "boxed": f"Put {answer} in \\boxed{{}}.",
        "tag": f"Put {answer} between <{where.text}> and </{where.text}>.",
        "after": f'End your reply with a line that has "{where.text}" and then only {answer}.',
    }.get(where.place, "")


def _in_tags(tags: list[str], where: AnswerPlace | None) -> str:
    form = "\n".join(f"<{tag}>...</{tag}>" for tag in tags)
    return f"Reply in this form:\n{form}\n{_ending(where) if where else ''}".strip()
