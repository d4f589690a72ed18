"""A model card in the hub's format. It claims what the run's comparison claims, and no more."""

import json
import re
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from recipes.queries.trained import Trained
from recipes.usage.snippets import snippets_of
from runs.evidence import wording
from runs.evidence.report import plain

CARD_NAME = "README.md"


class _Markdown(str):
    """Text that is not to be escaped."""


def model_card(trained: Trained, *, merged: bool = False) -> str:
    return (
        _templates()
        .get_template("card.md.jinja")
        .render(
            trained=trained,
            run=trained.run,
            recipe=trained.recipe,
            job=trained.manifest,
            comparison=trained.comparison,
            snippets=snippets_of(trained),
            merged=merged,
            wording=wording,
        )
    )


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=_escaped,
    )
    environment.filters |= {"fenced": _fenced, "plain": plain, "quoted": lambda text: _Markdown(json.dumps(text))}
    return environment


def _escaped(value: object) -> str:
    """Users' text stays text: on one line, and with no link, tag or table of its own."""
    if isinstance(value, _Markdown):
        return value
    return re.sub(r"[\\`*\[\]<>|&]|(?<!\w)_|_(?!\w)", r"\\\g<0>", re.sub(r"\s+", " ", str(value)))


def _fenced(code: str, language: str) -> _Markdown:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return _Markdown(f"{fence}{language}\n{code}\n{fence}")
