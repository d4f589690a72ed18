"""What the client and the console both ask of files: hashes, output patterns, credentials, graders' imports."""

from __future__ import annotations

import ast
import hashlib
import io
import os
import posixpath
import re
import stat
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase, translate
from pathlib import Path

BLOCK_BYTES = 1024 * 1024

_AUDIO = "wav|flac|mp3|ogg|opus|m4a|aac|aiff?"
AUDIO_FILE = re.compile(rf"\.(?:{_AUDIO})$", re.IGNORECASE)
# Some of these cannot be read, which an import then says.
MEDIA_FILE = re.compile(rf"\.(?:png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|hei[cf]|{_AUDIO})$", re.IGNORECASE)
TABLE_FILE = re.compile(r"\.(?:csv|tsv|jsonl|ndjson|json|parquet|xlsx)(?:\.gz)?$", re.IGNORECASE)

# Where the console puts the files of a save that the job did not finish.
UNFINISHED_FOLDER = "_unfinished/"

# Files that are likely to hold keys. Matched against the end of a path, in lower case.
CREDENTIALS = (
    *(".env", ".env.*", ".env-*", ".env_*", "*.env", ".envrc", ".secrets", ".secrets/*", ".secrets.*", "secrets.env.*"),
    *(".netrc", "_netrc", ".pypirc", ".npmrc", ".pgpass", ".my.cnf", ".git-credentials", ".s3cfg", ".boto"),
    *(".ssh/*", ".gnupg/*", ".aws/*", ".azure/*", ".kube/*", ".docker/config.json", ".config/gcloud/*", "kubeconfig"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "*.key", "*.p12", "*.pfx", "*.jks", "*.ppk", "*.tfstate"),
    *("credentials", "*credentials.json", "credentials.y*ml", "credentials.toml", "credentials.ini", "rclone.conf"),
    *("secrets.json", "secrets.y*ml", "secrets.toml", "secrets.ini", "client_secret*.json", "service?account*.json"),
    *("kaggle.json", "token.json", "huggingface/token", "huggingface/stored_tokens", "connection.json", ".*_token"),
    *(".vault-token", "hf_token", "hf_token.txt", "*api_key", "*api_key.txt", "*api_keys.json", "*api_keys.txt"),
    *(".huggingface/token", ".huggingface/stored_tokens", ".config/gh/hosts.yml", ".modal.toml"),
)
_CREDENTIALS = re.compile("|".join(translate(f"*/{name}") for name in CREDENTIALS))
_TEMPLATES = (".example", ".sample", ".template", ".dist", ".pub")
# With the key's first characters, since code may well mention the heading.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:\s|\\n)+(?:[\w+/]{16}|Proc-Type)")
_KEY_FILE_BYTES = 16 * 1024


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def matches(pattern: str, path: str) -> bool:
    """Whether a declared output names this file. `**` spans folders, and naming a folder names all that is in it."""
    # `reached` holds the numbers of leading parts that the pattern so far can account for.
    parts, reached = path.split("/"), {0}
    for piece in pattern.split("/"):
        if piece == "**":
            reached = set(range(min(reached), len(parts) + 1)) if reached else reached
        else:
            reached = {count + 1 for count in reached if count < len(parts) and part_matches(piece, parts[count])}
    return bool(reached)


def part_matches(piece: str, part: str) -> bool:
    """One part of a pattern and one of a path. `model[1].pt` names a file that is called so, too."""
    return part == piece or fnmatchcase(part, piece)


def has_credentials_name(name: str) -> bool:
    return bool(_CREDENTIALS.match(f"/{name.lower()}")) and not name.lower().endswith(_TEMPLATES)


def holds_credentials(path: Path, name: str) -> bool:
    if has_credentials_name(name):
        return True
    # A script that has a key in it is still needed.
    if path.is_symlink() or path.suffix in (".py", ".sh") or path.stat().st_size > _KEY_FILE_BYTES:
        return False
    return bool(_PRIVATE_KEY.search(path.read_bytes()))


def grader_content(main: Path, others: Sequence[Path] = ()) -> bytes:
    """`main` with `others`, and with the files around it that any of them imports."""
    waiting = [path.parent.resolve() / path.name for path in (main, *others)]
    main, found = waiting[0], {}
    while waiting:
        if (path := waiting.pop()) not in found:
            found[path] = path.read_bytes()
            imported = imported_paths(path.as_posix(), found[path], main.parent.as_posix())
            waiting += filter(Path.is_file, map(Path, imported))
    root = os.path.commonpath([path.parent for path in found])
    files = {path.relative_to(root).as_posix(): content for path, content in found.items()}
    return packed(main.relative_to(root).as_posix(), files)


def packed(main: str, files: Mapping[str, bytes]) -> bytes:
    """The same files give the same bytes, and so the same hash. The zip file's comment names the main one."""
    if len(files) == 1:
        return files[main]
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.comment = main.encode()
        for path in sorted(files):
            entry = zipfile.ZipInfo(path)
            entry.create_system, entry.external_attr = 3, 0o644 << 16
            archive.writestr(entry, files[path])
    return content.getvalue()


def imported_paths(path: str, source: bytes, top: str) -> Iterator[str]:
    """The paths that the file's imports could mean, if `top` were on Python's path."""
    try:
        nodes = ast.walk(ast.parse(source)) if path.endswith(".py") else iter(())
    except (SyntaxError, ValueError, RecursionError):
        # The console says what is wrong with it.
        return
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            level = getattr(node, "level", 0)
            for alias in node.names:
                place = posixpath.join(posixpath.dirname(path), *[".."] * (level - 1)) if level else top
                for name in f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split("."):
                    place = posixpath.normpath(posixpath.join(place, name))
                    yield from (f"{place}.py", f"{place}/__init__.py")


def processes_with(variable: str, value: str) -> list[int]:
    pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
    return [pid for pid in pids if has_variable(pid, variable, value)]


def has_variable(pid: int, variable: str, value: str) -> bool:
    try:
        return f"{variable}={value}".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    except OSError:
        return False


class OpenFiles:
    """The files that processes with this environment variable have open for writing. Only Linux shows them.

    A file is known by its inode, since a sandbox has other paths.
    """

    def __init__(self, variable: str, value: str) -> None:
        self._mark = (variable, value)
        self._now: set[tuple[int, int]] = set()
        self._before: set[tuple[int, int]] = set()

    def refresh(self) -> None:
        # A job's death closes its files without finishing them.
        if pids := processes_with(*self._mark):
            self._before, self._now = self._now, {file for pid in pids for file in written_by(pid)}

    def is_open(self, status: os.stat_result) -> bool:
        return (status.st_dev, status.st_ino) in self._now

    def was_open(self, status: os.stat_result) -> bool:
        """At either of the last two refreshes, since a wrapper can outlive the process that was writing."""
        return self.is_open(status) or (status.st_dev, status.st_ino) in self._before

    def inodes(self, device: int) -> tuple[list[int], list[int]]:
        """Those that are open, and those that were. Hosts that share a file system agree on these, not on `device`."""
        now, lately = (
            [inode for on, inode in files if on == device] for files in (self._now, self._now | self._before)
        )
        return sorted(now), sorted(lately)


def written_by(pid: int) -> Iterator[tuple[int, int]]:
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if link.lstat().st_mode & stat.S_IWUSR:
                    status = link.stat()
                    yield status.st_dev, status.st_ino


@contextmanager
def task_file(path: Path) -> Iterator[Path]:
    """The file itself, or a zip of a folder's tables, images and audio. The same files give the same zip."""
    if not path.is_dir():
        yield path
        return
    name = path.resolve().name or "files"
    inside = sorted(each.relative_to(path) for each in path.rglob("*") if each.is_file())
    with tempfile.TemporaryDirectory() as scratch:
        with zipfile.ZipFile(packed := Path(scratch, f"{name}.zip"), "w") as archive:
            for each in inside:
                is_hidden = any(step.startswith(".") for step in each.parts)
                if not is_hidden and (MEDIA_FILE.search(each.name) or TABLE_FILE.search(each.name)):
                    archive.writestr(zipfile.ZipInfo(f"{name}/{each.as_posix()}"), (path / each).read_bytes())
        yield packed
