"""Small pictures and sounds, as programs and phones save them."""

import base64
import io
import random
import tarfile
import zipfile

import numpy as np
import soundfile
from PIL import Image

from heldout.media import media_type


def picture(seed=0, size=(24, 16)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(size[0] * size[1] * 3))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png(seed=0, size=(24, 16)):
    return saved(picture(seed, size))


def tone(hertz=440, seconds=0.1, rate=16_000, kind="WAV", channels=1):
    samples = (8000 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype("int16")
    soundfile.write(file := io.BytesIO(), np.stack([samples] * channels, axis=1), rate, format=kind)
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


def data_uri(data):
    return f"data:{media_type(data)};base64,{encoded(data)}"


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]


def image_url(data):
    return {"type": "image_url", "image_url": {"url": data_uri(data)}}


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def tarred(files, mode="w:gz"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()
