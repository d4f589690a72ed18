"""Plays or evaluates tasks with AppWorld's own classes. It runs in a sandbox, and imports none of Heldout.

The library takes seconds to import and keeps a world in global state, so it is imported once and each episode gets a
fork. An empty request ends the fork. However that ends, the answer is {"ended": true}.
"""

import gc
import json
import os
import random
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

Requests = Iterator[dict[str, Any]]
Answer = Callable[[dict[str, Any]], None]
UNPACKED = "/tmp/unpacked"


def unpack_apps() -> None:
    """What `appworld install` does, but beside the package, which is read-only."""
    import appworld.apps
    from appworld.common.constants import PASSWORD, SALT
    from appworld.common.utils import unpack_bundle

    unpack_bundle(str(Path(appworld.__file__).parent / ".source/apps.bundle"), UNPACKED, PASSWORD, SALT)
    appworld.apps.__path__.append(f"{UNPACKED}/apps")


def play(task: str, experiment: str, requests: Requests, answer: Answer) -> None:
    from appworld import AppWorld

    # A fork is seeded anew.
    random.seed(0)
    world = AppWorld(task, experiment, load_ground_truth=False)
    answer({})
    while "code" in (request := next(requests)):
        output = world.execute(request["code"])
        answer({"output": output[: request["characters"]], "length": len(output), "done": world.task_completed()})


def serve_episodes(setup: dict[str, Any], requests: Requests, answer: Answer) -> None:
    from appworld import AppWorld

    # What the library builds on first use is then shared by the forks.
    with AppWorld(setup["task"], setup["experiment"], load_ground_truth=False) as world:
        world.execute("apis.supervisor.show_profile()")
        world.task_completed()
    AppWorld.close_all()
    gc.freeze()
    answer({})
    # Any other request was meant for a fork that had ended, and has had its answer.
    for task in (request["task"] for request in requests if "task" in request):
        if child := os.fork():
            os.waitpid(child, 0)
            with suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)
            answer({"ended": True})
            continue
        os.setsid()
        try:
            play(task, setup["experiment"], requests, answer)
        except Exception as error:
            answer({"error": repr(error)})
            next(requests)
        finally:
            os._exit(0)


def serve_evaluations(requests: Requests, answer: Answer) -> None:
    from appworld import AppWorld, evaluate_task

    answer({})
    for request in requests:
        try:
            tests = evaluate_task(request["task"], request["experiment"], save_report=False)
            answer({"success": tests.success, "passed": tests.pass_count, "tests": tests.num_tests})
        except Exception as error:
            answer({"error": repr(error)})
        # Or the next episode of this task would be judged on this one's databases.
        AppWorld.close_all()


def main() -> None:
    requests, answers = map(json.loads, os.fdopen(os.dup(0))), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    os.dup2(0, 1)

    def answer(fields: dict[str, Any]) -> None:
        print(json.dumps(fields), file=answers)

    setup = next(requests)
    os.environ["APPWORLD_ROOT"] = setup["root"]
    unpack_apps()
    if "task" in setup:
        serve_episodes(setup, requests, answer)
    else:
        serve_evaluations(requests, answer)


if __name__ == "__main__":
    main()
