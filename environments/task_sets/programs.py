"""Tasks for which a program checks the reply: code with its tests, and questions with tools to call."""

import json
import re
from typing import Any

from environments.episodes import Tool
from environments.graders.structured import Call, calls_in, calls_of, expected_calls
from environments.task_sets import names
from environments.task_sets.table import BadRow, Row, cell, clean, is_filled, most, structure_in, text_in

_ASSERTS = re.compile(r"^\s*assert\b", re.MULTILINE)
_DEFINES = re.compile(r"^(?:async )?def (\w+)\(", re.MULTILINE)
_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_TYPES |= dict.fromkeys(("list", "tuple", "set"), "array")


def test_columns(columns: list[str], rows: list[Row]) -> list[str]:
    """HumanEval's `test`, or MBPP's `test_list` after the code that sets it up."""
    found = (name for name in names.TESTS if name in columns)
    main = next((name for name in found if most(_ASSERTS.search(_code(cell(row, name))) for row in rows)), None)
    return [*(name for name in names.TEST_SETUP if name in columns), main] if main else []


def are_tests(answer: str) -> bool:
    return bool(_ASSERTS.search(answer))


def tests_in(row: Row, columns: list[str], prompt: str) -> str:
    if not are_tests(tests := "\n".join(filter(None, (_code(cell(row, name)) for name in columns)))):
        raise BadRow(f"has no assert statement in the column {columns[-1]}")
    # Such tests only define a function. Left uncalled, it would pass every reply.
    if "def check(" in tests and not re.search(r"^check\(", tests, re.MULTILINE):
        if not (entry_point := text_in(row, "entry_point") or "".join(_DEFINES.findall(prompt)[-1:])):
            raise BadRow("has tests in a function named check, and no entry_point column to say what they check")
        return f"{tests}\n\ncheck({entry_point})"
    uncalled = (name for name in _DEFINES.findall(tests) if name.startswith("test") and tests.count(f"{name}(") == 1)
    return "\n".join([tests, *(f"{name}()" for name in uncalled)])


def with_example(prompt: str, tests: str) -> str:
    """A task in words does not name the function. One test does, and the others stay unseen."""
    first = next((line for line in tests.split("\n") if line.startswith("assert")), None)
    if first is None or _DEFINES.search(prompt) or _ASSERTS.search(prompt):
        return prompt
    return f"{prompt}\nYour code should pass tests such as this one:\n{first}"


def fenced_solution(value: Any, prompt: str) -> str:
    """HumanEval's solutions are only the bodies of their prompts' functions."""
    code = value.replace("\r\n", "\n").strip("\n") if isinstance(value, str) else ""
    if not code.strip() or "```" in code:
        return clean(code)
    is_body = code[0].isspace() and _DEFINES.search(prompt)
    return "```python\n{}\n```".format(clean(f"{prompt}\n{code}" if is_body else code))


def _code(value: Any) -> str:
    lines = structure_in(value)
    return clean("\n".join(map(str, lines)) if isinstance(lines, list) else value if isinstance(value, str) else "")


def tools_column(columns: list[str], rows: list[Row]) -> str:
    listing = (name for name in names.TOOLS if name in columns)
    return next((name for name in listing if most(_has_tools(cell(row, name)) for row in rows)), "")


def _has_tools(value: Any) -> bool:
    return is_filled(value) and isinstance(structure_in(value), list | dict)


def tools_in(row: Row, column: str) -> list[Tool]:
    """In OpenAI's shape, whether they have it, lack its wrapper, or list their parameters as xLAM does."""
    listed, tools = structure_in(cell(row, column)) or [], []
    for item in listed if isinstance(listed, list) else [listed]:
        function = item.get("function", item) if isinstance(item := structure_in(item), dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadRow(f"has a tool with no name in the column {column}")
        parameters = structure_in(function.get("parameters") or function.get("input_schema")) or {}
        if not isinstance(parameters, dict):
            raise BadRow(f"has a tool, {function['name']:.80}, whose parameters are not an object")
        described = {"name": function["name"], "description": str(function.get("description") or "")}
        tools.append({"type": "function", "function": described | {"parameters": _schema(parameters)}})
    return tools


def _schema(parameters: dict[str, Any]) -> dict[str, Any]:
    if isinstance(parameters.get("type"), str) or not all(isinstance(each, dict) for each in parameters.values()):
        # Parquet gives every tool the properties of all the others, as nulls.
        listed = parameters.get("properties")
        properties = {name: each for name, each in listed.items() if each} if isinstance(listed, dict) else {}
        return parameters | {"type": "object", "properties": properties}
    written = {name: str(each.get("type") or "str").lower() for name, each in parameters.items()}
    kinds = {name: re.split(r"\W", kind)[0] for name, kind in written.items()}
    known = {name: _TYPES.get(kind, kind if kind in _TYPES.values() else "string") for name, kind in kinds.items()}
    return {
        "type": "object",
        "properties": {name: each | {"type": known[name]} for name, each in parameters.items()},
        "required": [
            name for name, each in parameters.items() if "optional" not in written[name] and "default" not in each
        ],
    }


def calls_text(value: Any, tools: list[Tool]) -> str:
    """The expected calls in one form. Words are refused, since a grader of calls would pass any words."""
    calls: list[Call] | None = calls_of(structure_in(value))
    if calls is None and isinstance(value, str):
        calls = expected_calls(calls_in(value) or "") or None
    if calls is None or not all(isinstance(call["arguments"], dict) for call in calls):
        raise BadRow("has tools, and an answer that is neither calls of them nor [] for no call", "text_only")
    if unknown := {call["name"] for call in calls} - {tool["function"]["name"] for tool in tools}:
        raise BadRow(f"has an answer that calls {min(unknown):.80}, which is not among its tools")
    return json.dumps(calls, ensure_ascii=False)
