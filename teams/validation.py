"""Turns a request's body into a typed value, or into refusals that name their fields as the pages do."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from teams.refusals import Refused, refuse_all

MAX_PROBLEMS = 20
MAX_QUOTED_CHARACTERS = 80
# Any other field's label is its name, with spaces for underscores.
LABELS = {
    "config": "configuration",
    "cpus": "processor cores",
    "disk_mb": "disk quota (MiB)",
    "env": "environment variables",
    "git_ref": "branch, tag or commit",
    "git_url": "git URL",
    "gpus": "GPUs",
    "grace_seconds": "grace period",
    "max_characters": "most characters",
    "max_episode_tokens": "tokens in an episode",
    "max_new_tokens": "tokens in a reply",
    "max_turns": "turns in an episode",
    "memory_mb": "memory limit (MiB)",
    "pass_at": "passing score",
    "setup_command": "set-up command",
    "sha256": "uploaded file",
    "timeout_seconds": "seconds allowed",
    "url": "URL",
}
# Tables that only group fields, whose labels are clear without them.
_GROUPS = {"code", "controls", "overrides", "prompt", "runtime", "settings", "trainer"}
# Tables whose fields are labelled by their titles.
_TITLED = {"overrides", "trainer"}
# Tables whose keys are the user's own.
_ENTRIES = {"config": "configuration key", "env": "environment variable", "template_options": "template option"}
_CAUSES = {
    "missing": "is required",
    "model_type": "must be an object",
    "model_attributes_type": "must be an object",
    "dict_type": "must be an object",
    "int_type": "must be a whole number",
    "uuid_parsing": "must be a whole id",
    "uuid_type": "must be a whole id",
    "union_tag_not_found": "needs a kind",
    "union_tag_invalid": "must be of one of the kinds {expected_tags}",
    "string_pattern_mismatch": "must match the regular expression {pattern}",
}


class Body(BaseModel):
    """A misspelt field is refused, since ignoring it could drop a limit or a setting without a word."""

    model_config = ConfigDict(extra="forbid", frozen=True)


B = TypeVar("B", bound=BaseModel)


def validated(model: type[B], body: object) -> B:
    if not isinstance(body, dict):
        raise Refused("The body must be a JSON object.")
    try:
        return model.model_validate(body)
    except ValidationError as error:
        refuse_all([_refusal(problem, model, body) for problem in error.errors(include_url=False)[:MAX_PROBLEMS]])
        raise


def label_of(path: Sequence[str | int]) -> str:
    """The words for a place in a body: "Grader part 3: weight" for grader, parts, 2, weight."""
    words: list[str] = []
    for parent, key, child in zip((None, *path), path, (*path[1:], None), strict=False):
        if isinstance(key, int):
            is_plural = words[-1].endswith("s")
            words[-1] = f"{words[-1][:-1]} {key + 1}:" if is_plural else f"{words[-1]}, item {key + 1}:"
        elif parent in _ENTRIES:
            words[-1] = f"{_ENTRIES[str(parent)]} {_quoted(key)}"
        elif not (key in _GROUPS and isinstance(child, str)):
            words.append(LABELS.get(key, key.replace("_", " ")))
    label = " ".join(words).removesuffix(":")
    return label[:1].upper() + label[1:]


def _with_titles(path: list[str | int], annotation: Any) -> Iterator[str | int]:
    for parent, key in zip((None, *path), path, strict=False):
        fields = (getattr(each, "model_fields", {}).get(key) for each in (annotation, *get_args(annotation)))
        field = next(filter(None, fields), None)
        annotation = field and field.annotation
        yield field.title if field and field.title and parent in _TITLED else key


def _refusal(problem: Mapping[str, Any], model: type[BaseModel], body: object) -> Refused:
    """`field` is for programs, and keeps every part of the path."""
    location = [part for part in problem["loc"] if part != "[key]"]
    path = list(_as_given(location, body, is_missing=problem["type"] == "missing"))
    path = list(_with_titles(path, model))
    if problem["type"] == "extra_forbidden":
        place = label_of(path[:-1])
        sentence = f"{place}{': ' if place else ''}{_quoted(location[-1])} is not a known field."
    else:
        sentence = f"{label_of(path) or 'The request'} {_cause(problem)}."
    return Refused(sentence, ".".join(map(str, location)) or None)


def _as_given(location: list[Any], value: Any, *, is_missing: bool) -> Iterator[str | int]:
    """Without what pydantic adds to a path, such as the member of a union that it tried."""
    for key in location[:-1] if is_missing else location:
        if (isinstance(value, dict) and key in value) or (isinstance(value, list | tuple) and isinstance(key, int)):
            value = value[key]
            yield key
    if is_missing:
        yield location[-1]


def _cause(problem: Mapping[str, Any]) -> str:
    if known := _CAUSES.get(problem["type"]):
        return known.format(**problem.get("ctx", {}))
    cause: str = problem["msg"].removeprefix("Value error, ").replace(" after validation", "")
    for generic in ("Input", "String", "List", "Dictionary", "Decimal input", "Value"):
        cause = cause.replace(f"{generic} should", "must")
    return cause


def _quoted(key: object) -> str:
    return f"“{str(key)[:MAX_QUOTED_CHARACTERS]}”"
