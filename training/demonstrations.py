"""The conversations that a warm start imitates, and their tokens. Only training tasks get in."""

import logging
import math
from collections.abc import Callable, Iterator
from itertools import chain, filterfalse, pairwise
from pathlib import Path
from typing import Any, cast

from environments import media
from environments.episodes import Message, Split, Task
from environments.harnesses.check import scripted_policy
from environments.host.client import solve
from environments.splits import SCORING_SEED, distinct_tasks, split_of
from recipes.compile import MAX_SEED
from recipes.definition import DATASET_NAME, WARM_START_FOLDER, Example, WarmStart, is_taught, to_imitate
from runs.protocol.media import described
from runs.protocol.text import loosely
from runs.protocol.vocabulary import Outcome
from training.chat import Chat
from training.harnesses import HarnessDriver
from training.rollouts import Row
from training.session import Session
from training.task_plan import mixed_tasks
from training.teacher import Collected
from training.workspace import JobFailure, input_folder, sha256_of

logger = logging.getLogger(__name__)


def gather_examples(session: Session, plan: WarmStart) -> list[Example]:
    if plan.teacher:
        found = list(map(_with_stored_files, Collected.read(session.workspace.outputs).examples))
    else:
        found = _stored(session, plan) if plan.run else _solved(session, plan)
    room = max(
        min(chat.prompt.max_episode_tokens or math.inf, session.policy.context) for chat in session.chats.values()
    )

    def fits(example: Example) -> bool:
        return all(
            len(row.token_ids) <= room for row in rows_of(session.chats.get(example.environment, session.chat), example)
        )

    fitting = list(filter(fits, found))
    if not fitting:
        raise JobFailure(f"The warm start has nothing to learn from: every conversation is over {room:,} tokens.")
    if len(fitting) < len(found):
        logger.info(
            "Warm start: %d conversations are over %d tokens, and are left out.", len(found) - len(fitting), room
        )
    return fitting[-plan.examples :]


def inherited_examples(session: Session, plan: WarmStart, path: Path) -> list[Example]:
    """A sweep's arm chose them without seeing the tasks on which the winner is scored."""
    examples = read_examples(path)
    if plan.run and session.settings.sweep == "winner" and not all(map(_training_filter(session), examples)):
        raise JobFailure(f"The warm start learnt a held-out task from run {plan.run}, so the winner cannot be scored.")
    return examples


def read_examples(path: Path) -> list[Example]:
    with path.open("rb") as lines:
        return [_with_stored_files(Example.model_validate_json(line)) for line in lines]


def _with_stored_files(example: Example) -> Example:
    return example.with_messages(media.stored_messages(example.messages))


def rows_of(chat: Chat, example: Example) -> list[Row]:
    """The tokens that a rollout would hold had the model given these replies. Only the replies are marked."""
    messages, tools = example.messages, example.tools or ()
    turns = [index for index, message in enumerate(messages) if is_taught(message)]
    rows: list[Row] = []
    for previous, turn in pairwise([0, *turns]):
        if not rows or example.harness:
            _continue_with(rows, chat.prompt_ids(messages[:turn], tools))
        else:
            calls = messages[previous].get("tool_calls") or ()
            rows[-1].add_given(chat.bridge_ids(rows[-1].completion_ids, messages[previous + 1 : turn], calls))
        reply = chat.reply_ids(messages[turn])
        rows[-1].completion_ids += reply
        rows[-1].loss_mask += [1] * len(reply)
    return rows


def _continue_with(rows: list[Row], prompt: list[int]) -> None:
    """A harness sends the whole conversation each turn, and a template need not repeat a reply as it was given."""
    so_far = rows[-1].token_ids if rows else None
    if so_far and prompt[: len(so_far)] == so_far:
        rows[-1].add_given(prompt[len(so_far) :])
    else:
        rows.append(Row(prompt))


def _solved(session: Session, plan: WarmStart) -> list[Example]:
    harnesses = session.recipe.harnesses
    count = math.ceil(plan.examples / len(harnesses.training)) if harnesses else plan.examples
    # Another order than GRPO's, which would otherwise begin with the very tasks whose answers were just shown.
    drawn = mixed_tasks(session.request, session.tasks, MAX_SEED - session.settings.seed, count)
    examples: list[Example] = []
    for name in session.recipe.by_environment(guards=False):
        tasks = list({task.id: task for task in drawn if task.environment == name}.values())
        # No other harness is shown, so that the rest stay unseen.
        for harness in session.harnesses(name, "training"):
            driver = cast(HarnessDriver, session.drivers.get(harness))
            examples += _in_harness(driver, tasks) if harness else _played(session, name, tasks)
    if not examples:
        cause = f"{session.recipe.tasks_label} has no reference solution that passes"
        raise JobFailure(f"The warm start has nothing to learn from: {cause}. Take a run's passed attempts instead.")
    return examples


def _played(session: Session, name: str | None, tasks: list[Task]) -> Iterator[Example]:
    driver = session.episodes[name]
    for episode in solve(driver.environment, tasks, driver.max_turns):
        if episode.replies and episode.judgement and episode.judgement.outcome is Outcome.PASSED:
            task, messages = (
                episode.task,
                to_imitate(session.chats[name].opening(episode.messages), len(episode.replies)),
            )
            yield Example(
                task_id=task.id, task=task.text, environment=name, messages=messages, tools=episode.tools or None
            )


def _in_harness(driver: HarnessDriver, tasks: list[Task]) -> Iterator[Example]:
    """A scripted policy leads the harness through the reference solutions. Only those that pass are kept."""
    name = driver.program.harness.name
    solvable = [(task, trial) for task, trial in zip(tasks, driver.trials(tasks), strict=True) if trial.task.command]
    played = driver.runner.play([trial for _, trial in solvable], scripted_policy)
    passed = [
        (task, each)
        for (task, _), each in zip(solvable, played, strict=True)
        if each.judgement.outcome is Outcome.PASSED
    ]
    logger.info("Warm start: the solutions of %d of %d tasks passed in %s.", len(passed), len(tasks), name)
    for task, each in passed:
        for sequence in each.capture.sequences:
            # Where a harness has rewritten its history, the earlier replies are taught by an earlier sequence.
            messages = to_imitate(sequence.messages, sequence.replies)
            yield Example(
                task_id=task.id, task=task.text, harness=name, messages=messages, tools=sequence.tools or None
            )


def _stored(session: Session, plan: WarmStart) -> list[Example]:
    path = input_folder(WARM_START_FOLDER) / DATASET_NAME
    if not path.is_file() or sha256_of(path) != plan.sha256:
        raise JobFailure("The warm start's dataset is not the one that the recipe was saved with.")
    examples, may_learn = read_examples(path), _training_filter(session)
    kept = [_as_in_a_rollout(session.chat, each) for each in examples if may_learn(each)]
    logger.info("Warm start: %d of %d conversations are at tasks that may be trained on.", len(kept), len(examples))
    if not kept:
        raise JobFailure(
            f"The warm start has nothing to learn from: this recipe holds out the tasks of run {plan.run}."
        )
    return kept


def _training_filter(session: Session) -> Callable[[Example], bool]:
    """The source may have had other tasks, another split or ids of its own, so only the text can be trusted."""

    def trains(task: Task) -> bool:
        return split_of(task, validating=session.request.keeps_validation_apart) is Split.TRAINING

    stream = distinct_tasks(session.tasks.environment.tasks(SCORING_SEED))
    first = next(stream)
    # Tasks that come with their split are a list, and only the list says which are held back.
    listed = list(chain([first], stream)) if first.split else []
    held = [*session.tasks.held_out, *session.tasks.validation, *filterfalse(trains, listed)]
    texts, prompts = {loosely(task.text) for task in held}, {loosely(task.prompt) for task in held if not task.state}
    training = {task.id for task in listed if trains(task)}

    def may_learn(example: Example) -> bool:
        task, questions = _task_of(example), _questions(example)
        if loosely(task.text) in texts:
            return False
        if task.id in training:
            return True
        if not prompts.isdisjoint(map(loosely, [task.text, *questions])):
            return False
        # Here a task may be the bare question, which the source put after messages of its own.
        bare = questions[-1:] if first.text == first.prompt and not example.harness else []
        return bool(listed) or all(map(trains, [task, *(Task(question, "") for question in bare)]))

    return may_learn


def _questions(example: Example) -> list[str]:
    """What the user says before the first reply."""
    first_reply = next(index for index, message in enumerate(example.messages) if is_taught(message))
    return [_text(message) for message in example.messages[:first_reply] if message["role"] == "user"]


def _text(message: dict[str, Any]) -> str:
    return described(message.get("content") or "")


def _task_of(example: Example) -> Task:
    return Task(example.task or "".join(_questions(example)[-1:]), "")


def _as_in_a_rollout(chat: Chat, example: Example) -> Example:
    messages = example.messages if example.harness else chat.opening(cast(list[Message], example.messages))
    return example.model_copy(update={"task_id": _task_of(example).id, "messages": messages})
