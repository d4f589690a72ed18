"""A warm start's conversations: each training harness is led through the reference solutions by a scripted policy."""

import logging
from collections.abc import Iterator
from typing import cast

from environments.episodes import Task
from environments.harnesses.check import scripted_policy
from recipes.definition import Example, to_imitate
from runs.protocol.vocabulary import Outcome
from training.harnesses import HarnessDriver
from training.session import Session

logger = logging.getLogger(__name__)


def demonstrations(session: Session, tasks: list[Task]) -> list[Example]:
    """Only those that passed. No other harness is shown, so that the rest stay unseen."""
    drivers = [cast(HarnessDriver, session.drivers[name]) for name in session.training_harnesses]
    return [example for driver in drivers for example in _in_harness(driver, tasks)]


def _in_harness(driver: HarnessDriver, tasks: list[Task]) -> Iterator[Example]:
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
