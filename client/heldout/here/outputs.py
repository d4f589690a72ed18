"""Keeps the console's copy of a job's declared outputs up to date."""

from __future__ import annotations

import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path

from heldout.api import Client
from heldout.errors import ApiError, FileChangedError
from heldout.files import OpenFiles, holds_credentials, matches, sha256_of
from heldout.here.folder import SpoolFolder
from heldout.here.job import MARK

# For each file: its size, its time of change and, if the job had it open for writing, a 1.
Stamps = dict[str, list[int]]
# A file that changed this recently is probably still being written.
SETTLE_SECONDS = 2
_PRIVATE = "it is likely to hold credentials. To store it all the same, give its exact name with --output."


class Outputs:
    def __init__(self, folder: SpoolFolder) -> None:
        self._folder = folder
        self._work = Path(folder.job["work"])
        self._patterns = [Path(pattern).as_posix() for pattern in folder.job["body"].get("outputs", [])]
        self._sent: Stamps = folder.read("sent") or {}
        self._open = OpenFiles(MARK, folder.job["name"])

    def watch(self) -> None:
        if self._patterns:
            self._open.refresh()

    def scan(self, *, ended: bool = True) -> Stamps:
        """No link is followed out of the job's folder."""
        is_open = self._open.was_open if ended else self._open.is_open
        found = {}
        for path in {path for pattern in self._patterns for path in self._candidates(pattern)}:
            name = path.relative_to(self._work).as_posix()
            if any(matches(pattern, name) for pattern in self._patterns) and (status := self._status(path)):
                found[name] = _stamp(status) + [1] * is_open(status)
        return found

    def salvage(self) -> Stamps:
        """For a job that vanished. Its folder may have gone with it, which is no reason to remove what is stored."""
        return self._sent | self.scan()

    def send_settled(self, client: Client, run_id: str, *, withdraw: bool) -> None:
        """While the job runs. A file that could not be sent is tried again at the end."""
        found = self.scan(ended=False)
        unsettled = {name for name, stamp in found.items() if abs(time.time() - stamp[1] / 1e9) < SETTLE_SECONDS}
        # A save that has stalled must not take the place of one that was finished.
        unsettled |= {name for name, stamp in found.items() if _is_writing(stamp) and self._was_sent_closed(name)}
        left_out = self._send(client, run_id, {name: found[name] for name in found.keys() - unsettled})
        # The last checkpoint stays until the one that replaced it is stored.
        if withdraw and not (unsettled or any_failed(left_out)):
            self._withdraw(client, run_id, found)

    def send_final(self, client: Client, run_id: str, stamps: Stamps) -> list[str]:
        """The files as they were when the job ended. Returns a sentence for each that is left out."""
        left_out = self._send(client, run_id, stamps)
        if not any_failed(left_out):
            self._withdraw(client, run_id, stamps)
        return left_out

    def send_copies(self, client: Client, run_id: str) -> list[str]:
        """For a job that has been started again: what it set aside, unless the later start has stored that name."""
        copies = self._folder.copies
        names = {path.relative_to(copies).as_posix() for path in copies.rglob("*") if path.is_file()}
        unsent = sorted(names - _stored(client, run_id).keys())
        return _sentences({name: self._send_one(client, run_id, name, [], None) for name in unsent})

    def set_aside(self, stamps: Stamps) -> list[str]:
        """Copies the unsent files into the spool, since the next job in this folder may overwrite them.

        Returns those that it could not copy. All ranks together leave half of the free disk to other jobs.
        """
        room, uncopied = shutil.disk_usage(self._folder.path).free // (2 * self._folder.placement.ranks), []
        for name, stamp in sorted(stamps.items(), key=lambda item: item[1]):
            if self._sent.get(name) != stamp and not ((room := room - stamp[0]) >= 0 and self._copy(name, stamp)):
                uncopied.append(name)
        return uncopied

    def _copy(self, name: str, stamp: list[int]) -> bool:
        copy, temporary = self._folder.copies / name, self._folder.path / "copying"
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._work / name, temporary)
            if self._is_unchanged(name, stamp):
                temporary.replace(copy)
        except OSError:
            return False
        finally:
            temporary.unlink(missing_ok=True)
        return copy.is_file()

    def _is_unchanged(self, name: str, stamp: list[int]) -> bool:
        status = self._status(self._work / name)
        return status is not None and _stamp(status) == stamp[:2]

    def _candidates(self, pattern: str) -> Iterator[Path]:
        fixed = re.split(r"(?:^|/)[^/]*[*?\[]", pattern)[0]
        start = self._work / fixed
        if not start.is_relative_to(self._work) or not self._inside(start):
            return
        yield start
        for folder, folders, names in os.walk(start):
            here = Path(folder).relative_to(self._work).parts
            if "**" not in pattern:
                # Without this, `*.json` would walk a whole data set every few seconds.
                head = "/".join(pattern.split("/")[: len(here) + 1])
                folders[:] = [name for name in folders if matches(head, "/".join((*here, name)))]
            yield from (Path(folder, name) for name in names)

    def _inside(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return real.is_relative_to(self._work) and not real.is_relative_to(self._folder.path.parent.resolve())

    def _was_sent_closed(self, name: str) -> bool:
        return name in self._sent and not _is_writing(self._sent[name])

    def _status(self, path: Path) -> os.stat_result | None:
        try:
            status = path.stat()
        except OSError:
            return None
        return status if stat.S_ISREG(status.st_mode) and self._inside(path) else None

    def _send(self, client: Client, run_id: str, stamps: Stamps) -> list[str]:
        changed = sorted(name for name, stamp in stamps.items() if self._sent.get(name) != stamp)
        if not changed:
            return []
        # Ranks that share a folder all see the same files, and a restart sees its predecessor's.
        stored = _stored(client, run_id)
        causes = {name: self._send_one(client, run_id, name, stamps[name], stored.get(name)) for name in changed}
        self._folder.write("sent", self._sent)
        return _sentences(causes)

    def _send_one(self, client: Client, run_id: str, name: str, stamp: list[int], stored: str | None) -> str | None:
        copy = self._folder.copies / name
        path = copy if copy.is_file() else self._work / name
        if name != name.encode(errors="replace").decode():
            return "its name is not UTF-8."
        try:
            # The job's folder is the user's own, so a wide pattern takes in more than the job has made.
            if name not in self._patterns and holds_credentials(path, name):
                return _PRIVATE
            if path != copy and not self._is_unchanged(name, stamp):
                raise FileChangedError
            was_opened_or_closed = _is_writing(stamp) != _is_writing(self._sent.get(name, stamp))
            if stored is None or was_opened_or_closed or stored != sha256_of(path):
                written_at = datetime.fromtimestamp(stamp[1] / 1e9, timezone.utc).isoformat() if stamp else None
                client.send_output(run_id, name, path, written_at=written_at, writing=_is_writing(stamp))
        except FileChangedError:
            return f"{path} has changed since the job ended, or is not there."
        except OSError as error:
            return f"{error.strerror}."
        except ApiError as error:
            if error.status not in (400, 413, 507):
                raise
            return str(error)
        self._sent[name] = stamp
        return None

    def _withdraw(self, client: Client, run_id: str, present: Stamps) -> None:
        for name in sorted(self._sent.keys() - present.keys()):
            client.send("DELETE", f"runs/{run_id}/output-file/", b"", "application/octet-stream", path=name)
            del self._sent[name]
            self._folder.write("sent", self._sent)


def _sentences(causes: dict[str, str | None]) -> list[str]:
    return [f"The output {name} was not stored: {cause}" for name, cause in causes.items() if cause]


def any_failed(sentences: list[str]) -> bool:
    return not all(sentence.endswith(_PRIVATE) for sentence in sentences)


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]


def _is_writing(stamp: list[int]) -> bool:
    return bool(stamp[2:])


def _stored(client: Client, run_id: str) -> dict[str, str]:
    return {row["path"]: row["sha256"] for row in client.rows(f"runs/{run_id}/outputs/", limit=1000)}
