"""Checks and signs a run's evidence, once, when everything has arrived."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import attrgetter
from uuid import UUID

from django.db import connection, transaction
from django.utils import timezone

from runs.actions.evidence.check import reassess_if_changed
from runs.actions.evidence.history import lock_sealing, record_looks, record_training
from runs.actions.ingest.attempts import copy_results
from runs.actions.ingest.unstepped import check_unstepped
from runs.actions.locks import lock_run
from runs.actions.media import use_media
from runs.evidence.assessment import Assessment, assess
from runs.evidence.bundle import layout
from runs.evidence.bundle.attestation import fingerprint, sign
from runs.evidence.bundle.layout import Digest, Hasher, digest_blocks, document_bytes
from runs.evidence.managed import Regrader
from runs.evidence.record import Record, ResultLine
from runs.models import Document, Evidence, Run, Trace
from runs.protocol.media import media_in
from runs.protocol.vocabulary import UNFINISHED, Phase, RunKind
from runs.queries.access import ancestors
from runs.queries.changes import change_documents
from runs.queries.looks import earlier_looks
from runs.queries.media import media_of
from runs.queries.record import provenance_of, record_of
from runs.queries.results import TRACE_BATCH, results_of
from runs.queries.sealed import Sealed, report_of, signing_key, table_of
from runs.queries.training import leaks_of

ATTEMPTS_WORTH_ANALYSING = 20_000

_INHERITED = "Kept from the resumed run"


def seal(run_id: UUID | str, regrader: Regrader) -> None:
    """Check and sign the evidence of a run whose ingestion has ended. A second caller waits, and does nothing."""
    due = Run.objects.filter(pk=run_id, evidence=None, ingested_at__isnull=False).exclude(status__in=UNFINISHED)
    if (run := due.first()) is None:
        return
    _inherit_baseline(run)
    analyze_if_large(run)
    if run.kind != RunKind.MANAGED:
        check_unstepped(run)
    record_looks(run)
    with transaction.atomic():
        # Not the run's row, which would keep anyone from renaming or archiving it for as long as this takes.
        lock_sealing(run_id)
        if run := due.first():
            _seal(run, regrader)


def analyze_if_large(run: Run) -> None:
    """If Postgres took a large new run for a small one, it might read all its rows to find a few."""
    if run.last_seq > ATTEMPTS_WORTH_ANALYSING:
        with connection.cursor() as cursor:
            cursor.execute("ANALYZE (SKIP_LOCKED) runs_attempt (run_id, seq, phase, has_trace)")


def _seal(run: Run, regrader: Regrader) -> None:
    key = signing_key()
    hashed: dict[str, Digest] = {}
    rows = partial(_hashed_results, run, hashed)
    # Read back from its bytes, so that the console assesses exactly what a verifier will.
    record_bytes = document_bytes(_with_history(run, record_of(run)).model_dump(mode="json"))
    record = Record.model_validate_json(record_bytes)
    assessment, signer = assess(record, rows, regrader), fingerprint(key.public_key())
    documents = {
        layout.RECORD: record_bytes,
        layout.PROVENANCE: document_bytes(provenance_of(run, record)),
        layout.COMPARISON: document_bytes(assessment.comparison.model_dump(mode="json")),
        layout.REPORT: report_of(run, record, assessment, signer),
    }
    subjects = {path: digest_blocks([content]) for path, content in documents.items()} | _table_digests(run, hashed)
    subjects |= {output.file: Digest(output.sha256, output.size) for output in record.outputs}
    media = media_of(run).order_by("pk").values_list("path", "sha256", "size")[: layout.MOST_MEDIA]
    subjects |= {layout.MEDIA + name: Digest(sha256, size) for name, sha256, size in media}
    documents |= {layout.ATTESTATION: sign(subjects, key), Document.CURRENT_REPORT: documents[layout.REPORT]}
    save_evidence(run, record, assessment, documents, signer)
    _read_back(run, regrader)


def _with_history(run: Run, record: Record) -> Record:
    leaks = leaks_of(run, record_training(run, record.job))
    return record.model_copy(update={"earlier": earlier_looks(run), "leaks": leaks})


def save_evidence(run: Run, record: Record, assessment: Assessment, documents: dict[str, bytes], signer: str) -> None:
    """Call inside a transaction."""
    run.evidence = Evidence.objects.create(
        run_id=run.id,
        manifest=record.job and record.job.model_dump(mode="json"),
        signer=signer,
        comparison=assessment.comparison.model_dump(mode="json"),
        checked_at=timezone.now(),
    )
    kept = documents | change_documents(assessment.pairing)
    Document.objects.bulk_create(Document(run=run, path=path, content=data) for path, data in kept.items())


def _read_back(run: Run, regrader: Regrader) -> None:
    """Outputs were signed with the hashes that they had on arrival, so they are read again before a verdict shows."""
    sealed = Sealed(run)
    found = {path: sealed.read(path) for path in (sealed.adapter_file(), layout.LOG) if path}
    reassess_if_changed(sealed, found, regrader)


def _hashed_results(run: Run, hashed: dict[str, Digest], phase: Phase) -> Iterator[ResultLine]:
    """One reading serves the check and the signature. The file's digest is noted in `hashed` once it is read whole."""
    path, hasher = layout.RESULTS[phase], Hasher()
    for whole_lines in hasher.through(table_of(run, path)):
        yield from map(ResultLine.model_validate_json, whole_lines.splitlines())
    hashed[path] = hasher.digest()


def _table_digests(run: Run, hashed: dict[str, Digest]) -> dict[str, Digest]:
    def readable(path: str) -> Iterator[bytes]:
        with suppress(FileNotFoundError):
            yield from table_of(run, path)

    tables = (*layout.RESULTS.values(), *layout.TRACES.values(), layout.METRICS, layout.LOG)
    digests = {path: hashed.get(path) or digest_blocks(readable(path)) for path in tables}
    return {path: digest for path, digest in digests.items() if digest.size or path in layout.REQUIRED}


def _inherit_baseline(run: Run) -> None:
    """Copies the baseline attempts of the resumed run that this one did not repeat.

    A resumed program may have no untrained model left to score, and its evidence must be whole by itself.
    """
    if run.kind != RunKind.CUSTOM or run.parent_id is None:
        return
    with transaction.atomic():
        run = lock_run(run.id)
        if hasattr(run, "evidence") or run.deleted_at:
            return
        for ancestor in reversed(ancestors(run)):
            if not _is_as_sealed(ancestor):
                break
            lacking, last_seq = _lacking(run, ancestor), run.last_seq
            while results := list(islice(lacking, TRACE_BATCH)):
                _copy(run, ancestor, results)
            # Any of the results that it lost may have been of this baseline.
            run.results_lost += ancestor.results_lost if run.last_seq > last_seq else 0
        run.save(update_fields=["last_seq", "results_lost"])


def _is_as_sealed(ancestor: Run) -> bool:
    """A new signature must not vouch for damaged rows."""
    if not hasattr(ancestor, "evidence"):
        return True
    sealed, path = Sealed(ancestor), layout.RESULTS[Phase.BASELINE]
    return sealed.read(path) == sealed.subjects.get(path)


def _lacking(run: Run, ancestor: Run) -> Iterator[ResultLine]:
    same = ("environment", "task_id", "harness", "attempt")
    made = set(run.attempts.filter(phase=Phase.BASELINE).values_list(*same))
    return (row for row in results_of(ancestor, Phase.BASELINE) if attrgetter(*same)(row) not in made)


def _copy(run: Run, ancestor: Run, results: list[ResultLine]) -> None:
    places = {row.seq: seq for seq, row in enumerate(results, run.last_seq + 1)}
    for row in results:
        row.seq = places[row.seq]
        if _INHERITED not in (row.note or ""):
            row.note = f"{row.note or ''} {_INHERITED} {ancestor.id}.".lstrip()
    copy_results(run, results)
    traces = Trace.objects.filter(attempt__run=ancestor, attempt__seq__in=places)
    contents = {places[seq]: content for seq, content in traces.values_list("attempt__seq", "content")}
    traced = run.attempts.filter(seq__in=contents)
    Trace.objects.bulk_create(Trace(attempt=attempt, content=contents[attempt.seq]) for attempt in traced)
    traced.update(has_trace=True)
    use_media(run.team_id, {part["sha256"] for part in media_in(contents)}, run_id=run.id)
