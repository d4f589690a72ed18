"""Makes and reads the image and audio parts of messages.

A file is brought to one plain form as it enters, so that the model and the person who reads the transcript get the same
thing. It is kept under its hash, in a folder that a job shares with its environments' hosts.
"""

import base64
import hashlib
import io
import os
import tempfile
import wave
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heldout.media import MAX_MEDIA_BYTES, MAX_PIXELS, inline_media, inlined
from heldout.reporting import emit_media
from runs.protocol.media import Content, Part, is_media, media_in
from runs.protocol.text import storable_text
from runs.runtimes.files import open_inside

# Every host imports this module, and most never need these libraries.
if TYPE_CHECKING:
    import numpy as np
    from PIL.Image import Image

FOLDER_VARIABLE = "HELDOUT_MEDIA"
MEDIA_INPUT = "media"
MAX_SECONDS = 600
MAX_RATE = 48_000
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
NOT_AN_IMAGE = "is not an image that can be read. Save it as PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF"
NOT_AUDIO = "is not audio that can be read. Save it as WAV, FLAC, MP3 or Ogg"
# With no other metadata, a file shows the same everywhere, and does not tell where a photo was taken.
_HARMLESS = {"jfif", "jfif_version", "jfif_unit", "jfif_density", "dpi", "progressive", "progression", "interlace"}
# By EXIF orientation, in Pillow's names.
_TURNS = dict(
    enumerate(
        ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2
    )
)
# soundfile seeks after each read, which garbles an MP3. The longest of those fits in one read of this many samples.
_BLOCK_SAMPLES = 2 * MAX_SECONDS * MAX_RATE

_own_folder: ContextVar[Path | None] = ContextVar("media", default=None)


class MediaError(ValueError):
    """`cause` ends a sentence that begins with the file's name."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"The file {cause}")
        self.cause = cause


def text(words: str) -> Part:
    return {"type": "text", "text": storable_text(words)}


def image(source: Any) -> Part:
    """From a file's bytes or `Path`, a Pillow image or an array of bytes."""
    return _kept(*plain_image(source))


def audio(source: Any, rate: int | None = None) -> Part:
    """From a file's bytes or `Path`, or from samples between -1 and 1 and their `rate`."""
    return _kept(*plain_audio(source, rate))


def content_of(parts: Iterable[Any]) -> Content:
    """From texts and parts, which may hold their files in base64 as OpenAI's and MCP's do."""
    made = list(map(_part_of, parts))
    return made if any(map(is_media, made)) else "\n".join(part["text"] for part in made)


def _part_of(value: Any) -> Part:
    if is_media(value):
        return value
    if found := inline_media(value):
        return image(found[1]) if found[0] == "image" else audio(found[1])
    words = value.get("text") if isinstance(value, dict) else value
    if not isinstance(words, str):
        raise ValueError(f"a part must be text, or an image or audio in base64, not {value!r:.80}")
    return text(words)


def read(part: Part) -> bytes:
    return read_file(part["sha256"])


def read_file(sha256: str) -> bytes:
    for place in filter(None, (_staged(), folder())):
        # An environment can write to the folder.
        if file := open_inside(place, sha256):
            with file:
                if hashlib.sha256(data := file.read(MAX_MEDIA_BYTES)).hexdigest() == sha256:
                    return data
    raise MediaError(f"{sha256[:12]} is missing, or is not the one that the message names")


def open_image(part: Part) -> "Image":
    import PIL.Image

    return PIL.Image.open(io.BytesIO(read(part)), formats=IMAGE_FORMATS).convert("RGB")


def open_audio(part: Part, rate: int) -> "np.ndarray":
    """One channel of float32, with `rate` samples a second."""
    samples, own_rate = _samples(read(part))
    return _resampled(samples, own_rate, rate)


def inline(content: Content, read: Callable[[Part], bytes] = read) -> Content:
    """As OpenAI's API takes it."""
    return (
        content
        if isinstance(content, str)
        else [_inline(part, read(part)) if is_media(part) else part for part in content]
    )


def inline_messages(messages: Iterable[Any], read: Callable[[Part], bytes] = read) -> list[Any]:
    """With their files in them, for another machine or a later run."""
    return [each | {"content": inline(each["content"], read)} if _has_parts(each) else each for each in messages]


def stored_messages(messages: Iterable[Any]) -> list[Any]:
    """The reverse of `inline_messages`."""
    return [each | {"content": content_of(each["content"])} if _has_parts(each) else each for each in messages]


def _has_parts(message: Any) -> bool:
    return isinstance(message.get("content"), list)


def _inline(part: Part, data: bytes) -> Part:
    if part["type"] == "audio":
        return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}}
    return {"type": "image_url", "image_url": {"url": inlined(data)}}


def report(trace: Any) -> None:
    """Sends the console the files that a trace names, but for those that came from it."""
    for part in media_in(trace):
        # A resumed run repeats results whose files the console got from the earlier run.
        with suppress(MediaError):
            if not ((staged := _staged()) and (staged / part["sha256"]).exists()):
                emit_media(part["sha256"], read_file)


def folder() -> Path:
    """Child processes inherit it."""
    if own := _own_folder.get():
        return own
    if FOLDER_VARIABLE not in os.environ:
        os.environ[FOLDER_VARIABLE] = _temporary().name
    # A worker outlives the host's cleaning of /tmp.
    (shared := Path(os.environ[FOLDER_VARIABLE])).mkdir(mode=0o700, exist_ok=True)
    return shared


@contextmanager
def own_folder() -> Iterator[None]:
    """For a worker's thread, whose files no other team's environment may see."""
    with tempfile.TemporaryDirectory(prefix="media-", ignore_cleanup_errors=True) as name:
        token = _own_folder.set(Path(name))
        try:
            yield
        finally:
            _own_folder.reset(token)


@cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="media-", ignore_cleanup_errors=True)


def _staged() -> Path | None:
    return Path(os.environ["HELDOUT_INPUTS"], MEDIA_INPUT) if "HELDOUT_INPUTS" in os.environ else None


def _kept(part: Part, data: bytes) -> Part:
    if not (target := folder() / part["sha256"]).exists():
        with tempfile.NamedTemporaryFile(dir=target.parent, prefix=".", delete=False) as draft:
            draft.write(data)
        Path(draft.name).replace(target)
    return part


def plain_image(source: Any) -> tuple[Part, bytes]:
    """Upright, in sRGB and on white, as PNG or JPEG. A file that is all that already keeps its bytes."""
    import PIL.Image

    data = source.read_bytes() if isinstance(source, Path) else source if isinstance(source, bytes) else None
    try:
        if data is not None:
            source = PIL.Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
        opened = source if isinstance(source, PIL.Image.Image) else PIL.Image.fromarray(source)
        if opened.width * opened.height > MAX_PIXELS:
            raise PIL.Image.DecompressionBombError
        shown = _as_shown(opened)
    except PIL.Image.DecompressionBombError:
        raise MediaError(f"has more than the limit of {MAX_PIXELS // 10**6} million pixels") from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise MediaError(NOT_AN_IMAGE) from None
    if opened.mode in ("I", "F"):
        # Converting clips them, to a page that is all white or all black.
        raise MediaError("has signed or 32-bit pixels, which do not say what is white. Save it with 8 or 16 bits")
    is_plain = opened.format in ("PNG", "JPEG") and opened.mode in ("RGB", "L") and opened.info.keys() <= _HARMLESS
    if data is None or not is_plain:
        saved = io.BytesIO()
        # As PNG, a phone's photo would be many times the size.
        is_photo = data is not None and opened.format in ("JPEG", "MPO")
        shown.save(saved, **{"format": "JPEG", "quality": 95, "subsampling": 0} if is_photo else {"format": "PNG"})
        data = saved.getvalue()
    pixels = hashlib.sha256(b"%d %d " % shown.size + shown.tobytes()).hexdigest()[:32]
    return _named("image", data) | {"content": pixels, "width": shown.width, "height": shown.height}, data


def _as_shown(opened: "Image") -> "Image":
    import PIL.Image
    from PIL import ExifTags, ImageCms

    # `exif_transpose` also writes the other tags back, and fails on one that a camera gave the wrong type.
    opened.load()
    turn = _TURNS.get(opened.getexif().get(ExifTags.Base.Orientation, 1))
    upright = opened.transpose(PIL.Image.Transpose[turn]) if turn else opened
    if upright.mode.startswith("I;16"):
        # Converting would clip all but the darkest greys to white.
        upright = upright.convert("I").point(lambda value: value / 256).convert("L")
    alpha = upright.convert("RGBA").getchannel("A") if upright.has_transparency_data else None
    shown = upright if upright.mode in ("CMYK", "L") else upright.convert("RGBA" if alpha else "RGB").convert("RGB")
    if profile := opened.info.get("icc_profile"):
        # Browsers too ignore a profile that is damaged, or is for other colours.
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            shown = ImageCms.profileToProfile(shown, io.BytesIO(profile), srgb, outputMode="RGB") or shown
    page = PIL.Image.new("RGB", shown.size, "white")
    page.paste(shown.convert("RGB"), mask=alpha)
    return page


def plain_audio(source: Any, rate: int | None = None) -> tuple[Part, bytes]:
    """One channel of 16-bit WAV."""
    import numpy as np

    if rate is None:
        samples, rate = _samples(source.read_bytes() if isinstance(source, Path) else source)
    else:
        samples = np.asarray(source, np.float32)
        _check_length(len(samples), rate)
        samples = samples.mean(axis=1) if samples.ndim > 1 else samples
    samples, rate = _resampled(samples, rate, min(rate, MAX_RATE)), min(rate, MAX_RATE)
    with wave.open(saved := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(np.clip(np.rint(np.nan_to_num(samples) * 32768), -32768, 32767).astype("<i2").tobytes())
    return _named("audio", saved.getvalue()) | {"seconds": round(len(samples) / rate, 3)}, saved.getvalue()


def _samples(data: bytes) -> "tuple[np.ndarray, int]":
    import numpy as np
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            _check_length(file.frames, file.samplerate)
            # Not `blocks`, which pads with stale memory where the header promises more than there is, as MP3s do.
            blocks = []
            while len(block := file.read(_BLOCK_SAMPLES // file.channels, dtype="float32", always_2d=True)):
                blocks.append(block.mean(axis=1))
            _check_length(sum(map(len, blocks)), file.samplerate)
            return np.concatenate(blocks), file.samplerate
    except soundfile.SoundFileError:
        raise MediaError(NOT_AUDIO) from None


def _check_length(samples: int, rate: int) -> None:
    if not samples or not 1000 <= rate <= 8 * MAX_RATE:
        raise MediaError("holds no sound" if not samples else f"has {rate:,} samples a second, which no recording has")
    if samples > MAX_SECONDS * rate:
        raise MediaError(f"lasts {samples / rate:,.0f} seconds, and the limit is {MAX_SECONDS}")


def _resampled(samples: "np.ndarray", rate: int, wanted: int) -> "np.ndarray":
    if rate == wanted:
        return samples
    from scipy.signal import resample_poly

    return resample_poly(samples, wanted, rate).astype("float32")


def _named(kind: str, data: bytes) -> Part:
    if len(data) > MAX_MEDIA_BYTES:
        raise MediaError(f"would take more than the limit of {MAX_MEDIA_BYTES >> 20} MiB")
    return {"type": kind, "sha256": hashlib.sha256(data).hexdigest()}
