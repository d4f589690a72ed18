"""Loads a file of reward functions and calls them as TRL does: one JSON line in, one out."""

import asyncio
import faulthandler
import importlib.util
import inspect
import json
import math
import os
import re
import resource
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

MEMORY_BYTES = 4 * 2**30
MODULE = "reward_functions"
# The trainer is in another process, so there are no tokens or state to give, and nowhere to log to.
TRAINER_ARGUMENTS = {
    "completion_ids": None,
    "trainer_state": None,
    "log_extra": lambda *_, **__: None,
    "log_metric": lambda *_, **__: None,
}


def main() -> None:
    requests, responses = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    # What a function prints goes to the log, and it reads nothing.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    for line in requests:
        request = json.loads(line)
        # The parent stops a call that is late. This ends one whose parent has died.
        faulthandler.dump_traceback_later(request["seconds"] + 30, exit=True)
        response = _respond(request)
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        print(json.dumps(response), file=responses, flush=True)


def _respond(request: dict[str, Any]) -> dict[str, Any]:
    try:
        if "load" in request:
            _load(request["load"])
            return {"value": None}
        return {"value": _score(getattr(sys.modules[MODULE], request["function"]), request["row"])}
    except (Exception, SystemExit) as error:
        lines = [
            line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_globals["__name__"] == MODULE
        ]
        return {"error": f"{type(error).__name__}: {str(error)[:1000]}" + (f" (line {lines[-1]})" if lines else "")}


def _load(path: str) -> None:
    spec = importlib.util.spec_from_file_location(MODULE, path)
    assert spec and spec.loader
    sys.modules[MODULE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[MODULE])


def _score(function: Callable[..., Any], row: dict[str, Any]) -> float | None:
    result = function(**_accepted(function, {name: [value] for name, value in row.items()} | TRAINER_ARGUMENTS))
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    if isinstance(result, str | dict) or not hasattr(result, "__len__") or len(result) != 1:
        raise TypeError(f"it must return a list with one score for each completion, and returned {result!r:.100}")
    [score] = result
    if score is not None and (isinstance(score, str) or not math.isfinite(score)):
        raise ValueError(f"a score must be a finite number or None, and it returned {score!r:.100}")
    return None if score is None else float(score)


def _accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """A parameter finds its column whatever its case. Without **kwargs, the function gets only what it names."""
    parameters = inspect.signature(function).parameters
    by_letters = {_letters(name): value for name, value in arguments.items()}
    named = {
        name: arguments.get(name, by_letters[_letters(name)]) for name in parameters if _letters(name) in by_letters
    }
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return arguments | named if takes_all else named


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


if __name__ == "__main__":
    main()
