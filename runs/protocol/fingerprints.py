"""Hashes that are equal for a repeat that agrees, whatever its spacing or key order. Stored rows depend on them."""

import hashlib
import json

import msgspec

from runs.protocol.events import Metric, TaskEvent

_LATER_FIELDS = ("usage", "tools")
_PACKED = msgspec.msgpack.Encoder(enc_hook=vars, order="deterministic").encode
_SORTED_JSON = json.JSONEncoder(sort_keys=True, check_circular=False, default=vars).encode


def fingerprint(event: TaskEvent) -> bytes:
    """Over MessagePack, which copies text where JSON must escape it."""
    try:
        packed = _PACKED({name: value for name, value in vars(event).items() if value is not None})
    except OverflowError:  # It has no integers beyond 64 bits.
        return json_fingerprint(event)
    return hashlib.blake2b(packed, digest_size=16).digest()


def agrees(event: TaskEvent, stored: bytes) -> bool:
    """An event sent before an upgrade and again after it is still a duplicate."""
    return stored == fingerprint(event) or stored == json_fingerprint(event)


def metric_content(event: Metric) -> bytes:
    return _PACKED((event.values, event.step, event.phase, event.source, event.event_id))


def json_fingerprint(event: TaskEvent | Metric) -> bytes:
    """What earlier versions stored for every event."""
    content = vars(event)
    if "tools" in content:
        content = {name: value for name, value in content.items() if value is not None or name not in _LATER_FIELDS}
    return hashlib.blake2b(_SORTED_JSON(content).encode(), digest_size=16).digest()
