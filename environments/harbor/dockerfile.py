"""Reads a Dockerfile as files to place and commands to run, which is as much of a build as bubblewrap can do."""

import json
import posixpath
import re
import shlex
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from environments.harbor.task import WORKDIR, File, Files, Unsupported

_IGNORED = {"CMD", "EXPOSE", "LABEL", "MAINTAINER"}
_HEREDOC = re.compile(r"""<<-?(["']?)([A-Za-z_]\w*)\1.*?\n\t*\2$""", re.DOTALL | re.MULTILINE)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})")
_OPTIONS = re.compile(r"((?:--\S+\s+)*)(.*)")
# What stands for a here-document, once it is cut out.
_CUT = "<<\0"
MAX_VALUE_CHARACTERS = 128 * 1024


@dataclass(frozen=True)
class Layer:
    """Files to place, and then a command."""

    files: Files
    command: str | None = None
    workdir: str = "/"
    env: dict[str, str] = field(default_factory=dict)


@dataclass
class Image:
    base: str | None = None
    workdir: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    files: Files = field(default_factory=dict)
    # It does more than place files.
    needs_building: bool = False
    layers: list[Layer] = field(default_factory=list)
    # What it does that only an image's builder can.
    needs: list[str] = field(default_factory=list)
    # For the build alone.
    arguments: dict[str, str] = field(default_factory=dict)


def read_dockerfile(text: str, context: Files, path: str = "") -> Image:
    """`path` is the value of PATH in the base image."""
    image, instructions = Image(needs_building=".dockerignore" in context), _instructions(text)
    stages = [index for index, (name, _) in enumerate(instructions) if name == "FROM"]
    if not stages:
        raise Unsupported("Its Dockerfile has no FROM line.")
    last = dict(instructions[stages[-1] :])
    asked = {
        "several build stages": len(stages) > 1,
        "a .dockerignore": ".dockerignore" in context,
        "a running service (an ENTRYPOINT)": last.get("ENTRYPOINT", "[]") != "[]",
        "a user other than root": last.get("USER", "root").partition(":")[0] not in ("root", "0"),
    }
    image.needs = [need for need, is_asked in asked.items() if is_asked]
    image.arguments = {"PATH": path}
    for name, argument in instructions[stages[-1] if len(stages) > 1 else 0 :]:
        if name in _IGNORED:
            continue
        is_plain = name in ("FROM", "WORKDIR", "ENV", "COPY") and not re.search(r"\$|^--", argument)
        image.needs_building |= not is_plain
        try:
            _apply(image, name, argument, context)
        except ValueError:
            image.needs.append(f"a builder for its {name} line")
    image.needs_building |= bool(image.needs)
    return image


def _instructions(text: str) -> list[tuple[str, str]]:
    kept = _HEREDOC.sub(_CUT, text.removeprefix("\ufeff").replace("\r\n", "\n")).splitlines()
    joined = re.sub(r"\\[ \t]*\n", " ", "\n".join(line for line in kept if line.strip() and line.strip()[0] != "#"))
    return [(name.upper(), rest.strip()) for name, rest in re.findall(r"^[ \t]*(\S+)(.*)$", joined, re.MULTILINE)]


def _apply(image: Image, name: str, argument: str, context: Files) -> None:
    """Raises ValueError for a line that needs a real builder."""
    known, (options, argument) = image.arguments | image.env, _OPTIONS.findall(argument)[0]
    if _CUT in argument or "type=bind" in options:
        raise ValueError
    if name == "RUN":
        command = shlex.join(map(str, json.loads(argument))) if re.match(r'\[\s*"', argument) else argument
        image.layers.append(Layer({}, command, image.workdir or "/", known))
        return
    words = [str(word) for word in json.loads(argument)] if argument.startswith("[") else shlex.split(argument)
    words = [_expanded(word, known) for word in words]
    if name == "FROM" and words:
        image.base = words[0]
    elif name == "WORKDIR" and words:
        image.workdir = _absolute(image.workdir, " ".join(words))
    elif name == "ENV" and words:
        image.env |= dict(word.split("=", 1) for word in words) if "=" in words[0] else {words[0]: " ".join(words[1:])}
    elif name == "ARG":
        image.arguments |= dict(word.split("=", 1) for word in words if "=" in word)
    elif name == "COPY" and len(words) > 1:
        _copy(image, options, words, context)
    elif name not in ("USER", "ENTRYPOINT", "SHELL", "VOLUME", "STOPSIGNAL"):
        raise ValueError


def _copy(image: Image, options: str, words: list[str], context: Files) -> None:
    # The worker's Python has uv.
    if "--from=ghcr.io/astral-sh/uv" in options:
        return
    if "--from" in options:
        raise ValueError
    files = _copied(image, words[:-1], words[-1], context)
    if re.search(r"--chmod=(0?[57]|\S*x)", options):
        files = {path: File(content=file.content, executable=True) for path, file in files.items()}
    image.files |= files
    image.layers.append(Layer(files))


def _expanded(word: str, known: dict[str, str]) -> str:
    room = MAX_VALUE_CHARACTERS

    def value(found: re.Match[str]) -> str:
        nonlocal room
        text = known.get(found[1] or found[2]) or found[3] or ""
        # A variable that repeats the one before doubles with every line.
        if (room := room - len(text)) < 0:
            raise ValueError
        return text

    return _VARIABLE.sub(value, word)


def _absolute(workdir: str | None, path: str) -> str:
    return "/" + posixpath.normpath(posixpath.join(workdir or "/", path)).lstrip("/")


def _copied(image: Image, sources: list[str], destination: str, context: Files) -> Files:
    target, files = _absolute(image.workdir, destination), {}
    folders = (WORKDIR, "/tmp", image.workdir or "/", *image.files)
    is_folder = destination.endswith("/") or any(
        each.startswith(f"{target}/") or (each == target and each not in image.files) for each in folders
    )
    for source in sources:
        pattern = [part for part in _absolute("/", source).split("/") if part]
        found = {path: path.split("/") for path in context if _begins_with(path.split("/"), pattern)}
        if not found and not re.search(r"[*?]", source):
            raise Unsupported(f"Its Dockerfile copies {source}, which is not in the environment folder.")
        for path, parts in found.items():
            inner = parts[len(pattern) :] or (parts[-1:] if is_folder else [])
            files[posixpath.join(target, *inner)] = context[path]
    return files


def _begins_with(parts: list[str], pattern: list[str]) -> bool:
    return len(parts) >= len(pattern) and all(map(fnmatchcase, parts, pattern))
