"""What makes a long list of rows quick to answer."""

from collections.abc import Callable
from datetime import UTC, datetime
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


# A model's value for one of these is already as JSON needs it.
_PLAIN = (serializers.CharField, serializers.IntegerField, serializers.FloatField, serializers.DictField)


class RowSerializer(serializers.Serializer):
    """For long lists of objects, never of dictionaries. DRF works out how to read each field again for every row."""

    @cached_property
    def _columns(self) -> list[tuple[str, Callable[[Any], Any]]]:
        return [(name, _column(field)) for name, field in self.fields.items()]

    def to_representation(self, instance: Any) -> dict[str, Any]:
        return {name: column(instance) for name, column in self._columns}


def _column(field: serializers.Field) -> Callable[[Any], Any]:
    if field.source == "*":
        return field.to_representation
    read: Callable[[Any], Any] = field.get_attribute if len(field.source_attrs) > 1 else attrgetter(*field.source_attrs)
    if type(field) in _PLAIN:
        return read
    write = _WRITERS.get(type(field), field.to_representation)
    return lambda row: None if (value := read(row)) is None else write(value)


def _iso_time(moment: datetime) -> str:
    return msgspec.to_builtins(moment.astimezone(UTC))


_WRITERS: dict[type, Callable[[Any], Any]] = {
    serializers.DateTimeField: _iso_time,
    serializers.UUIDField: msgspec.to_builtins,
}
