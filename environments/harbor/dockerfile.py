"""What a task's Dockerfile amounts to. One that only places files needs no image to be built, and so no Docker."""

import json
import posixpath
import re
import shlex
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from environments.harbor.task import WORKDIR, Files, Unsupported

_IGNORED = {"CMD", "EXPOSE", "LABEL", "MAINTAINER"}
_HEREDOC = re.compile(r"""<<-?(["']?)([A-Za-z_]\w*)\1.*?\n\t*\2$""", re.DOTALL | re.MULTILINE)


class _NeedsBuilding(Exception):
    pass


@dataclass
class Image:
    base: str | None = None
    workdir: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    files: Files = field(default_factory=dict)
    needs_building: bool = False


def read_dockerfile(text: str, context: Files) -> Image:
    image, instructions = Image(needs_building=".dockerignore" in context), _instructions(text)
    last_stage = max((index for index, (name, _) in enumerate(instructions) if name == "FROM"), default=None)
    if last_stage is None:
        raise Unsupported("Its Dockerfile has no FROM line.")
    image.needs_building |= last_stage > 0
    _refuse_unsupported(dict(instructions[last_stage:]))
    for name, argument in instructions[last_stage:]:
        try:
            _apply(image, name, argument, context)
        except (_NeedsBuilding, ValueError):
            image.needs_building = True
    return image


def _instructions(text: str) -> list[tuple[str, str]]:
    lines = [line for line in _HEREDOC.sub("<<", text).splitlines() if line.strip() and line.strip()[0] != "#"]
    joined = re.sub(r"\\[ \t]*\n", " ", "\n".join(lines))
    return [(name.upper(), rest.strip()) for name, rest in re.findall(r"^[ \t]*(\S+)(.*)$", joined, re.MULTILINE)]


def _refuse_unsupported(last: dict[str, str]) -> None:
    if last.get("ENTRYPOINT", "[]") != "[]":
        raise Unsupported("Its Dockerfile has an ENTRYPOINT, and a sandbox keeps no service running.")
    if last.get("USER", "root").partition(":")[0] not in ("root", "0"):
        raise Unsupported("Its Dockerfile changes the USER, and a sandbox has one user.")


def _apply(image: Image, name: str, argument: str, context: Files) -> None:
    if name in _IGNORED:
        return
    if "$" in argument or "<<" in argument or argument.startswith("--"):
        raise _NeedsBuilding
    words = [str(word) for word in json.loads(argument)] if argument.startswith("[") else shlex.split(argument)
    if name == "FROM" and words:
        image.base = words[0]
    elif name == "WORKDIR" and words:
        image.workdir = _absolute(image.workdir, " ".join(words))
    elif name == "ENV" and words:
        image.env |= dict(word.split("=", 1) for word in words) if "=" in words[0] else {words[0]: " ".join(words[1:])}
    elif name == "COPY" and len(words) > 1:
        _copy(image, words[:-1], words[-1], context)
    else:
        raise _NeedsBuilding


def _absolute(workdir: str | None, path: str) -> str:
    return "/" + posixpath.normpath(posixpath.join(workdir or "/", path)).lstrip("/")


def _copy(image: Image, sources: list[str], destination: str, context: Files) -> None:
    target = _absolute(image.workdir, destination)
    folders = (WORKDIR, "/tmp", image.workdir or "/", *image.files)
    is_folder = destination.endswith("/") or any(
        each.startswith(f"{target}/") or (each == target and each not in image.files) for each in folders
    )
    for source in sources:
        pattern = [part for part in _absolute("/", source).split("/") if part]
        found = {path: path.split("/") for path in context if _begins_with(path.split("/"), pattern)}
        if not found:
            raise Unsupported(f"Its Dockerfile copies {source}, which is not in the environment folder.")
        for path, parts in found.items():
            inner = parts[len(pattern) :] or (parts[-1:] if is_folder else [])
            image.files[posixpath.join(target, *inner)] = context[path]


def _begins_with(parts: list[str], pattern: list[str]) -> bool:
    return len(parts) >= len(pattern) and all(map(fnmatchcase, parts, pattern))
