"""What makes a long list of rows quick to answer."""

from collections.abc import Callable
from functools import cached_property
from operator import attrgetter
from typing import Any

import msgspec
from rest_framework import serializers
from rest_framework.renderers import JSONRenderer


class RowRenderer(JSONRenderer):
    """Several times faster than the `json` module, for answers that hold no NaN: it would write that as null."""

    def render(self, data: Any, accepted_media_type: str | None = None, renderer_context: Any = None) -> bytes:
        return msgspec.json.encode(data)


class RowSerializer(serializers.Serializer):
    """For long lists of objects, never of dictionaries. DRF works out how to read each field again for every row."""

    @cached_property
    def _columns(self) -> list[tuple[str, Callable[[Any], Any], Callable[[Any], Any]]]:
        return [(name, _reader(field), field.to_representation) for name, field in self.fields.items()]

    def to_representation(self, instance: Any) -> dict[str, Any]:
        return {
            name: None if (value := read(instance)) is None else write(value) for name, read, write in self._columns
        }


def _reader(field: serializers.Field) -> Callable[[Any], Any]:
    return attrgetter(field.source_attrs[0]) if len(field.source_attrs) == 1 else field.get_attribute
