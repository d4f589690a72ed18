"""Finds and reads Harbor task folders. Nothing in them is run."""

import json
import os
import posixpath
import re
import shlex
import stat
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from environments.harbor.task import SOLUTION_SCRIPT, TEST_SCRIPT, WORKDIR, File, Files, HarborTask, Script, Unsupported
from heldout.capture.log import MEBIBYTE
from runs.protocol.text import storable_text

MAX_SECONDS = 86_400
_TEMPLATE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")

_IGNORED = {"CMD", "EXPOSE", "LABEL", "MAINTAINER"}
_HEREDOC = re.compile(r"""<<-?(["']?)([A-Za-z_]\w*)\1.*?\n\t*\2$""", re.DOTALL | re.MULTILINE)

MAX_TASK_MIB = 256
_COMPOSE = ("docker-compose.yaml", "docker-compose.yml")
_LITTER = re.compile(r"\.git|__MACOSX|__pycache__|\.DS_Store|\._.*|Thumbs\.db")
# Benchmarks begin an instruction with such lines, and Harbor keeps them from the agent.
_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)+", re.IGNORECASE)


class _Section(BaseModel):
    timeout_sec: Annotated[float, Field(gt=0)] = 600
    env: dict[str, str] = {}
    user: str | int | None = None
    network_mode: str | None = None

    @property
    def seconds(self) -> float:
        return min(self.timeout_sec, MAX_SECONDS)

    @property
    def variables(self) -> dict[str, str]:
        return {name: _resolved(value) for name, value in self.env.items()}


class _Verifier(_Section):
    environment_mode: str | None = None
    environment: Any = None
    collect: Any = None


class _Environment(_Section):
    docker_image: str | None = None
    workdir: str | None = None
    os: str = "linux"
    gpus: int | None = None
    tpu: Any = None
    mcp_servers: Any = None
    skills_dir: Any = None
    healthcheck: Any = None


class Configuration(BaseModel):
    """A task.toml: the settings that are used, and those that ask for what a sandbox does not have."""

    agent: _Section = _Section()
    verifier: _Verifier = _Verifier()
    solution: _Section = _Section()
    environment: _Environment = _Environment()
    steps: Any = None

    def needs(self) -> Iterator[str]:
        environment, verifier = self.environment, self.verifier
        asked = {
            "several steps": self.steps,
            "an operating system other than Linux": environment.os.lower() != "linux",
            "a GPU or TPU": environment.gpus or environment.tpu,
            "MCP servers": environment.mcp_servers,
            "agent skills": environment.skills_dir,
            "a running service (a healthcheck)": environment.healthcheck,
            "a separate verifier": verifier.environment_mode == "separate" or verifier.environment or verifier.collect,
            "a user other than root": {self.agent.user, verifier.user} - {None, "root", 0, "0"},
            "allowed hosts": "allowlist" in (environment.network_mode, self.agent.network_mode, verifier.network_mode),
        }
        yield from (need for need, is_asked in asked.items() if is_asked)
        for value in (*environment.env.values(), *verifier.env.values(), *self.solution.env.values()):
            if (template := _TEMPLATE.fullmatch(value)) and template[2] is None:
                yield f"the host's variable {template[1]}"


def _read_configuration(text: str) -> Configuration:
    try:
        return Configuration.model_validate(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Unsupported(f"Its task.toml is not TOML: {error}.") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise Unsupported(f"In its task.toml, {'.'.join(map(str, first['loc']))} is wrong: {first['msg']}.") from None


def _resolved(value: str) -> str:
    """A task gets a template's default, and never one of the worker's variables."""
    template = _TEMPLATE.fullmatch(value)
    return template[2] if template else value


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
    """A Dockerfile that only places files needs no build, and so no Docker."""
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


def task_folders(root: Path) -> Iterator[Path]:
    """In order of path. A folder that has lost its task.toml is listed too, so that it gets a reason."""
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if not _LITTER.fullmatch(name))
        if "task.toml" in files or ("instruction.md" in files and "tests" in subfolders):
            subfolders.clear()
            yield Path(folder)


def read_task(folder: Path, root: Path, name: str) -> HarborTask:
    """Raises Unsupported. Links are followed only within `root`."""
    reader = _Reader(folder, root)
    configuration = _read_configuration(reader.text("task.toml"))
    context = reader.files("environment")
    needs = [*configuration.needs(), *(["several containers (Docker Compose)"] if context.keys() & _COMPOSE else [])]
    if needs:
        raise Unsupported(f"It needs what Heldout does not support: {', '.join(dict.fromkeys(needs))}.")
    if not (instruction := _CANARY.sub("", reader.text("instruction.md")).strip()):
        raise Unsupported("Its instruction.md is empty.")
    environment, verifier = configuration.environment, configuration.verifier
    tests, solution = reader.scripts("tests", TEST_SCRIPT), reader.scripts("solution", SOLUTION_SCRIPT)
    image = _image(reader, context, configuration)
    placed = Image() if image.needs_building else image
    return HarborTask(
        name=name,
        instruction=instruction,
        workdir=_workdir(configuration, image.workdir),
        files=placed.files,
        env=placed.env | environment.variables,
        image=environment.docker_image or placed.base,
        build=context if image.needs_building else {},
        tests=Script(files=tests, env=verifier.variables, seconds=verifier.seconds),
        solution=Script(files=solution, env=configuration.solution.variables, seconds=configuration.agent.seconds),
    )


def _workdir(configuration: Configuration, of_the_image: str | None = None) -> str:
    workdir = posixpath.normpath(posixpath.join("/", configuration.environment.workdir or of_the_image or WORKDIR))
    return "/" + workdir.lstrip("/")


def _image(reader: "_Reader", context: Files, configuration: Configuration) -> Image:
    if "Dockerfile" in context:
        return read_dockerfile(reader.text("environment/Dockerfile"), context)
    # As in Harbor: with nothing to build, the folder's files go into the working directory.
    return Image(files={posixpath.join(_workdir(configuration), path): file for path, file in context.items()})


class _Reader:
    def __init__(self, folder: Path, root: Path) -> None:
        self._folder, self._root = folder, root.resolve()
        self._room = MAX_TASK_MIB * MEBIBYTE

    def text(self, name: str) -> str:
        try:
            text = self._file(self._folder / name).content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise Unsupported(f"Its {name} is not UTF-8 text.") from None
        if "\0" in text:
            raise Unsupported(f"Its {name} is not UTF-8 text.")
        return text.replace("\r\n", "\n")

    def scripts(self, folder: str, entry: str) -> Files:
        files = self.files(folder)
        if entry not in files:
            raise Unsupported(f"It has no {folder}/{entry}, so it cannot be checked.")
        # Git on Windows ends lines with CRLF, which no shell takes.
        for path in [path for path in files if path.endswith(".sh")]:
            content = files[path].content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
            files[path] = File(content=content, executable=True)
        return files

    def files(self, name: str) -> Files:
        return dict(self._walk(self._folder / name, "", ())) if (self._folder / name).is_dir() else {}

    def _walk(self, folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[tuple[str, File]]:
        if (real := self._inside(folder)) in above:
            raise Unsupported(f"Its link {self._shown(folder)} leads in a circle.")
        for path in sorted(path for path in folder.iterdir() if not _LITTER.fullmatch(path.name)):
            if path.name != storable_text(path.name):
                raise Unsupported(f"The name of its file {self._shown(path)} is not UTF-8.")
            if path.is_dir():
                yield from self._walk(path, f"{prefix}{path.name}/", (*above, real))
            else:
                yield prefix + path.name, self._file(path)

    def _file(self, path: Path) -> File:
        if not self._inside(path).is_file():
            raise Unsupported(f"It has no {self._shown(path)}.")
        status = path.stat()
        # Each file counts for something, or links between folders could make endless empty ones.
        self._room -= max(status.st_size, 1024)
        if self._room < 0:
            raise Unsupported(f"Its files are larger than {MAX_TASK_MIB} MiB. Put large data in a Docker image.")
        return File(content=path.read_bytes(), executable=bool(status.st_mode & stat.S_IXUSR))

    def _inside(self, path: Path) -> Path:
        if not (real := Path(os.path.realpath(path))).is_relative_to(self._root):
            raise Unsupported(f"Its link {self._shown(path)} leads out of the upload or repository.")
        return real

    def _shown(self, path: Path) -> str:
        return storable_text(path.relative_to(self._folder).as_posix())
