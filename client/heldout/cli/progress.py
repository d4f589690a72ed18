"""Where a run has got to, on standard error: a bar on a terminal, and otherwise a line for each tenth."""

from __future__ import annotations

import os
import sys

from heldout.api import Json
from heldout.cli.summary import spending_of, state_of
from heldout.cli.terminal import safe, say, width, write

BAR_CELLS = 20


class Progress:
    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._drawn = False
        self._stage: object = None

    def update(self, run: Json) -> None:
        phase, done, planned = _position(run)
        if self._on_terminal:
            write(sys.stderr, f"\r\x1b[K{_fitted(safe(_line(run)))}")
            self._drawn = True
        elif (stage := (state_of(run), phase, planned and min(10 * done // planned, 10))) != self._stage:
            self._stage = stage
            say(_line(run))

    def clear(self) -> None:
        if self._drawn:
            write(sys.stderr, "\r\x1b[K")
            self._drawn = False


def _position(run: Json) -> tuple[str | None, int, int | None]:
    """The last phase to have begun, its completed attempts, and how many are planned."""
    for phase, tally in reversed(run["phases"].items()):
        if phase != "validation" and (tally["attempts"] or tally["in_progress"]):
            return phase, tally["attempts"], run["plan"].get(phase, run["task_target"])
    return None, 0, None


def _line(run: Json) -> str:
    phase, done, planned = _position(run)
    parts = [state_of(run)]
    if phase and planned:
        bar = "#" * min(BAR_CELLS * done // planned, BAR_CELLS)
        parts.append(f"{phase} [{bar:-<{BAR_CELLS}}] {done:,}/{planned:,}")
    elif phase:
        parts.append(f"{phase}, {done:,} done")
    if run["seconds_left"] is not None:
        parts.append("about {}:{:02} left".format(*divmod(round(run["seconds_left"]), 60)))
    if run["cost"] is not None:
        parts.append(spending_of(run))
    return "  ".join([*parts, *(flag["message"] for flag in run["flags"])])


def _fitted(line: str) -> str:
    """A line that wraps cannot be drawn over."""
    room = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
    line = line[:room]
    while width(line) > room:
        line = line[:-1]
    return line
