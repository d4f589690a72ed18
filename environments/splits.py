"""A task's content alone decides its split, so no seed or task count can move a held-out task into training."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice

from environments.episodes import Split, Task, TaskStream
from runs.evidence.task_text import text_key
from runs.protocol.text import digest_of

HELD_OUT_PERCENT = 25
QUALIFICATION_PERCENT = 5
VALIDATION_PERCENT = 15
# A generator that gives nothing new in this many draws has run out. One with few tasks is given up on sooner.
MAX_REPEATS = 250_000
MIN_REPEATS = 5000
REPEATS_PER_TASK = 100
# Every training seed and control arm of a recipe is scored on the same tasks.
SCORING_SEED = 0
# A question that more tasks than this share, and more than this part of all, is only their opening, like a game's.
MOST_COPIES = 10
MOST_COPIES_PERCENT = 10


class TooFewTasks(ValueError):
    """The message says how many tasks there are."""


def split_of(task: Task, *, validating: bool = False) -> Split:
    """A sweep is `validating`, and so is a recipe with validation. Any other run trains on the validation tasks too."""
    if task.split is not None:
        return Split.TRAINING if task.split is Split.VALIDATION and not validating else task.split
    percentile = int(task.id, 16) % 100
    if percentile < HELD_OUT_PERCENT:
        return Split.HELD_OUT
    if percentile < HELD_OUT_PERCENT + QUALIFICATION_PERCENT:
        return Split.QUALIFICATION
    return Split.VALIDATION if validating and percentile >= 100 - VALIDATION_PERCENT else Split.TRAINING


def with_given_split(task: Task, given: Split | None) -> Task:
    """For a source that only tells training from held-out tasks. Qualifications and sweeps share the former."""
    if given is Split.TRAINING and (own := split_of(task, validating=True)) is not Split.HELD_OUT:
        given = own
    return replace(task, split=given)


def with_own_split(training: Sequence[Task], held_out: Sequence[Task], asked: Callable[[Task], Task]) -> list[Task]:
    """For a source with two sets. A question that both have is split by content, and so are all if one set is empty.

    So an evaluation set that is only the training set under another name is never taken at its word. `asked` gives a
    task without what copies of its question may differ in. Those stay together.
    """
    if not training:
        training, held_out = held_out, []
    questions = _questions([*training, *held_out], asked)
    trained: dict[int, dict[str, Task]] = defaultdict(dict)
    for task in training:
        trained[text_key(questions[task.id].text)].setdefault(task.id, task)
    kept = [(text_key(questions[task.id].text), task) for task in held_out]
    repeated = {key for key, _ in kept}
    tasks: list[Task] = []
    for key, copies in trained.items():
        given = Split.TRAINING if kept and key not in repeated else None
        if len(copies) > 1:
            first = min((questions[each] for each in copies), key=lambda question: question.id)
            split = split_of(with_given_split(first, given), validating=True)
            tasks += [replace(task, split=split) for task in copies.values()]
        else:
            tasks += [with_given_split(task, given) for task in copies.values()]
    return [*tasks, *(replace(task, split=Split.HELD_OUT) for key, task in kept if key not in trained)]


def _questions(tasks: Sequence[Task], asked: Callable[[Task], Task]) -> dict[str, Task]:
    """By each task's id. Where a question is only an opening, the whole task stands for it."""
    questions = {task.id: asked(task) for task in tasks}
    counts = Counter(text_key(question.text) for question in questions.values())
    most = max(MOST_COPIES, len(questions) * MOST_COPIES_PERCENT / 100) if len(counts) > 1 else 0
    return questions | {task.id: task for task in tasks if counts[text_key(questions[task.id].text)] > most}


def scored_tasks(environment: TaskStream, split: Split, count: int, *, without: Container[str] = ()) -> list[Task]:
    """The tasks of a baseline and its evaluation. A smaller count gives the start of a larger one's list."""
    tasks: list[Task] = []
    spare: list[Task] = []
    for task in distinct_tasks(environment.tasks(SCORING_SEED)):
        if task.id in without:
            continue
        if (own := split_of(task, validating=True)) is split:
            tasks.append(task)
            if len(tasks) >= count:
                break
        elif own is Split.TRAINING and len(spare) <= count:
            spare.append(task)
    if split is Split.QUALIFICATION:
        # A twentieth of a small environment may be none at all. One task is left to train on.
        tasks += spare[:-1]
    tasks = tasks[:count]
    if len(tasks) < count:
        raise TooFewTasks(f"The environment has {len(tasks)} tasks to score on, and the run asks for {count}.")
    return tasks


def validation_tasks(
    environment: TaskStream, most: int, *, scored: Iterable[Task] = (), without: Container[str] = ()
) -> list[Task]:
    """The tasks by which a checkpoint is chosen. None of them is among the `scored` ones."""
    taken = {text_key(task.text) for task in scored}
    own = (task for task in distinct_tasks(environment.tasks(SCORING_SEED)) if task.id not in without)
    usable = (task for task in own if split_of(task, validating=True) is Split.VALIDATION)
    if tasks := list(islice((task for task in usable if text_key(task.text) not in taken), most)):
        return tasks
    raise TooFewTasks("The environment has no validation task that is neither held out nor already trained on.")


def training_tasks(
    environment: TaskStream, seed: int, count: int, *, validating: bool = False, scored: Iterable[Task] = ()
) -> list[Task]:
    """The task order of a training run. No task repeats until all have been used.

    The `scored` tasks are left out, since a source with its own split may have a task on both sides.
    """
    taken = {text_key(task.text) for task in scored}
    stream = (task for task in distinct_tasks(environment.tasks(seed)) if text_key(task.text) not in taken)
    usable = (task for task in stream if split_of(task, validating=validating) is Split.TRAINING)
    tasks = list(islice(cycle(usable), count))
    if len(tasks) < count:
        raise TooFewTasks("The environment has no tasks to train on.")
    return tasks


def task_set_digest(tasks: Iterable[Task]) -> str:
    return digest_of(sorted({task.id for task in tasks}))


def distinct_tasks(stream: Iterable[Task]) -> Iterator[Task]:
    seen: set[str] = set()
    last_new = 0
    for draw, task in enumerate(stream):
        if task.id not in seen:
            seen.add(task.id)
            last_new = draw
            yield task
        elif draw - last_new > min(MAX_REPEATS, MIN_REPEATS + REPEATS_PER_TASK * len(seen)):
            return
