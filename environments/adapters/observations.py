"""Reads what a server shows the model: text, and images and audio in the forms that servers send them."""

import json
import math
from typing import Any

from environments import media
from heldout.media import BASE64_STARTS, inline_media, media_type
from runs.protocol.media import Content, Part

# A smaller array of three channels is more likely a grid world's cells than a picture.
LEAST_SIDE = 32


def content_of_blocks(blocks: list[dict[str, Any]]) -> Content:
    """MCP's content blocks, and the Open Reward Standard's."""
    return media.content_of(map(_block, blocks))


def _block(block: dict[str, Any]) -> Any:
    resource = block.get("resource") or {}
    kind = str(resource.get("mimeType")).partition("/")[0]
    if "text" in block or "text" in resource:
        return str(block.get("text", resource.get("text")))
    if "blob" in resource and kind in ("image", "audio"):
        return {"type": kind, "data": resource["blob"]}
    return block if inline_media(block) else f"[{block.get('type')} left out]"


def content_of_fields(fields: dict[str, Any]) -> Content:
    """An observation. Each field is named, unless it is the only one."""
    parts: list[Any] = []
    for name, value in _with_frames(fields).items():
        found: list[Part] = []
        rest = _without_media(value, found)
        if not found or rest is not None:
            text = rest if isinstance(rest, str) else json.dumps(rest, ensure_ascii=False)
            parts.append(text if len(fields) == 1 else f"{name}: {text}")
        elif len(fields) > 1:
            parts.append(f"{name}:")
        parts += found
    return media.content_of(parts)


def _with_frames(fields: dict[str, Any]) -> dict[str, Any]:
    """OpenEnv's Atari sends its `screen` flat, beside a `screen_shape`."""
    framed = dict(fields)
    for name, flat in fields.items():
        shape = fields.get(f"{name}_shape") or []
        is_frame = isinstance(shape, list) and len(shape) == 3 and all(type(side) is int for side in shape)
        if is_frame and isinstance(flat, list) and len(flat) == math.prod(shape):
            import numpy as np

            pixels = np.reshape(flat, shape).tolist()
            framed[name] = pixels if _pixels(pixels) is not None else flat
    return framed


def _without_media(value: Any, found: list[Part]) -> Any:
    """None if it held nothing else."""
    if part := _media_part(value):
        found.append(part)
        return None
    if not isinstance(value, dict | list):
        return value
    before = len(found)
    items = value.items() if isinstance(value, dict) else enumerate(value)
    rest = {key: _without_media(item, found) for key, item in items}
    if len(found) == before:
        return value
    rest = {key: item for key, item in rest.items() if item is not None}
    return (rest if isinstance(value, dict) else list(rest.values())) or None


def _media_part(value: Any) -> Part | None:
    if isinstance(value, str) and value.startswith(BASE64_STARTS):
        value = {"type": "image", "data": value}
    if isinstance(value, str | dict) and (inline := inline_media(value)) and (kind := media_type(inline[1])):
        return media.image(inline[1]) if kind.startswith("image") else media.audio(inline[1])
    return None if (pixels := _pixels(value)) is None else media.image(pixels)


def _pixels(value: Any) -> Any:
    """Rows of pixels with three or four channels, as an array of bytes."""
    row = value[0] if isinstance(value, list) and len(value) >= LEAST_SIDE else None
    if not (isinstance(row, list) and len(row) >= LEAST_SIDE and isinstance(row[0], list) and len(row[0]) in (3, 4)):
        return None
    import numpy as np

    try:
        array = np.array(value)
    except ValueError:
        return None
    is_bytes = array.ndim == 3 and array.dtype.kind == "i" and array.min() >= 0 and array.max() < 256
    return array.astype("uint8") if is_bytes else None
