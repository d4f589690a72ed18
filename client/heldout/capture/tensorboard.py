"""Reads the scalars in TensorBoard's event files while a job writes them.

A file is a sequence of TFRecords, each holding an `Event` of tensorboard/compat/proto/event.proto. The client has no
dependencies, so the few fields that matter are decoded here.
"""

from __future__ import annotations

import json
import os
import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import IO, Any

from heldout.protocol import TENSORBOARD_SOURCE

PREFIX = "events.out.tfevents."
# A larger record holds an image or a graph, and is skipped unread.
MAX_RECORD_BYTES = 256 * 1024
BATCH_RECORDS = 2000
# A search goes breadth first, and gives up after this many files and folders.
MAX_ENTRIES = 200_000
_UNSEARCHED = ("site-packages", "node_modules", "__pycache__")
_HEADER = struct.Struct("<QI")
_CRC_TABLE = [reduce(lambda crc, _: crc >> 1 ^ 0x82F63B78 * (crc & 1), range(8), byte) for byte in range(256)]
# By a tensor's dtype: how its bytes are packed, and the field that has its value if it has no bytes.
_DTYPES = {1: ("<f", 5), 2: ("<d", 6)}
Fields = dict[int, list[Any]]


def _checksum(data: bytes) -> int:
    """CRC-32C, masked as TFRecords have it."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise ValueError("A number has no end.")


def _fields(message: bytes) -> Fields:
    """Each field's values by its number: integers for varints, and bytes for all else."""
    fields: Fields = {}
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        value: Any
        if key & 7 == 0:
            value, at = _varint(message, at)
        else:
            size, at = _varint(message, at) if key & 7 == 2 else ({1: 8, 5: 4}[key & 7], at)
            value, at = message[at : at + size], at + size
        fields.setdefault(key >> 3, []).append(value)
    return fields


def _scalar(value: Fields) -> float | None:
    """Of a `Summary.Value`: a `simple_value`, or a tensor of one float and no dimensions, as newer writers use."""
    if 2 in value:
        return struct.unpack("<f", value[2][0])[0]
    tensor = _fields(value.get(8, [b""])[0])
    if (dtype := _DTYPES.get(tensor.get(1, [0])[0])) is None or any(tensor.get(2, [])):
        return None
    return struct.unpack(dtype[0], (tensor.get(4) or tensor[dtype[1]])[0])[0]


def _metric(record: bytes) -> dict[str, Any] | None:
    event, values = _fields(record), {}
    for value in map(_fields, _fields(event.get(5, [b""])[0]).get(1, [])):
        if (number := _scalar(value)) is not None:
            values[value[1][0].decode(errors="replace")] = number
    # A negative step, which some tools write for none, has its highest bit set.
    step, (wall_time,) = event.get(2, [0])[0], struct.unpack("<d", event.get(1, [bytes(8)])[0])
    return {"values": values, "step": step if step < 2**63 else None, "wall_time": wall_time} if values else None


def _records(file: IO[bytes]) -> Iterator[tuple[bytes | None, int]]:
    """Each whole record, or None for a damaged one, and where it ends. It stops at one that is not all written yet."""
    size = os.fstat(file.fileno()).st_size
    while len(header := file.read(_HEADER.size)) == _HEADER.size:
        length, check = _HEADER.unpack(header)
        if check != _checksum(header[:8]) or (end := file.tell() + length + 4) > size:
            return
        if length > MAX_RECORD_BYTES:
            yield b"", file.seek(end)
        else:
            record = file.read(length)
            yield record if int.from_bytes(file.read(4), "little") == _checksum(record) else None, end


def find_event_files(roots: Sequence[Path], *, follow_links: bool) -> Iterator[Path]:
    folders, entered, room = deque(roots), set(), MAX_ENTRIES
    while folders:
        with suppress(OSError):
            status = (folder := folders.popleft()).stat()
            if (status.st_dev, status.st_ino) in entered:
                continue
            entered.add((status.st_dev, status.st_ino))
            with os.scandir(folder) as entries:
                for entry in entries:
                    if (room := room - 1) < 0:
                        return
                    if entry.name.startswith(PREFIX):
                        yield Path(entry.path)
                    elif entry.name[0] != "." and entry.name not in _UNSEARCHED:
                        folders += [Path(entry.path)] * entry.is_dir(follow_symlinks=follow_links)


class EventFiles:
    """Turns what is new in a job's files into events. Its places are kept on disk, so another process can finish."""

    def __init__(
        self, state: Path, emit: Callable[[list[bytes]], None], open_file: Callable[[Path], IO[bytes] | None]
    ) -> None:
        self._state = state
        self._emit = emit
        self._open = open_file
        self._offsets: dict[str, int] = {}
        # The folder in which each tag was first seen.
        self._folders: dict[str, str] = {}
        self._damaged: set[str] = set()
        with suppress(OSError, ValueError):
            self._offsets, self._folders = json.loads(state.read_bytes())

    def __len__(self) -> int:
        return len(self._offsets)

    def add(self, path: Path) -> None:
        self._offsets.setdefault(str(path), 0)

    def read(self) -> None:
        for name in self._offsets:
            with suppress(OSError):
                if file := self._open(Path(name)):
                    with file:
                        self._read(name, file)

    def finish(self) -> list[str]:
        """Call once the job is gone. Returns a sentence for each file that could not all be read."""
        self.read()
        for name, offset in self._offsets.items():
            with suppress(OSError):
                if os.lstat(name).st_size > offset:
                    self._damaged.add(name)
        said = "is cut short or damaged. Its charts lack what could not be read."
        return [f"The TensorBoard file {Path(name).name} {said}" for name in sorted(self._damaged)]

    def _read(self, name: str, file: IO[bytes]) -> None:
        lines, end = [], file.seek(self._offsets[name])
        for record, end in _records(file):
            try:
                if record is None:
                    raise ValueError("Its checksum is wrong.")
                if metric := _metric(record):
                    lines.append(self._line(metric, Path(name).parent))
            except (ValueError, LookupError, TypeError, AttributeError, struct.error):
                self._damaged.add(name)
            if len(lines) == BATCH_RECORDS:
                self._hand_over(name, lines, end)
                lines = []
        if end > self._offsets[name]:
            self._hand_over(name, lines, end)

    def _line(self, metric: dict[str, Any], folder: Path) -> bytes:
        """To TensorBoard each folder is a run, so a tag that comes again in another one is another metric."""
        metric["values"] = {
            tag if self._folders.setdefault(tag, str(folder)) == str(folder) else f"{tag} ({folder.name})": value
            for tag, value in metric["values"].items()
        }
        return json.dumps({"kind": "metric", "source": TENSORBOARD_SOURCE, **metric}).encode()

    def _hand_over(self, name: str, lines: list[bytes], end: int) -> None:
        if lines:
            self._emit(lines)
        self._offsets[name] = end
        # Losing the place costs only repeats, and a repeated metric with a step counts once.
        with suppress(OSError):
            (draft := self._state.with_suffix(".new")).write_text(json.dumps([self._offsets, self._folders]))
            draft.replace(self._state)
