"""Loads a file of reward functions and calls them as TRL or verl does: one JSON line in, one out."""

import ast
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
import textwrap
import traceback
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

MEMORY_BYTES = 4 * 2**30
# The uploaded files form this package, so that relative imports work.
PACKAGE = "uploaded"
MODULE = "reward_functions"
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")

Function = Callable[..., Any]
Json = dict[str, Any]


class TakesOneAttempt(Exception):
    """The function cannot be given a whole group."""


class Caller:
    _module: ModuleType

    def __init__(self) -> None:
        # One loop for all calls, as in TRL, so that a function may keep a lock or a client between them.
        self._runner = asyncio.Runner()

    def respond(self, request: Json) -> Json:
        try:
            if "load" in request:
                self._module = _load(Path(request["load"]))
                return {"scores": None}
            return {"scores": self._scores(getattr(self._module, request["function"]), request)}
        except TakesOneAttempt:
            return {"scores": None}
        except (Exception, SystemExit) as error:
            return {"error": _explained(error)}

    def _scores(self, function: Function, request: Json) -> list[float | None]:
        rows, parameters = request["rows"], list(inspect.signature(function).parameters)
        if "solution_strs" in parameters:
            lists = {f"{name}s": [row["verl"][name] for row in rows] for name in VERL_ARGUMENTS}
            result = self._call(function, lists)
        elif _is_for_verl(parameters):
            if len(rows) > 1:
                raise TakesOneAttempt
            arguments = rows[0]["verl"]
            if "solution_str" not in parameters:
                # verl's own scorers each have their name for the reply, and are called by position.
                arguments[parameters[parameters.index("ground_truth") - 1]] = arguments.pop("solution_str")
            result = [self._call(function, arguments)]
        else:
            if len(rows) > 1 and _reads_one_completion(function):
                raise TakesOneAttempt
            result = self._call(function, _trl_arguments(request))
        is_list = hasattr(result, "__len__") and not isinstance(result, str | dict)
        if is_list and len(result) == 1 < len(rows):
            raise TakesOneAttempt
        if not is_list or len(result) != len(rows):
            raise TypeError(f"it must return a list with one score for each completion, and returned {result!r:.100}")
        return list(map(_score, result))

    def _call(self, function: Function, arguments: Json) -> Any:
        result = function(**_accepted(function, arguments))
        return self._runner.run(result) if inspect.iscoroutine(result) else result


def main() -> None:
    requests, responses = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    # What a function prints goes to the log, and it reads nothing.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    caller = Caller()
    for line in requests:
        request = json.loads(line)
        # The parent stops a call that is late. This ends one whose parent has died.
        faulthandler.dump_traceback_later(request["seconds"] + 30, exit=True)
        response = caller.respond(request)
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        print(json.dumps(response), file=responses, flush=True)


def _load(path: Path) -> ModuleType:
    """`path` is a Python file, or a zip file with helpers whose comment names the main file."""
    package = [PACKAGE]
    sys.modules[PACKAGE] = ModuleType(PACKAGE)
    sys.modules[PACKAGE].__path__ = [str(root := Path.cwd() / PACKAGE)]
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            archive.extractall(root)
            path = root / archive.comment.decode()
        package += path.parent.relative_to(root).parts
        sys.path[:0] = [str(path.parent), str(root)]
        os.chdir(path.parent)
    spec = importlib.util.spec_from_file_location(".".join([*package, MODULE]), path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _explained(error: BaseException) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_globals.get("__name__", "").endswith(f".{MODULE}")]
    text = f"{type(error).__name__}: {str(error)[:1000]}" + (f" (line {lines[-1]})" if lines else "")
    if isinstance(error, ModuleNotFoundError):
        text += ". Upload a helper file together with the grader, or install a package on the worker."
    return text


def _is_for_verl(parameters: list[str]) -> bool:
    is_for_trl = {"prompts", "completions", "completion_ids"} & set(parameters)
    return not is_for_trl and ("solution_str" in parameters or "ground_truth" in parameters[1:])


def _trl_arguments(request: Json) -> Json:
    rows = [row["trl"] for row in request["rows"]]
    arguments: Json = {name: [row[name] for row in rows] for name in rows[0]}
    if None in arguments.get("completion_ids", ()):
        arguments["completion_ids"] = _NoTokens()
    # The trainer is in another process, so there is nowhere to log to.
    loggers = dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None)
    return arguments | loggers | {"trainer_state": SimpleNamespace(**request.get("trainer_state", {}))}


class _NoTokens:
    """Stands for `completion_ids` where there is no tokenizer, and says so to a function that reads them."""

    def __bool__(self) -> bool:
        return False

    def __getitem__(self, _: object) -> None:
        raise LookupError("it reads completion_ids, and no model's tokenizer is at hand")


def _reads_one_completion(function: Function) -> bool:
    """Whether it only ever reads `completions[0]`. Given a group, it would score all by the first."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, TypeError, SyntaxError):
        return False
    first, measured = [], []
    for node in nodes:
        match node:
            case ast.Subscript(value, ast.Constant(0) | ast.UnaryOp(ast.USub(), ast.Constant(1))):
                first.append(value)
            case ast.Assign([ast.List([ast.Name()]) | ast.Tuple([ast.Name()])], value):
                first.append(value)
            case ast.Call(ast.Name("len"), [value]):
                measured.append(value)
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == "completions" and node not in measured]
    return bool(uses) and all(use in first for use in uses)


def _score(value: Any) -> float | None:
    if isinstance(value, dict) and "score" in value:
        value = value["score"]
    if value is not None and (isinstance(value, str) or not math.isfinite(value)):
        raise ValueError(f"a score must be a finite number or None, and it returned {value!r:.100}")
    return None if value is None else float(value)


def _accepted(function: Function, arguments: Json) -> Json:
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
