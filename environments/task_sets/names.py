"""What people call their columns and splits, the likeliest first."""

import re
from collections.abc import Container, Iterable

from environments.episodes import Split

# The options that name columns.
ROLES = (
    *("prompt", "media", "answer", "aliases", "system", "solution"),
    *("choices", "distractors", "tests", "tools", "split"),
)
MESSAGES = ("messages", "conversations", "conversation", "chat")
PROMPT = (
    *("prompt", "question", "problem", "instruction", "query", "input", "task", "prompts", "questions", "inputs"),
    *("question_text", "problem_statement", "text", "sentence", "ctx", "goal"),
    *("q", "frage", "pregunta", "pergunta", "domanda", "vraag"),
)
ANSWER = (
    *("answer", "expected", "expected_answer", "final_answer", "correct_answer", "ground_truth", "answerkey"),
    *("answer_key", "reward_model.ground_truth", "target", "label", "gold", "golden", "answers.text", "answers"),
    *("expected_output", "reference", "result", "ideal", "output", "solution", "response", "completion"),
    *("accepted_answers", "acceptable_answers", "possible_answers", "golden_answers", "gold_answers"),
    *("best_answer", "correct_answers", "correct_option", "correct_choice", "correct_index", "cop"),
    *("targets", "correct", "a", "antwort", "réponse", "respuesta", "resposta", "risposta", "antwoord"),
)
# A column such as answer_type is about the answer, and does not hold it.
ABOUT = ("_id", "_no", "_number", "_num", "_type", "_format", "_length", "_category", "_source", "_name")
CONTEXT = (
    *("context", "contexts", "passage", "passages", "body", "article", "story", "paragraph", "paragraphs"),
    *("background", "scenario", "premise", "excerpt", "vignette", "kontext", "contexte", "contexto"),
)
SYSTEM = ("system", "system_prompt", "system_message")
SOLUTION = ("solution", "reference_solution", "worked_solution", "completion", "response", "rationale")
CHOICES = (
    *("choices", "options", "endings", "answer_choices", "answer_options", "question.choices"),
    *("multiple_choice_targets", "mc1_targets", "target_scores"),
)
# What the columns of a series, such as option_a and option_b, start with. The second kind may be something else.
CHOICE_WORDS = {"option", "choice", "ending", "opt", "alternative", "answer_option", "answer_choice"}
MAYBE_CHOICE_WORDS = {"", "answer", "ans", "mc_answer", "op", "sol", "solution", "candidate", "response"}
DISTRACTOR = re.compile(
    r"(?:(?:incorrect|wrong|false)_?(?:answer|option|choice)|distract[oe]r|wrong(?=_?\d))s?_?(?:\d+|[a-z])?"
)
ACCEPTED = {"accepted", "acceptable", "possible", "golden", "valid", "aliases", "alternatives"}
ALIAS = re.compile(
    r"(?:answer_)?alias(?:es)?|correct_answers|also_accept(?:ed)?|(?:accepted|acceptable|alternative|alternate|alt)_answers?(?:_?\d+)?"
)
TESTS = ("test_list", "test", "tests", "test_code", "unit_tests", "test_cases")
TEST_SETUP = ("test_imports", "test_setup_code")
CODE = ("canonical_solution", "code")
TOOLS = ("tools", "functions", "function", "apis", "available_tools", "tool_definitions", "tool_schemas")
MEDIA = re.compile(
    r"(?:decoded_|question_)?(?:image|img|picture|photo|screenshot|diagram|audio|video)s?"
    r"(?:_?\d+|_(?:id|path|url|file|name|filename|bytes|base64|data)s?)?"
)
FILE_WORDS = {"file", "filename", "path", "name", "id", "clip", "recording", "scan", "page"}
# Beside a picture or a recording, these say what is in it.
TRANSCRIPT = ("transcription", "transcript", "text", "sentence", "caption", "latex", "formula", "bbox", "box")
SPLIT = ("split", "set", "subset", "partition")

# Words in the names of columns that a question may need, that give its answer away, and that only describe it.
QUESTION_PARTS = {*PROMPT, *CONTEXT, "document", "documents", "table", "code", "snippet", "hypothesis", "statement"}
ANSWER_PARTS = {
    *("answer", "answers", "solution", "solutions", "explanation", "rationale", "reasoning", "cot"),
    *("thought", "thinking"),
    *("equation", "formula", "proof", "steps", "analysis", "justification", "derivation", "working", "exp", "program"),
    *("response", "responses", "completion", "completions", "output", "outputs", "generation", "generations", "chosen"),
    *("rejected", "target", "expected", "truth", "gold", "reward", "rubric", "criteria", "feedback", "tests", "kwargs"),
}
METADATA = {
    *("id", "uid", "uuid", "index", "idx", "source", "sources", "url", "link", "title", "category", "topic", "subject"),
    *("type", "level", "difficulty", "grade", "domain", "field", "tag", "tags", "note", "notes", "comment", "comments"),
    *("remarks", "author", "license", "date", "canary", "meta", "metadata", "extra", "test", "reference", "references"),
    *("language", "chapter", "section", "skill", "status", "points"),
}
# A title may be the question itself, so its cells decide.
TITLES = {"title", "subject", "heading", "headline"}
# Lists that describe a task. Any other list may be its data, as the numbers of a Countdown puzzle are.
DESCRIBING_LISTS = {
    *("ids", "keywords", "categories", "topics", "subjects", "skills", "concepts", "labels", "types", "domains"),
    *("authors", "annotators", "annotations", "languages", "urls", "links", "files", "docs", "aliases", "entities"),
    *("embedding", "embeddings", "mask", "scores", "ratings", "votes", "rewards", "correctness", "reasons", "spans"),
}
# One letter names a column only among others that are known.
HEADINGS = {name for name in (*MESSAGES, *PROMPT, *ANSWER) if len(name) > 1}
OFFICEQA = {"uid", "question", "answer", "source_docs", "source_files"}

_SPLITS = {
    Split.TRAINING: ("train", "training"),
    Split.VALIDATION: ("validation", "valid", "val", "dev"),
    Split.HELD_OUT: ("test", "testing", "heldout", "holdout", "eval", "evaluation"),
    Split.QUALIFICATION: ("qualification",),
}
_SPLIT_BY_WORD = {word: split for split, words in _SPLITS.items() for word in words}
# Such as testmini, trainset and devtest.
_SPLIT_WORD = re.compile(
    rf"(?:dev(?=test)|mini)?({'|'.join(_SPLIT_BY_WORD)})(?:sets?|data|split|mini|lite|small|full|easy|hard)?"
)


def first(wanted: Iterable[str], columns: Container[str]) -> str | None:
    return next((name for name in wanted if name in columns), None)


def words(column: str) -> set[str]:
    return set(re.split(r"[_.\d]+", column))


def columns_of(option: str | list[str] | None) -> list[str]:
    return [option] if isinstance(option, str) else option or []


def is_metadata(column: str) -> bool:
    return column.endswith(ABOUT) or bool(words(column) & METADATA and not words(column) & QUESTION_PARTS)


def is_split(text: str) -> bool:
    """Whether the text is a split's name and nothing more."""
    return bool(_SPLIT_WORD.fullmatch(re.sub(r"[ _-]", "", text.casefold())))


def split_named(text: str) -> Split | None:
    """From a cell, a sheet's name or a path, such as data/train-00001.parquet. None if it names none, or several."""
    text = re.sub("(?<=[a-z])(?=Test|Train)", " ", text).casefold()
    words = re.findall("[a-z]+", re.sub("(held|hold).out", r"\1out", text))
    found = {_SPLIT_BY_WORD[word[1]] for word in map(_SPLIT_WORD.fullmatch, words) if word}
    return found.pop() if len(found) == 1 else None
