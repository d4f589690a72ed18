"""Small copies of images and audio, for a page that must hold them itself."""

import io
from contextlib import suppress

from heldout.media import MAX_PIXELS, inlined, media_type

SIDE_PIXELS = 480
# Browsers play the start of a file that is cut short.
AUDIO_BYTES = 512 * 1024
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")


def excerpt_uri(data: bytes) -> str:
    """A data URI. It is empty for a file that cannot be shown."""
    kind = media_type(data) or ""
    small = data[:AUDIO_BYTES] if kind.startswith("audio") else _thumbnail(data)
    return inlined(small) if small else ""


def can_be_shown(data: bytes) -> bool:
    """From an image's header. A small file can declare enough pixels to exhaust a browser."""
    from PIL import Image

    with suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        return image.width * image.height <= MAX_PIXELS
    return False


def _thumbnail(data: bytes) -> bytes:
    from PIL import Image, ImageOps

    saved = io.BytesIO()
    with suppress(OSError, ValueError, SyntaxError, EOFError):
        if can_be_shown(data):
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            image.thumbnail((SIDE_PIXELS, SIDE_PIXELS))
            ImageOps.exif_transpose(image).convert("RGBA").save(saved, "WEBP", quality=85)
    return saved.getvalue()
