"""Reads the files of a run's bundle as they are today, to compare them with what was signed."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from django.core.files.storage import default_storage

from runs.evidence.assessment import Assessment, Harm
from runs.evidence.bundle import layout
from runs.evidence.bundle.attestation import BadAttestation, read_attestation
from runs.evidence.bundle.layout import Digest, digest_blocks, table_blocks
from runs.evidence.excerpts import excerpt_uri
from runs.evidence.record import Record, ResultLine
from runs.evidence.report import MEDIA_OF_AN_EXAMPLE, render_report, shown_tasks
from runs.models import Run
from runs.protocol.spec import name_from_command
from runs.protocol.vocabulary import Phase, RunKind
from runs.queries.logs import read_log
from runs.queries.media import media_key, read_media, task_media
from runs.queries.results import metric_values, result_values, trace_values
from runs.queries.texts import with_exchanges
from teams.keys import derived_key

BLOCK_BYTES = 1024 * 1024


def signing_key() -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(derived_key("evidence signing"))


def document_of(run: Run, path: str) -> bytes:
    content = run.documents.filter(path=path).values_list("content", flat=True).first()
    if content is None:
        raise FileNotFoundError(path)
    return bytes(content)


def table_of(run: Run, path: str) -> Iterator[bytes]:
    """The bytes of the log, or of a file that is written from rows."""
    for phase in layout.RESULTS:
        if path == layout.RESULTS[phase]:
            return table_blocks(result_values(run.attempts.filter(phase=phase)))
        if path == layout.TRACES[phase]:
            return table_blocks(trace_values(run, phase))
    return table_blocks(metric_values(run)) if path == layout.METRICS else read_log(run)


class Sealed:
    """A sealed run: what its attestation signed, and a way to read those files now."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.subjects: dict[str, Digest] = {}
        # None when the attestation or the record itself is damaged, which `fault` then names.
        self.record: Record | None = None
        self.fault: dict[str, Harm] = {}
        path = layout.ATTESTATION
        try:
            self.subjects = read_attestation(document_of(run, path)).subjects
            content = document_of(run, path := layout.RECORD)
        except (FileNotFoundError, BadAttestation) as error:
            self.fault[path] = "missing" if isinstance(error, FileNotFoundError) else "changed"
            return
        if digest_blocks([content]) == self.subjects[path]:
            self.record = Record.model_validate_json(content)
        else:
            self.fault[path] = "changed"

    def expected(self) -> dict[str, Digest]:
        return {path: digest for path, digest in self.subjects.items() if path not in self.run.evidence.omitted}

    def adapter_file(self) -> str | None:
        adapter = self.record and self.record.job and self.record.job.adapter
        return next((file for file, path in self._output_paths.items() if adapter and path == adapter.path), None)

    def blocks(self, path: str) -> Iterator[bytes]:
        """Raises FileNotFoundError, perhaps part of the way through, if the file or a piece of it is gone."""
        if path in layout.DOCUMENTS:
            yield document_of(self.run, path)
        elif path.startswith((layout.OUTPUTS, layout.MEDIA)):
            with default_storage.open(self._key(path)) as stored:
                yield from iter(lambda: stored.read(BLOCK_BYTES), b"")
        else:
            yield from table_of(self.run, path)

    def read(self, path: str) -> Digest | None:
        try:
            return digest_blocks(self.blocks(path))
        except FileNotFoundError:
            return None

    def damage(self, found: Mapping[str, Digest | None]) -> dict[str, Harm]:
        """`found` holds the files that were just read. The others stay as the last check left them."""
        harms = {
            path: self._harm(path, found[path]) if path in found else self._unread_harm(path)
            for path in self.expected()
        }
        if self.record and self.run.results_lost > (self.record.results_lost or 0):
            path = layout.RESULTS[Phase.EVALUATION]
            harms[path] = harms.get(path) or "late"
        return self.fault or {path: harm for path, harm in harms.items() if harm}

    def _harm(self, path: str, found: Digest | None) -> Harm | None:
        if found == self.subjects[path]:
            return None
        return "missing" if found is None or not found.size or self._lost_rows(path) else "changed"

    def _unread_harm(self, path: str) -> Harm | None:
        if path.startswith(layout.OUTPUTS):
            try:
                if default_storage.size(self._key(path)) != self.subjects[path].size:
                    return "changed"
            except FileNotFoundError:
                return "missing"
        return self.run.evidence.damage.get(path)

    def _lost_rows(self, path: str) -> bool:
        sealed = self.record.attempts if self.record else {}
        phases = [phase for phase in sealed if path == layout.RESULTS[phase]]
        return any(self.run.attempts.filter(phase=phase).count() < sealed[phase] for phase in phases)

    def _key(self, file: str) -> str:
        if sha256 := layout.media_hash(file):
            return media_key(self.run.team_id, sha256)
        if (key := self._output_keys.get(self._output_paths.get(file, ""))) is None:
            raise FileNotFoundError(file)
        return key

    @cached_property
    def _output_paths(self) -> dict[str, str]:
        return {output.file: output.path for output in self.record.outputs} if self.record else {}

    @cached_property
    def _output_keys(self) -> dict[str, str]:
        return dict(self.run.outputs.values_list("path", "key"))


def report_of(run: Run, record: Record, assessment: Assessment, signer: str) -> bytes:
    shown = run.attempts.filter(task_id__in=shown_tasks(assessment))

    def rows(phase: Phase) -> Iterator[ResultLine]:
        return map(ResultLine.model_validate, with_exchanges(run, result_values(shown.filter(phase=phase))))

    def excerpts(seq: int) -> list[str]:
        parts = task_media(run, [seq]).get(seq, [])[:MEDIA_OF_AN_EXAMPLE]
        return list(filter(None, (excerpt_uri(read_media(run.team_id, part["sha256"])) for part in parts)))

    return render_report(record, assessment, rows, signer, excerpts)


def public_name(run: Run) -> str:
    """For whoever is outside the team. A run that was given no name has its command line, which may hold a secret."""
    is_unnamed = run.kind == RunKind.CUSTOM and run.name == name_from_command(run.specification.command)
    return f"Custom run {run.id.hex[:8]}" if is_unnamed else run.name
