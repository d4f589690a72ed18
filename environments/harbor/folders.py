"""Finds and reads Harbor task folders. Nothing in them is run."""

import os
import posixpath
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from environments.harbor.configuration import Configuration, read_configuration
from environments.harbor.dockerfile import Image, read_dockerfile
from environments.harbor.task import SOLUTION_SCRIPT, TEST_SCRIPT, WORKDIR, File, Files, HarborTask, Script, Unsupported
from heldout.capture.log import MEBIBYTE
from runs.protocol.text import storable_text

MAX_TASK_MIB = 256
_COMPOSE = ("docker-compose.yaml", "docker-compose.yml")
_LITTER = re.compile(r"\.git|__MACOSX|__pycache__|\.DS_Store|\._.*|Thumbs\.db")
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
    reader = _Reader(folder, root)
    configuration = read_configuration(reader.text("task.toml"))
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
