"""What people call their columns and splits, the likeliest first."""

import re

from environments.episodes import Split

MESSAGES = ("messages", "conversations", "conversation", "chat")
PROMPT = (
    *("prompt", "question", "problem", "instruction", "query", "input", "task", "prompts", "questions", "inputs"),
    *(
        "question_text",
        "problem_statement",
        "text",
        "sentence",
        "q",
        "frage",
        "pregunta",
        "pergunta",
        "domanda",
        "vraag",
    ),
)
ANSWER = (
    *("answer", "expected", "expected_answer", "final_answer", "correct_answer", "ground_truth", "answerkey"),
    *("answer_key", "reward_model.ground_truth", "target", "label", "gold", "answers.text", "answers"),
    *("expected_output", "reference", "result", "ideal", "output", "solution", "response", "completion"),
    *("targets", "correct", "a", "antwort", "réponse", "respuesta", "resposta", "risposta", "antwoord"),
)
# A column such as answer_type is about the answer, and does not hold it.
ABOUT = ("_id", "_no", "_number", "_num", "_type", "_format", "_length", "_category", "_source")
CONTEXT = ("context", "passage")
SYSTEM = ("system", "system_prompt", "system_message")
SOLUTION = ("solution", "reference_solution", "completion", "response")
CHOICES = ("choices", "options", "endings")
CHOICE_PREFIXES = ("", "option_", "choice_", "answer_", "option", "choice")
SPLIT = ("split", "set", "subset", "partition")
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


def split_named(text: str) -> Split | None:
    """From a cell, a sheet's name or a path, such as data/train-00001.parquet. None if it names none, or several."""
    words = re.findall("[a-z]+", re.sub("(held|hold).out", r"\1out", text.casefold()))
    found = {_SPLIT_BY_WORD[word[1]] for word in map(_SPLIT_WORD.fullmatch, words) if word}
    return found.pop() if len(found) == 1 else None
