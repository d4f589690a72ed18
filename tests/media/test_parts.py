import io
import struct

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageCms, ImageOps

from environments import media
from tests.media.files import data_uri, encoded, image_url, picture, png, saved, tone

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def flag():
    """Red on the left, blue on the right."""
    image = Image.new("RGB", (64, 32), RED)
    image.paste(BLUE, (32, 0, 64, 32))
    return image


def turned(kind, **options):
    exif = Image.Exif()
    exif[0x0112] = 6
    exif[0x010F] = "A phone"
    return saved(flag().rotate(90, expand=True), kind, exif=exif, **options)


def turned_with_a_mistyped_tag():
    tags = struct.pack("<HHI4s", 0x0112, 3, 1, b"\6") + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    return saved(flag().rotate(90, expand=True), "JPEG", exif=exif)


def cut_out(mode):
    image = flag().convert("RGBA")
    image.paste((0, 0, 0, 0), (32, 0, 64, 32))
    return saved(image.convert(mode))


PHOTOS = {
    "turned JPEG": (lambda: turned("JPEG"), RED, BLUE),
    "turned WebP": (lambda: turned("WEBP", quality=95), RED, BLUE),
    "turned PNG": (lambda: turned("PNG"), RED, BLUE),
    "turned TIFF": (lambda: turned("TIFF"), RED, BLUE),
    "turned, with a mistyped tag": (turned_with_a_mistyped_tag, RED, BLUE),
    "CMYK": (lambda: saved(flag().convert("CMYK"), "JPEG"), RED, BLUE),
    "transparent": (lambda: cut_out("RGBA"), RED, WHITE),
    "transparent palette": (lambda: cut_out("P"), RED, WHITE),
    "transparent grey": (lambda: cut_out("LA"), (76, 76, 76), WHITE),
    "16-bit grey": (lambda: saved(Image.fromarray(np.full((32, 64), 2**15, "uint16"))), (128,) * 3, (128,) * 3),
    "with a profile": (
        lambda: saved(flag(), "JPEG", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()),
        RED,
        BLUE,
    ),
}


@pytest.mark.parametrize("name", PHOTOS)
def test_a_photo_is_stored_as_a_person_sees_it_and_without_its_metadata(name):
    make, left, right = PHOTOS[name]
    part = media.image(make())
    stored = Image.open(io.BytesIO(media.read(part)))
    assert (stored.mode, stored.size, dict(stored.getexif())) == ("RGB", (64, 32), {})
    seen = media.open_image(part)
    assert (seen.getpixel((8, 16)), seen.getpixel((56, 16))) == (
        pytest.approx(left, abs=8),
        pytest.approx(right, abs=8),
    )


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_turned_as_pillow_turns_it(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(picture(), exif=exif)
    assert media.image(data) == media.image(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("share", [1, 0.5], ids=["whole", "shorter than its header says"])
def test_an_mp3_keeps_its_sound_and_gains_none(share):
    data = tone(seconds=10, kind="MP3")
    data = data[: int(len(data) * share)]
    decoded, rate = soundfile.read(io.BytesIO(data))
    np.testing.assert_allclose(media.open_audio(media.audio(data), rate), decoded, atol=1e-3)


def test_the_same_pixels_have_the_same_content_however_they_were_saved():
    forms = [png(), saved(picture(), "BMP"), saved(picture(), "WEBP", lossless=True), saved(picture().convert("RGBA"))]
    contents = {media.image(each)["content"] for each in [*forms, picture(), np.asarray(picture())]}
    assert len(contents) == 1
    assert media.image(png(1))["content"] not in contents


def test_the_same_sound_is_one_file_and_is_read_at_any_rate():
    parts = [media.audio(each) for each in (tone(), tone(kind="FLAC"), tone(channels=2))]
    assert parts == [parts[0]] * 3
    assert parts[0]["seconds"] == 0.1
    samples = media.open_audio(parts[0], 8000)
    assert (len(samples), np.abs(np.fft.rfft(samples)).argmax() * 10) == (800, 440)
    assert media.audio(tone(kind="MP3"))["seconds"] == pytest.approx(0.1, abs=0.1)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: media.image(saved(Image.new("1", (8001, 8000)))), "limit of 64 million pixels"),
        (lambda: media.image(saved(Image.new("F", (8, 8), 0.5), "TIFF")), "32-bit pixels"),
        (lambda: media.image(png()[:200]), "not an image"),
        (lambda: media.image(b'<svg xmlns="http://www.w3.org/2000/svg"/>'), "not an image"),
        (lambda: media.audio(tone(seconds=601, rate=1000)), "lasts 601 seconds, and the limit is 600"),
        (lambda: media.audio(tone(seconds=0)), "no sound"),
        (lambda: media.audio(png()), "not audio"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(make, cause):
    with pytest.raises(media.MediaError, match=cause):
        make()


@pytest.mark.parametrize(
    "part",
    [
        image_url(png()),
        {"type": "input_image", "image_url": data_uri(png())},
        {"type": "image", "data": encoded(png()), "mimeType": "image/png"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(png())}},
        {"type": "image", "image": picture()},
    ],
    ids=["openai", "responses", "mcp", "anthropic", "transformers"],
)
def test_each_apis_part_goes_in_and_comes_out_as_openais(part):
    assert media.inline(media.content_of([part, "Look."])) == [image_url(png()), {"type": "text", "text": "Look."}]


def test_text_alone_stays_a_string():
    assert media.content_of([{"type": "text", "text": "a"}, "b"]) == "a\nb"


def test_a_file_that_was_changed_is_not_read():
    part = media.image(png(99))
    (media.folder() / part["sha256"]).write_bytes(png(98))
    with pytest.raises(media.MediaError, match="not the one"):
        media.read(part)
