"""Takes images and audio out of events. A part names each by its hash, and its bytes travel in events of their own.

docs/reference/media.md is the reference.
"""

from __future__ import annotations

import base64
import hashlib
import io
import re
from collections.abc import Iterator, Mapping
from typing import Any

from heldout.protocol import TRACE_FIELDS

KINDS = ("image", "audio")
MAX_MEDIA_BYTES = 64 * 1024 * 1024
MAX_PIXELS = 64_000_000
# In base64, with the event around it, a chunk stays below the size of an event.
CHUNK_BYTES = 512 * 1024

# How PNG, JPEG, WebP and WAV begin in base64, which some datasets and servers send with no "data:" before it.
BASE64_STARTS = ("iVBORw0KGgo", "/9j/", "UklGR")

_DATA_URI = re.compile(r"data:(image|audio)/[\w.+-]+(?:;[\w=.-]+)*;base64,")
_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]*=*\s*")
_PART_KINDS = {name: kind for kind in KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}
# Formats that browsers show or play, and that can hold no script.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "audio/wav": rb"RIFF....WAVE",
    "audio/flac": rb"fLaC",
    "audio/ogg": rb"OggS",
    "audio/mpeg": rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "audio/mp4": rb"....ftypM4A",
}
MEDIA_TYPES = tuple(_SIGNATURES)


def file_name(sha256: str, kind: str) -> str:
    """`kind` is its media type."""
    extension = {"audio/mpeg": "mp3", "audio/mp4": "m4a"}.get(kind, kind.partition("/")[2])
    return f"{sha256}.{extension}"


def media_type(data: bytes) -> str | None:
    """By the first bytes, whatever the sender called it."""
    return next((name for name, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def may_hold_file(line: bytes | bytearray) -> bool:
    """For a line of JSON. It is far quicker than parsing it."""
    return b"base64" in line or b'"input_audio"' in line or b'"mimeType"' in line


def kind_of_part(value: Any) -> str | None:
    """`image` or `audio`, under any API's name for it."""
    return _PART_KINDS.get(str(value.get("type"))) if isinstance(value, Mapping) else None


def inline_media(value: Any) -> tuple[str, bytes] | None:
    """The kind and bytes of a data URI, a Pillow image, or a part as OpenAI, Anthropic, MCP or transformers has it."""
    if isinstance(value, str):
        found = _DATA_URI.match(value)
        return _decoded(found[1], value[found.end() :]) if found else None
    if not isinstance(value, Mapping):
        return ("image", _png(value)) if is_pillow_image(value) else None
    if not (kind := kind_of_part(value)):
        return None
    holder = next((value[key] for key in (value["type"], f"{kind}_url", "source") if value.get(key) is not None), value)
    if isinstance(holder, Mapping):
        if isinstance(data := holder.get("data"), str):
            return inline_media(data) or _decoded(kind, data)
        holder = holder.get("url")
    return (kind, holder) if isinstance(holder, bytes) else inline_media(holder)


def is_pillow_image(value: Any) -> bool:
    return hasattr(value, "getbands") and hasattr(value, "save")


def _decoded(kind: str, text: str) -> tuple[str, bytes] | None:
    """None if words follow, which decoding would swallow."""
    try:
        return (kind, base64.b64decode(text + "==")) if _BASE64.fullmatch(text) else None
    except ValueError:
        return None


def _png(image: Any) -> bytes:
    saved = io.BytesIO()
    (image if image.mode in ("1", "L", "LA", "P", "I;16", "RGB", "RGBA") else image.convert("RGB")).save(saved, "PNG")
    return saved.getvalue()


def detached(value: Any, files: dict[str, bytes]) -> Any:
    """A copy in which each image or sound is a part that names it. Its bytes go into `files`, by their hash."""
    if isinstance(value, str) and not value.startswith("data:"):
        return value
    found = inline_media(value)
    if found and len(found[1]) <= MAX_MEDIA_BYTES and (kind := media_type(found[1])):
        files[sha256 := hashlib.sha256(found[1]).hexdigest()] = found[1]
        return {"type": kind.partition("/")[0], "sha256": sha256}
    if isinstance(value, Mapping):
        return {key: detached(item, files) for key, item in value.items()}
    return [detached(item, files) for item in value] if isinstance(value, (list, tuple)) else value


def inlined(value: Any) -> Any:
    """A copy in which Pillow's images, and the bytes of an image or a sound, are data URIs."""
    if isinstance(value, Mapping):
        return {key: inlined(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(inlined, value))
    found = None if isinstance(value, str) else inline_media(value)
    data = found[1] if found else value
    kind = media_type(data) if isinstance(data, bytes) else None
    return f"data:{kind};base64,{base64.b64encode(data).decode()}" if kind else value


def without_media(event: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The event with parts in its trace, and the files that they name."""
    files: dict[str, bytes] = {}
    return {name: detached(value, files) if name in TRACE_FIELDS else value for name, value in event.items()}, files


def media_events(data: bytes) -> Iterator[dict[str, Any]]:
    whole = {"kind": "media", "sha256": hashlib.sha256(data).hexdigest(), "size": len(data)}
    for offset in range(0, len(data), CHUNK_BYTES):
        yield {**whole, "offset": offset, "data": base64.b64encode(data[offset : offset + CHUNK_BYTES]).decode()}
