"""Finds and reads Harbor task folders. Nothing in them is run."""

import os
import posixpath
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from environments.harbor.configuration import Configuration, Section, StepTable, read_configuration
from environments.harbor.dockerfile import Image, read_dockerfile
from environments.harbor.task import (
    SOLUTION_SCRIPT,
    TEST_SCRIPT,
    WORKDIR,
    File,
    Files,
    HarborTask,
    Script,
    Step,
    Unsupported,
)
from heldout.capture.log import MEBIBYTE
from runs.protocol.text import storable_text

MAX_TASK_MIB = 256
_PARTS = ("task.toml", "instruction.md", ".harborignore", "environment", "tests", "solution", "steps")
_COMPOSE = ("docker-compose.yaml", "docker-compose.yml")
_LITTER = re.compile(r"\.git|__MACOSX|__pycache__|\.DS_Store|\._.*|Thumbs\.db")
_TEXT = re.compile(r"task\.toml|(steps/[^/]+/)?instruction\.md")
_SCRIPT = re.compile(r"(steps/[^/]+/)?(tests|solution)/.*\.sh|steps/[^/]+/workdir/setup\.sh")
# Benchmarks begin an instruction with such lines, and Harbor keeps them from the agent.
_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)+", re.IGNORECASE)


def task_folders(root: Path) -> Iterator[Path]:
    """In order of path. A folder that has lost its task.toml is listed too, so that it gets a reason."""
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if not _LITTER.fullmatch(name))
        if "task.toml" in files or ("instruction.md" in files and "tests" in subfolders):
            subfolders.clear()
            yield Path(folder)


def read_task(folder: Path, root: Path, name: str) -> HarborTask:
    """Raises Unsupported. Links are followed only within `root`."""
    if (folder / "trajectory.json").exists():
        raise Unsupported("It begins from a trajectory.json, which no harness here can load.")
    return task_from(_Reader(folder, root).parts(), name)


def task_from(files: Files, name: str) -> HarborTask:
    """From the files of a task folder. The task is `networked` if it declares a network."""
    files = {path: _tidied(path, file) for path, file in files.items()}
    configuration, context = read_configuration(_text(files, "task.toml")), _under(files, "environment")
    environment, image = configuration.environment, _image(files, context, configuration)
    steps = [_step(files, configuration, table) for table in configuration.steps]
    first = steps[0] if steps else _step(files, configuration, None)
    composed = bool(context.keys() & _COMPOSE)
    needs = [*configuration.needs(), *["several containers (Docker Compose)"] * composed, *image.needs]
    if environment.docker_image and "Dockerfile" not in context and steps:
        needs.append("its own image")
    built = image.needs_building or composed
    placed = Image() if built else image
    return HarborTask(
        name=name,
        instruction="\n\n".join(step.instruction for step in steps or [first]),
        workdir=_workdir(configuration, image.workdir),
        files=placed.files,
        env=placed.env | environment.variables,
        image=environment.docker_image or placed.base,
        build=context if built else {},
        tests=Script(files={}) if steps else first.tests,
        solution=Script(files={}) if steps else first.solution,
        steps=steps,
        last_step_counts=configuration.multi_step_reward_strategy == "final",
        mcp_servers=environment.mcp_servers,
        skills_dir=environment.skills_dir,
        needs=list(dict.fromkeys(needs)),
        folder=files,
        networked=configuration.declares_network,
    )


def _step(files: Files, configuration: Configuration, table: StepTable | None) -> Step:
    """With no table, the only step of a task that declares none."""
    place, own = (f"steps/{table.name}/", table) if table else ("", StepTable(name=""))
    if not (instruction := _CANARY.sub("", _text(files, f"{place}instruction.md")).strip()):
        raise Unsupported(f"Its {place}instruction.md is empty.")
    tests = _under(files, "tests") | _under(files, f"{place}tests")
    solution = _under(files, f"{place}solution") or _under(files, "solution")
    # A verifier's own image may hold its tests.
    if TEST_SCRIPT not in tests and not (configuration.verifier.environment or own.verifier.environment):
        raise Unsupported(f"It has no {place}tests/{TEST_SCRIPT}, so it cannot be checked.")
    if SOLUTION_SCRIPT not in solution:
        raise Unsupported(f"It has no {place}solution/{SOLUTION_SCRIPT}, so it cannot be checked.")

    def script(contents: Files, section: Section, env: dict[str, str]) -> Script:
        hosts = configuration.environment.hosts if section.hosts is None else section.hosts
        return Script(files=contents, env=env, seconds=section.seconds, hosts=hosts or [])

    verifier, agent = configuration.verifier.under(own.verifier), configuration.agent.under(own.agent)
    return Step(
        instruction=instruction,
        tests=script(tests, verifier, verifier.variables),
        solution=script(solution, agent, configuration.solution.variables),
        files=_under(files, f"{place}workdir"),
        healthcheck=own.healthcheck.get("command"),
        min_rewards=own.min_reward if isinstance(own.min_reward, dict) else {"reward": own.min_reward},
    )


def _under(files: Files, folder: str) -> Files:
    return {path.removeprefix(f"{folder}/"): file for path, file in files.items() if path.startswith(f"{folder}/")}


def _tidied(path: str, file: File) -> File:
    """Git on Windows ends lines with CRLF, which no shell takes, and an editor there may add a byte order mark."""
    is_script = bool(_SCRIPT.fullmatch(path))
    if not (is_script or _TEXT.fullmatch(path)):
        return file
    return File(content=file.content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n"), executable=is_script)


def _text(files: Files, path: str) -> str:
    if path not in files:
        raise Unsupported(f"It has no {path}.")
    try:
        text = files[path].content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Unsupported(f"Its {path} is not UTF-8 text.") from None
    if "\0" in text:
        raise Unsupported(f"Its {path} is not UTF-8 text.")
    return text


def _workdir(configuration: Configuration, of_the_image: str | None = None) -> str:
    workdir = posixpath.normpath(posixpath.join("/", configuration.environment.workdir or of_the_image or WORKDIR))
    return "/" + workdir.lstrip("/")


def _image(files: Files, context: Files, configuration: Configuration) -> Image:
    if "Dockerfile" in context:
        return read_dockerfile(_text(files, "environment/Dockerfile"), context)
    # As in Harbor: with nothing to build, the folder's files go into the working directory.
    return Image(files={posixpath.join(_workdir(configuration), path): file for path, file in context.items()})


class _Reader:
    def __init__(self, folder: Path, root: Path) -> None:
        self._folder, self._root = folder, root.resolve()
        self._room = MAX_TASK_MIB * MEBIBYTE

    def parts(self) -> Files:
        files: Files = {}
        for name in _PARTS:
            if (path := self._folder / name).is_dir():
                files.update(self._walk(path, f"{name}/", ()))
            elif os.path.lexists(path):
                files[name] = self._file(path)
        return files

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
