"""Makes one task of one row."""

import re
from typing import Any

from environments.episodes import Message, Split
from environments.task_sets.cells import plain, text_of
from environments.task_sets.choices import choices_in, letter_of, listed
from environments.task_sets.conversations import conversation_in
from environments.task_sets.mapping import Row, cell
from environments.task_sets.names import split_named
from environments.task_sets.options import Options
from environments.task_sets.stored import StoredTask
from environments.task_sets.table import BadRow, quoted
from runs.protocol.limits import MAX_GRADING_CHARACTERS

_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|ERROR!|DATE!)")
_ROUNDED_BY_EXCEL = re.compile(r"\d[.,]\d{5}E\+\d\d")


def task_of(row: Row, mapping: Options) -> StoredTask:
    try:
        messages, reply = _conversation(row, mapping)
        answer, worked = _answer(row, mapping, reply)
        if mapping.choices:
            choices = choices_in([cell(row, name) for name in mapping.choices])
            messages[-1]["content"] += f"\n\n{listed(choices)}"
            answer = answer and letter_of(answer, choices, mapping.answer_form or "letter")
        solution = _text(row, mapping.solution) or worked
        columns = _other_columns(row, mapping, answer)
    except RecursionError:
        raise BadRow("is nested too deeply") from None
    opening = messages if len(messages) > 1 else None
    return StoredTask(
        messages[-1]["content"],
        answer,
        opening,
        None if solution == answer else solution,
        columns,
        _split(row, mapping),
    )


def _text(row: Row, column: str | None) -> str:
    if not column:
        return ""
    text = _said(cell(row, column))
    if text == "#DATE!":
        raise BadRow(f"has a date with no year in {column}, which Excel makes of 1/2. Format the column as text")
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise BadRow(f"has the spreadsheet error {text} in {column}")
    return text


def _said(value: Any) -> str:
    if not isinstance(value, list) or not value:
        return text_of(value)
    if isinstance(value[0], dict) and "role" in value[0] and (messages := conversation_in(value)):
        return messages[-1]["content"]
    # A list of one, or of one text that several people gave.
    return text_of(
        value[0] if len(value) == 1 or all(each == value[0] and isinstance(each, str) for each in value) else value
    )


def _conversation(row: Row, mapping: Options) -> tuple[list[Message], str]:
    """The opening, and the reply with which a conversation ends. The model must not see that one."""
    columns = mapping.prompt or []
    messages = conversation_in(cell(row, columns[0])) if len(columns) == 1 else None
    if messages is None:
        messages = [Message(role="user", content="\n\n".join(filter(None, (_text(row, name) for name in columns))))]
    reply = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
    if not (messages and messages[-1]["role"] == "user"):
        raise BadRow("has a conversation with no user message to answer")
    if not messages[-1]["content"]:
        raise BadRow(f"has no prompt in the column {' or '.join(columns)}")
    if messages[0]["role"] != "system" and (system := _text(row, mapping.system)):
        messages.insert(0, Message(role="system", content=system))
    return [message for message in messages if message["content"] or message["role"] != "system"], reply


def _answer(row: Row, mapping: Options, reply: str) -> tuple[str, str]:
    """The answer, and the worked solution that it came with."""
    answer = _text(row, mapping.answer) if mapping.answer else reply
    if mapping.answer and not answer:
        raise BadRow(f"has no answer in the column {mapping.answer}")
    if mark := mapping.answer_after:
        reply, answer = reply or answer, answer.rpartition(mark)[2].strip() if mark in answer else ""
        if not answer:
            raise BadRow(f"has no answer after {mark}")
    if len(answer) > MAX_GRADING_CHARACTERS:
        raise BadRow(f"has an answer of {len(answer):,} characters, and the limit is {MAX_GRADING_CHARACTERS:,}")
    if _ROUNDED_BY_EXCEL.fullmatch(answer):
        raise BadRow(f"has the answer {answer}, which is how Excel rounds a long number. Format the column as text")
    return answer, reply


def _other_columns(row: Row, mapping: Options, answer: str) -> dict[str, Any]:
    used = {*(mapping.prompt or []), mapping.system, mapping.split, ""}
    # A reward function gets these as TRL would give them: a number stays a number, and code keeps its indentation.
    columns = {key: plain(value) for key, value in row.items() if key not in used}
    # It always gets `answer`, so a column that holds only the answer's text is kept only under another name.
    if mapping.answer and isinstance(columns.get(mapping.answer), str) and not mapping.answer_after:
        columns[mapping.answer] = answer
        if mapping.answer == "answer":
            del columns["answer"]
    return columns


def _split(row: Row, mapping: Options) -> Split | None:
    if not mapping.split or mapping.split_by_content or mapping.evaluation_only:
        return None
    text = _text(row, mapping.split)
    if (split := split_named(text)) is None:
        raise BadRow(f"has the split {quoted(text)}, and not train, validation or test" if text else "has no split")
    return split
