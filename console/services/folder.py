"""The data folder, which holds all that a console keeps, with its locks and the addresses of its services."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import secrets
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO
from urllib.parse import parse_qs, quote, urlsplit

# A socket's whole path must fit in about 100 bytes, and goes unquoted into URLs and Postgres's settings.
_FIT_FOR_SOCKETS = re.compile(r"[A-Za-z0-9_./-]{1,70}")

_KEPT_LOCK_VARIABLE = "HELDOUT_KEPT_LOCK"

ADDRESSES_FILE = "addresses.json"
FILESYSTEM_BROKER = "filesystem://"
POSTGRES_ROLE = "heldout"
POSTGRES_PORT = 5432


class ServiceError(Exception):
    """Something the operator has to put right. The message is one sentence, printed without a traceback."""


@dataclass(frozen=True)
class DataFolder:
    path: Path

    @classmethod
    def locate(cls, given: str | None = None) -> "DataFolder":
        return cls(Path(given or os.environ.get("HELDOUT_DATA_DIR") or "~/.heldout").expanduser().resolve())

    @property
    def scratch(self) -> Path:
        """For what cannot be reached inside the folder. Not under TMPDIR: every shell has to find the same place."""
        return Path("/tmp") / f"heldout-{hashlib.sha256(bytes(self.path)).hexdigest()[:16]}"

    @property
    def sockets(self) -> Path:
        return (self.path if _FIT_FOR_SOCKETS.fullmatch(str(self.path)) else self.scratch) / "sockets"

    @property
    def messages(self) -> Path:
        return self.path / "messages"

    @property
    def lock(self) -> Path:
        """Held by whoever runs the embedded services."""
        return self.path / "lock"

    def log(self, name: str) -> Path:
        return self.path / "logs" / f"{name}.log"

    def prepare(self) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
            for name in ("logs", "messages", "storage"):
                (self.path / name).mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else str(error.strerror).lower()
            raise ServiceError(
                f"Cannot write to the data folder {self.path} ({cause}); choose another with --data-dir."
            ) from None

    def prepare_scratch(self) -> Path:
        self.scratch.mkdir(mode=0o700, exist_ok=True)
        found = self.scratch.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise ServiceError(f"{self.scratch} is needed for this console but is not a folder of yours; remove it.")
        self.scratch.chmod(0o711)
        return self.scratch

    def prepare_sockets(self) -> Path:
        if self.sockets.parent == self.scratch:
            self.prepare_scratch()
        self.sockets.mkdir(mode=0o700, exist_ok=True)
        return self.sockets

    def read(self, name: str) -> str | None:
        try:
            return (self.path / name).read_text()
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None

    def write(self, name: str, text: str) -> None:
        """Replace a file, whole or not at all, with one that only its owner can read."""
        with tempfile.NamedTemporaryFile("w", dir=self.path, suffix=".tmp", delete=False) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        Path(file.name).replace(self.path / name)

    def secret_key(self) -> str:
        """Empty until one is made: Django then refuses to sign or encrypt, where a stand-in key would lose data."""
        return os.environ.get("HELDOUT_SECRET_KEY") or (self.read("secret_key") or "").strip()

    def ensure_secret_key(self) -> None:
        if not self.secret_key():
            self.write("secret_key", secrets.token_urlsafe(50) + "\n")


def try_lock(path: Path) -> IO[str] | None:
    """The open file, which holds the lock until it is closed, or None if another process has it."""
    file = path.open("a+")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def keep_through_exec(lock: IO[str]) -> None:
    """Closing `lock` no longer releases it. The program that this process becomes has it from `kept_lock`."""
    copy = os.dup(lock.fileno())
    os.set_inheritable(copy, True)
    os.environ[_KEPT_LOCK_VARIABLE] = str(copy)


def kept_lock() -> IO[str] | None:
    if not (number := os.environ.pop(_KEPT_LOCK_VARIABLE, None)):
        return None
    os.set_inheritable(int(number), False)
    return os.fdopen(int(number), "a+")


@dataclass(frozen=True)
class Addresses:
    """`heldout up` records these, so that other commands need only the data folder."""

    # None means the embedded server, whose socket moves with the folder.
    database_url: str | None = None
    redis_url: str | None = None
    embedded_redis: bool = False
    public_url: str = "http://127.0.0.1:8000"

    @classmethod
    def of(cls, folder: DataFolder) -> "Addresses":
        recorded = cls(**json.loads(folder.read(ADDRESSES_FILE) or "{}"))
        return cls(
            database_url=os.environ.get("DATABASE_URL") or recorded.database_url,
            redis_url=os.environ.get("REDIS_URL") or recorded.redis_url,
            embedded_redis=recorded.embedded_redis,
            public_url=(os.environ.get("HELDOUT_PUBLIC_URL") or recorded.public_url).rstrip("/"),
        )

    @contextlib.contextmanager
    def recorded_unless_failed(self, folder: DataFolder) -> Iterator[None]:
        """Records them, but puts the earlier ones back on a failure: a mistyped URL must not mislead later commands."""
        earlier = folder.read(ADDRESSES_FILE) or "{}"
        folder.write(ADDRESSES_FILE, json.dumps(asdict(self)))
        try:
            yield
        except BaseException:
            folder.write(ADDRESSES_FILE, earlier)
            raise

    def database(self, folder: DataFolder) -> str:
        return self.database_url or embedded_database_url(folder)

    def broker(self, folder: DataFolder) -> str:
        if self.redis_url:
            return _with_certificate_check(self.redis_url)
        return f"redis+socket://{folder.sockets}/redis" if self.embedded_redis else FILESYSTEM_BROKER


def _with_certificate_check(url: str) -> str:
    """Celery's library checks no certificate unless the address asks it to."""
    parts = urlsplit(url)
    if parts.scheme != "rediss" or "ssl_cert_reqs" in parse_qs(parts.query):
        return url
    return parts._replace(query="&".join(filter(None, (parts.query, "ssl_cert_reqs=required")))).geturl()


def embedded_database_url(folder: DataFolder) -> str:
    return f"postgres://{POSTGRES_ROLE}@{quote(str(folder.sockets / 'postgres'), safe='')}:{POSTGRES_PORT}/postgres"
