"""Makes one task of one row."""

import re
from typing import Any

from environments.episodes import Message, Split, Tool
from environments.graders.structured import calls_in
from environments.task_sets.answers import OR, accepted_in, after, listed_in
from environments.task_sets.choices import choices_in, shuffled_choices
from environments.task_sets.conversations import before_calls, conversation_in, last_reply
from environments.task_sets.media_cells import MediaReader, with_media
from environments.task_sets.names import CONTEXT
from environments.task_sets.omissions import MediaCheck, shows_media
from environments.task_sets.options import Options
from environments.task_sets.programs import calls_text, fenced_solution, tests_in, tools_in, with_example
from environments.task_sets.readers.archives import Attachments
from environments.task_sets.splitting import splits_by_cell
from environments.task_sets.stored import StoredTask
from environments.task_sets.table import BadRow, Row, cell, is_filled, most, plain, quoted, single, text_in, text_of
from runs.protocol.media import Part
from runs.protocol.media import text_in as words_in
from runs.protocol.text import MAX_GRADING_CHARACTERS

_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|ERROR!|DATE!)")
_ROUNDED_BY_EXCEL = re.compile(r"\d[.,]\d{5}E\+\d\d")


class RowReader:
    """Reads one row at a time, with what was decided from all the rows."""

    def __init__(self, mapping: Options, columns: list[str], rows: list[Row], files: Attachments) -> None:
        self.mapping = mapping
        self.unseen = None if mapping.text_only else MediaCheck(mapping, columns, rows)
        self.media = MediaReader(mapping.media or [], files)
        self.prefill = "" if mapping.tools else _prefill(mapping, rows)
        is_split = mapping.split and not (mapping.split_by_content or mapping.evaluation_only)
        self.splits = splits_by_cell(mapping.split or "", rows) if is_split else None
        # Beside real lists, a semicolon is part of an answer.
        self.divides = mapping.answer_list == "any" and not any(
            listed_in(cell(row, mapping.answer)) for row in rows if text_in(row, mapping.answer)
        )

    def task(self, row: Row, folder: str) -> StoredTask:
        """`folder` is that of the row's table."""
        try:
            parts = self._media_parts(row, folder)
            messages, reply = self._conversation(row, bool(parts))
            tools = plain(tools_in(row, self.mapping.tools)) if self.mapping.tools else None
            answer, solution = self._answer_and_solution(row, messages[-1], reply, tools)
            columns = self._other_columns(row, answer)
        except RecursionError:
            raise BadRow("is nested too deeply") from None
        if self.mapping.instruction:
            messages[-1]["content"] = f"{messages[-1]['content']}\n\n{self.mapping.instruction}".strip()
        if parts:
            messages = _with_every_file(with_media(messages, parts))
        opening = messages if len(messages) > 1 or parts else None
        if len(answer) + 4 * answer.count(OR) > MAX_GRADING_CHARACTERS:
            what = "tests" if self.mapping.tests else "an answer"
            raise BadRow(f"has {what} of {len(answer):,} characters, and the limit is {MAX_GRADING_CHARACTERS:,}")
        whole = None if solution == answer else solution
        return StoredTask(words_in(messages[-1]["content"]), answer, opening, whole, columns, self._split(row), tools)

    def _media_parts(self, row: Row, folder: str) -> list[Part]:
        if self.unseen is None:
            return []
        chat = cell(row, (self.mapping.prompt or [""])[0])
        parts = self.media.parts_of(row, before_calls(chat) if self.mapping.tools else chat, folder)
        self.unseen.check(row, bool(parts))
        return parts

    def _answer_and_solution(
        self, row: Row, question: Message, reply: str, tools: list[Tool] | None
    ) -> tuple[str, str]:
        mapping = self.mapping
        if mapping.tests:
            tests = tests_in(row, mapping.tests, prompt := words_in(question["content"]))
            question["content"] = with_example(prompt, tests)
            return tests, fenced_solution(cell(row, mapping.solution), prompt)
        if tools is not None:
            # Where a conversation goes on in words, the right reply calls nothing.
            given = plain(cell(row, mapping.answer)) if mapping.answer else reply and calls_in(reply)
            return calls_text(given, tools), ""
        answer, worked = self._answer(row, reply)
        return self._add_choices(row, question, answer), _text(row, mapping.solution) or worked

    def _conversation(self, row: Row, has_media: bool) -> tuple[list[Message], str]:
        """The opening, and the reply with which a conversation ends. The model must not see that one."""
        columns = self.mapping.prompt or []
        messages = conversation_in(cell(row, columns[0]), bool(self.mapping.tools)) if len(columns) == 1 else None
        if messages is None:
            parts = (part for name in columns for part in _paragraphs(row, name) if part)
            messages = [Message(role="user", content="\n\n".join(parts))]
        reply = words_in(messages.pop()["content"]) if messages[-1]["role"] == "assistant" else ""
        if not (messages and messages[-1]["role"] == "user"):
            raise BadRow("has a conversation with no user message to answer")
        if not (columns or has_media):
            raise BadRow(f"has no file in the column {' or '.join(self.mapping.media or [])}")
        if columns and (not messages[-1]["content"] or (len(columns) > 1 and not _has_question(row, columns))):
            raise BadRow(f"has no prompt in the column {' or '.join(columns)}")
        if messages[0]["role"] != "system" and (system := _text(row, self.mapping.system)):
            messages.insert(0, Message(role="system", content=system))
        opening = [message for message in messages if message["content"] or message["role"] != "system"]
        return opening, "" if self.prefill else reply

    def _answer(self, row: Row, reply: str) -> tuple[str, str]:
        """The answer, and the worked solution that it came with."""
        mapping = self.mapping
        answer = _text(row, mapping.answer) if mapping.answer else reply
        if mapping.answer_after and (answer or not mapping.answer):
            reply, answer = reply or answer, after(mapping.answer_after, answer)
        accepted = accepted_in(cell(row, mapping.answer), self.divides) if mapping.answer_list == "any" else [answer]
        if mapping.answer and not any(accepted):
            raise BadRow(f"has no answer in the column {mapping.answer}")
        accepted += (alias for name in mapping.aliases or [] for alias in accepted_in(cell(row, name), divide=True))
        answer = OR.join(dict.fromkeys(accepted))
        if _ROUNDED_BY_EXCEL.fullmatch(answer):
            raise BadRow(f"has the answer {answer}, which is how Excel rounds a long number. Format the column as text")
        return answer, reply

    def _add_choices(self, row: Row, question: Message, answer: str) -> str:
        """Returns the answer, which is then a letter."""
        mapping, form = self.mapping, self.mapping.answer_form or "letter"
        if mapping.distractors:
            divide = len(mapping.distractors) == 1 and mapping.distractors[0].endswith("s")
            wrong = (text for name in mapping.distractors for text in accepted_in(cell(row, name), divide))
            choices, form = shuffled_choices(answer, wrong, words_in(question["content"])), "text"
        elif mapping.choices:
            choices = choices_in(row, mapping.choices)
            if choices.marked and not answer:
                # Such files often have the right one first.
                answer, form = choices.marked, "text"
                choices = shuffled_choices(answer, set(choices.texts) - {answer}, words_in(question["content"]))
        else:
            return answer
        question["content"] = f"{question['content']}\n\n{choices.listed()}"
        return answer and choices.letter_of(answer, form)

    def _other_columns(self, row: Row, answer: str) -> dict[str, Any]:
        mapping = self.mapping
        used = {*(mapping.prompt or []), *(mapping.media or []), mapping.system, mapping.split, mapping.tools, ""}
        # A reward function gets these as TRL would give them: a number stays a number, and code keeps its indentation.
        columns = {key: plain(value) for key, value in row.items() if key not in used}
        # It always gets `answer`, so a column that holds only the answer's text is kept only under another name.
        if (
            mapping.answer
            and isinstance(columns.get(mapping.answer), str)
            and not (mapping.answer_after or OR in answer)
        ):
            columns[mapping.answer] = answer
            if mapping.answer == "answer":
                del columns["answer"]
        return columns

    def _split(self, row: Row) -> Split | None:
        if self.splits is None:
            return None
        text = text_in(row, self.mapping.split)
        if (split := self.splits.get(text)) is None:
            raise BadRow(f"has the split {quoted(text)}, and not train, validation or test" if text else "has no split")
        return split


def _with_every_file(messages: list[Message]) -> list[Message]:
    if any(shows_media(words_in(message["content"])) for message in messages):
        raise BadRow("has an image in its text, beside those in its columns, that the model would not get", "text_only")
    return messages


def _prefill(mapping: Options, rows: list[Row]) -> str:
    """The words with which the conversations start the reply, if their last messages are not whole replies."""
    replies = [(reply, row) for row in rows if (reply := last_reply(cell(row, (mapping.prompt or [""])[0])))]
    if most("<think>" in reply and "</think>" not in reply for reply, _ in replies):
        return replies[0][0]
    if mapping.answer:
        answers = ((reply, accepted_in(text_in(row, mapping.answer), divide=False)) for reply, row in replies)
        is_start = most(not any(each.casefold() in reply.casefold() for each in wanted) for reply, wanted in answers)
    else:
        is_start = most(reply.endswith(":") for reply, _ in replies)
    return replies[0][0] if is_start else ""


def _text(row: Row, column: str | None) -> str:
    if not column:
        return ""
    value = cell(row, column)
    is_chat = isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]
    messages = conversation_in(value) if is_chat else None
    text = words_in(messages[-1]["content"]) if messages else text_of(single(value))
    if text == "#DATE!":
        raise BadRow(f"has a date with no year in {column}, which Excel makes of 1/2. Format the column as text")
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise BadRow(f"has the spreadsheet error {text} in {column}")
    return text


def _paragraphs(row: Row, column: str) -> list[str]:
    value = cell(row, column)
    is_passages = isinstance(value, list) and column in CONTEXT and all(isinstance(each, str) for each in value)
    return [text_of(each) for each in value] if is_passages else [_text(row, column)]


def _has_question(row: Row, columns: list[str]) -> bool:
    """False if the row has only its passage."""
    asking = [name for name in columns if name not in CONTEXT]
    return not asking or any(is_filled(cell(row, name)) for name in asking)
