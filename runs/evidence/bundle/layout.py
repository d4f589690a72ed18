"""The names in a bundle, and the exact bytes of its files. docs/reference/bundle-format.md defines them."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from runs.protocol.text import canonical_json
from runs.protocol.vocabulary import MAIN_PHASES, Phase

RECORD = "data/manifest.json"
PROVENANCE = "data/provenance.json"
COMPARISON = "data/comparison.json"
REPORT = "data/report.html"
METRICS = "data/metrics.jsonl"
LOG = "data/logs/run.log"
OUTPUTS = "data/outputs/"
MEDIA = "data/media/"
# With its outputs, a bundle must stay below the number of files that a verifier opens.
MOST_MEDIA = 300_000
RESULTS = {phase: f"data/results/{phase}.jsonl" for phase in Phase}
TRACES = {phase: f"data/traces/{phase}.jsonl" for phase in Phase}
DOCUMENTS = (RECORD, PROVENANCE, COMPARISON, REPORT)
REQUIRED = (*DOCUMENTS, *(RESULTS[phase] for phase in MAIN_PHASES), METRICS, LOG)
OPTIONAL = (RESULTS[Phase.VALIDATION], *TRACES.values())

ATTESTATION = "attestation.json"
OMITTED = "omitted.json"
DECLARATION = "bagit.txt"

Omission = Literal["left_out", "pruned"]
# What file managers leave in a folder that they have opened or zipped.
_LITTER = re.compile(r"(^|/)(__MACOSX/.*|\.DS_Store|\._[^/]*|Thumbs\.db|desktop\.ini)$", re.DOTALL)
_UNPORTABLE = re.compile(r"[^A-Za-z0-9 ._+=@,()-]|[ .]\Z|^ |^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|\Z))", re.I | re.A)
_MEDIA_FILE = re.compile(MEDIA + r"([0-9a-f]{64})\.[a-z0-9]{3,4}")
_LONGEST_NAME = 200
_BLOCK_BYTES = 256 * 1024


class Digest(NamedTuple):
    sha256: str
    size: int


class Hasher:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._size = 0

    def through(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            self._hash.update(block)
            self._size += len(block)
            yield block

    def digest(self) -> Digest:
        return Digest(self._hash.hexdigest(), self._size)


def digest_blocks(blocks: Iterable[bytes]) -> Digest:
    hasher = Hasher()
    for _ in hasher.through(blocks):
        pass
    return hasher.digest()


def document_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False).encode() + b"\n"


def table_blocks(lines: Iterable[Any]) -> Iterator[bytes]:
    """JSON Lines. A table is written again for each export, and must come out as the bytes that were signed."""
    return in_blocks(canonical_json(line) + b"\n" for line in lines)


def in_blocks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    block = bytearray()
    for piece in pieces:
        block += piece
        if len(block) >= _BLOCK_BYTES:
            yield bytes(block)
            block.clear()
    if block:
        yield bytes(block)


def may_omit(path: str, why: object) -> bool:
    if why == "left_out":
        return path.startswith(OUTPUTS)
    return why == "pruned" and (path in (LOG, *TRACES.values()) or path.startswith(MEDIA))


def media_hash(path: str) -> str | None:
    """That by which traces name this file, if it is an image or a sound."""
    found = _MEDIA_FILE.fullmatch(path)
    return found[1] if found else None


def is_litter(path: str) -> bool:
    return bool(_LITTER.search(path))


def output_files(paths: list[str]) -> dict[str, str]:
    """A name for each output that any file system and zip tool keeps as it is. Most keep their own."""
    folders = {path.lower()[:at] for path in paths for at, mark in enumerate(path.lower()) if mark == "/"}
    files: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for path in sorted(paths):
        parts = path.split("/")
        prefixes = ["/".join(parts[: count + 1]) for count in range(len(parts))]
        portable = not any(_UNPORTABLE.search(part) or len(part) > _LONGEST_NAME for part in parts)
        # Some file systems take "A" and "a" for one name, and none holds a file and a folder under one.
        unique = all(spellings.setdefault(prefix.lower(), prefix) == prefix for prefix in prefixes)
        if portable and unique and path.lower() not in folders and not is_litter(path):
            files[path] = OUTPUTS + path
        else:
            mark = hashlib.sha256(path.encode()).hexdigest()[:16]
            files[path] = f"{OUTPUTS}renamed~{mark}-{_UNPORTABLE.sub('_', parts[-1][-100:])}"
    return files


def tag_files(payload: Mapping[str, Digest], attestation: bytes, omitted: Mapping[str, str]) -> dict[str, bytes]:
    """Everything outside `data/`. It follows from the rest, so a verifier can insist on every byte."""
    size = sum(digest.size for digest in payload.values())
    tags = {
        DECLARATION: b"BagIt-Version: 1.0\nTag-File-Character-Encoding: UTF-8\n",
        "bag-info.txt": f"Bag-Software-Agent: Heldout\nPayload-Oxum: {size}.{len(payload)}\n".encode(),
        "manifest-sha256.txt": _listing(payload),
        ATTESTATION: attestation,
        OMITTED: document_bytes(dict(sorted(omitted.items()))),
    }
    return tags | {"tagmanifest-sha256.txt": _listing({name: digest_blocks([data]) for name, data in tags.items()})}


def _listing(files: Mapping[str, Digest]) -> bytes:
    return "".join(f"{digest.sha256}  {path}\n" for path, digest in sorted(files.items())).encode()
