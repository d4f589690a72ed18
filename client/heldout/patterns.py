"""The patterns that declare a run's outputs."""

from __future__ import annotations

from fnmatch import fnmatchcase

# Where the console puts the files of a save that the job did not finish.
UNFINISHED_FOLDER = "_unfinished/"


def matches(pattern: str, path: str) -> bool:
    """Whether a declared output names this file. `**` spans folders, and naming a folder names all that is in it."""
    return _matches(pattern.split("/"), path.split("/"))


def _matches(pattern: list[str], parts: list[str]) -> bool:
    # The numbers of leading parts that the pattern so far can account for.
    reached = {0}
    for piece in pattern:
        if piece == "**":
            reached = set(range(min(reached), len(parts) + 1)) if reached else reached
        else:
            reached = {count + 1 for count in reached if count < len(parts) and names(piece, parts[count])}
    return bool(reached)


def names(piece: str, part: str) -> bool:
    """One part of a pattern and one of a path. `model[1].pt` names a file that is called so, too."""
    return part == piece or fnmatchcase(part, piece)
