"""A metric event's id, which is the same for a repeat. Stored points depend on how it is made."""

import hashlib
import secrets
from uuid import UUID

from runs.actions.ingest.rows import row_key
from runs.protocol.events import AnyMetric
from runs.protocol.fingerprints import json_fingerprint, metric_content

_STEPS = 2**32


class MetricIds:
    def __init__(self, run_id: UUID, unordered: set[tuple[str, str]]) -> None:
        """`unordered` has the name and phase of each series without `ids_by_step`."""
        self._run_id = run_id
        self._run = run_id.bytes
        self._unordered = unordered

    def of(self, event: AnyMetric) -> bytes:
        step = event.step
        # With neither a step nor an id, an equal value may well be a new measurement.
        if step is None and event.event_id is None:
            return secrets.token_bytes(16)
        if step is None or (self._unordered and self._adds_to_unordered(event)):
            return row_key(self._run_id, json_fingerprint(event).hex())
        # In the order of a run's steps, so that a batch fills a few pages of the index and not one for each event.
        content = hashlib.blake2b(self._run + metric_content(event), digest_size=9).digest()
        return self._run[-3:] + (step % _STEPS).to_bytes(4) + content

    def _adds_to_unordered(self, event: AnyMetric) -> bool:
        return any((name, event.phase or "") in self._unordered for name in event.values)
