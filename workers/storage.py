"""Reads what `workers.staging` asks for from the console's storage."""

from collections.abc import Callable, Iterator
from functools import partial

from django.core.files import File
from django.core.files.storage import default_storage

from heldout.capture.log import MEBIBYTE
from runs.queries.media import media_key
from workers.staging import NAMED_BY


def open_stored(key: str) -> File:
    naming, _, sha256 = key.partition(NAMED_BY)
    return default_storage.open(media_key(naming.split("/")[1], sha256) if sha256 else key)


def read_stored(key: str, consume: Callable[[Iterator[bytes]], None]) -> None:
    with open_stored(key) as source:
        consume(iter(partial(source.read, MEBIBYTE), b""))
