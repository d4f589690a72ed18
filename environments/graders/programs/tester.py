"""Runs a reply's code and then its task's tests. It is given to `python -c` in a sandbox of its own.

It reads two JSON lines, and writes one for each stage that it reaches. The tests are sent only once the reply's code
has been loaded, with a token that a pass must repeat, so code that exits early or prints a verdict gains nothing.
"""

import ast
import builtins
import json
import os
import resource
import sys
import textwrap
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

MEMORY_BYTES = 4 * 2**30
FILE_BYTES = 2**26
REPLY, TESTS = "<reply>", "<tests>"
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def main() -> None:
    requests, responses = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    for stream in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)

    def say(**fields: object) -> None:
        print(json.dumps(fields), file=responses, flush=True)

    job = json.loads(requests.readline())
    limits = {
        resource.RLIMIT_CPU: job["seconds"],
        resource.RLIMIT_DATA: MEMORY_BYTES,
        resource.RLIMIT_FSIZE: FILE_BYTES,
    }
    for kind, most in limits.items():
        with suppress(ValueError, OSError):
            resource.setrlimit(kind, (most, most))
    # A copy, so that the reply cannot redefine `abs` for the tests.
    untouched = dict(vars(builtins))
    module = sys.modules["solution"] = ModuleType("solution")
    say()
    try:
        exec(compile(program(job["blocks"], job["prompt"]), REPLY, "exec"), vars(module))
    except BaseException as error:
        return say(failed=f"Its code raised {explained(error)}")
    say()
    tests = json.loads(requests.readline())
    # MBPP asks for functions named `sum` and `min`, and its first test shows them.
    asked = {name for name in untouched if f"assert {name}(" in job["prompt"] or f"def {name}(" in job["prompt"]}
    own = {name: each for name, each in vars(module).items() if name not in untouched or name in asked}
    names = {name: checked(each) if type(each) is FunctionType else each for name, each in own.items()}
    try:
        if not runs_anything(tree := ast.parse(tests["code"], TESTS)):
            raise ValueError("they define tests and call none, so any reply would pass")
        exec(compile(tree, TESTS, "exec"), names | {"__builtins__": untouched, "__name__": "__main__"})
    except BaseException as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [tests["code"].split("\n")[(each.lineno or 1) - 1] for each in frames if each.filename == TESTS]
        # unittest.main() looks for its tests in another module, and exits.
        is_setup = isinstance(error, ImportError) or frames[-1].filename.endswith("unittest/main.py")
        if not lines or (is_setup and all(each.filename != REPLY for each in frames)):
            return say(error=f"The task's tests cannot run: {explained(error)}")
        return say(failed=f"{lines[-1].strip():.300} raised {explained(error)}")
    return say(passed=tests["token"])


def program(blocks: list[str], prompt: str) -> ast.Module:
    """A prompt that is code comes first, for its imports and helpers. The reply may be its last function's body."""
    opening = parsed(prompt)
    if not (opening and opening.body and isinstance(opening.body[-1], DEFINITIONS)):
        opening = None
    trees = [tree for block in blocks if (tree := parsed(textwrap.dedent(block)))]
    defined = {each.name for tree in trees for each in tree.body if isinstance(each, DEFINITIONS)}
    if opening and getattr(opening.body[-1], "name", None) not in defined:
        # Reading the answer took the indentation from a bare reply's first line.
        for body in (blocks[0], f"    {blocks[0]}", textwrap.indent(blocks[0], "    ")):
            if body[:1].isspace() and (whole := parsed(f"{prompt}\n{body}")):
                return whole
    # Other blocks show how to use the code, or what it prints.
    kinds = (*DEFINITIONS, ast.Import, ast.ImportFrom)
    wanted = [tree for tree in trees if any(isinstance(each, kinds) for each in tree.body)] or [ast.parse(blocks[0])]
    statements = [each for tree in wanted for each in tree.body if not is_example(each)]
    futures = [each for each in statements if isinstance(each, ast.ImportFrom) and each.module == "__future__"]
    return ast.Module([*futures, *(opening.body if opening else []), *(x for x in statements if x not in futures)], [])


def parsed(code: str) -> ast.Module | None:
    with suppress(SyntaxError, ValueError):
        return ast.parse(code)
    return None


def is_example(statement: ast.stmt) -> bool:
    """The reply is judged by the task's tests, and not by its own."""
    match statement:
        case ast.Assert() | ast.Expr(ast.Call(ast.Name("print"))):
            return True
    return False


def runs_anything(tests: ast.Module) -> bool:
    statements = (each for each in tests.body if not isinstance(each, DEFINITIONS))
    return any(isinstance(node, ast.Assert | ast.Call | ast.Raise) for each in statements for node in ast.walk(each))


def checked(function: FunctionType) -> Callable[..., Any]:
    """A value that equals everything would pass any assertion."""

    def call(*arguments: Any, **options: Any) -> Any:
        waiting, seen = [result := function(*arguments, **options)], set()
        while waiting:
            if type(value := waiting.pop()) in (int, float, str, bool) or id(value) in seen:
                continue
            seen.add(id(value))
            if (value == object()) is True or (is_plain(value) and type(value).__eq__.__class__ is FunctionType):
                raise AssertionError("it returned a value that decides for itself what it equals")
            if isinstance(value, list | tuple | set | frozenset | dict):
                waiting += [*value, *value.values()] if isinstance(value, dict) else value
        return result

    return call


def is_plain(value: object) -> bool:
    """Whether a class of the reply's own poses as a number, a text or a container."""
    return type(value).__module__ == "solution" and isinstance(value, int | float | str | list | tuple | set | dict)


def explained(error: BaseException) -> str:
    return f"{type(error).__name__}: {error!s:.300}".removesuffix(": ")


if __name__ == "__main__":
    main()
    # Not waiting for threads that the reply has started.
    os._exit(0)
