"""Imports another console's bundle as a read-only run. It keeps its signature, and nothing is signed again."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from tempfile import TemporaryFile
from typing import TypeVar

from django.core.files.storage import default_storage
from django.db import DataError, IntegrityError, transaction
from django.db.models import Count
from django.utils import timezone

from runs.actions.evidence.check import as_imported
from runs.actions.evidence.history import record_look
from runs.actions.evidence.sealing import analyze_if_large, save_evidence
from runs.actions.ingest.attempts import copy_results
from runs.actions.ingest.metrics import outline_runs, store_metrics
from runs.actions.ingest.rows import bulk_copy
from runs.actions.media import keep_media
from runs.actions.outputs import store_output
from runs.actions.storage import BLOCK_BYTES, Readable, append_log
from runs.evidence.assessment import Assessment
from runs.evidence.bundle import layout
from runs.evidence.bundle.layout import digest_blocks
from runs.evidence.bundle.reader import Bundle, NotABundle, open_bundle
from runs.evidence.bundle.verify import Findings, InvalidFile, lines_of, results_in, verify
from runs.evidence.managed import Regrader
from runs.evidence.record import MetricLine, Record, TraceLine
from runs.models import Document, Run, Trace
from runs.protocol.events import Metric
from runs.protocol.vocabulary import Phase, RunKind
from runs.queries.sealed import Sealed, report_of
from teams.access import require_role
from teams.actions.audit import record as audit
from teams.models import Membership, Role
from teams.refusals import Refused

MAX_BUNDLE_MIB = 64 * 1024
_SHOWN_PROBLEMS = 5

T = TypeVar("T")


def import_bundle(member: Membership, source: Readable, regrader: Regrader) -> tuple[Run, bool]:
    """Returns the run and whether it is new: the same bundle, sent again, gives the run that it gave before."""
    require_role(member, Role.MEMBER)
    # A zip is read from its end, and a request's body only from its start.
    with TemporaryFile() as copy:
        copy.writelines(iter(lambda: source.read(BLOCK_BYTES), b""))
        try:
            with open_bundle(copy) as bundle:
                return _import(member, bundle, regrader)
        except NotABundle as error:
            raise Refused(f"This is not an evidence bundle. {error}", "bundle") from None
        except InvalidFile as error:
            raise Refused(f"The bundle cannot be imported: {error}", "bundle") from None
        except (DataError, IntegrityError, ValueError):
            cause = "It holds a repeated attempt, or a value that no console writes."
            raise Refused(f"The bundle cannot be imported. {cause}", "bundle") from None


def _import(member: Membership, bundle: Bundle, regrader: Regrader) -> tuple[Run, bool]:
    findings, assessment = verify(bundle, regrader)
    if assessment is None:
        problems = " ".join(ascii(str(problem))[1:-1][:300] for problem in findings.problems[:_SHOWN_PROBLEMS])
        raise Refused(f"The bundle is not sound, so it was not imported: {problems}", "bundle")
    record = Record.model_validate_json(bundle.document(layout.RECORD))
    key = "import:" + digest_blocks(map(bundle.document, (layout.ATTESTATION, layout.OMITTED))).sha256
    with transaction.atomic():
        run, created = Run.objects.get_or_create(
            team=member.team, idempotency_key=key, defaults=_columns(member, record)
        )
        if created:
            _load_rows(run, bundle, record)
            record_look(run)
            outline_runs(Run.objects.filter(pk=run.pk))
            _keep_media(run, bundle)
            _keep_evidence(run, bundle, record, as_imported(assessment), findings)
            audit(member, "run.import", run.id, name=run.name, signer=run.evidence.signer)
            _keep_files(run, bundle, record)
            now = timezone.now()
            Run.objects.filter(pk=run.pk).update(released_at=now, ingested_at=now, concluded_at=now)
    return run, created


def _columns(member: Membership, record: Record) -> dict[str, object]:
    facts = record.run.model_dump(exclude={"id", "kind"})
    provenance = {"imported_run": record.run.id, "imported_kind": record.run.kind}
    return facts | {"kind": RunKind.IMPORTED, "created_by": member.user, "provenance": provenance}


def _keep_evidence(run: Run, bundle: Bundle, record: Record, assessment: Assessment, findings: Findings) -> None:
    signer = findings.signer.fingerprint if findings.signer else ""
    documents = {path: bundle.document(path) for path in (*layout.DOCUMENTS, layout.ATTESTATION)}
    documents[Document.CURRENT_REPORT] = report_of(run, record, assessment, signer)
    save_evidence(run, record, assessment, documents, signer)
    run.evidence.omitted = findings.omitted
    run.evidence.save(update_fields=["omitted"])
    # An export writes the tables again from these rows, so they must give back the bytes that were signed.
    sealed = Sealed(run)
    for path in (*layout.RESULTS.values(), *layout.TRACES.values(), layout.METRICS):
        if path in sealed.expected() and sealed.read(path) != sealed.subjects[path]:
            raise InvalidFile(path, "is not written in the format's canonical form")


def _keep_media(run: Run, bundle: Bundle) -> None:
    """Before the evidence, whose report shows some."""
    paths = {sha256: path for path in bundle.sizes if (sha256 := layout.media_hash(path))}
    keep_media(run.team_id, paths, lambda sha256: bundle.document(paths[sha256]), run_id=run.id)


def _keep_files(run: Run, bundle: Bundle, record: Record) -> None:
    """Storage has no transaction, so files come last and are deleted again on failure."""
    with ExitStack() as undo:
        for block in bundle.blocks(layout.LOG) if layout.LOG in bundle.sizes else []:
            append_log(run.id, block)
            undo.callback(default_storage.delete, run.log_chunks.latest("offset").key)
        for entry in record.outputs:
            if entry.file in bundle.sizes:
                with bundle.open(entry.file) as file:
                    undo.callback(default_storage.delete, store_output(run.id, entry.path, file).key)
        undo.pop_all()


def _load_rows(run: Run, bundle: Bundle, record: Record) -> None:
    for phase in Phase:
        for results in _batches(results_in(bundle, record, phase), 1000):
            copy_results(run, results)
        _require_distinct(run, phase)
    analyze_if_large(run)
    if record.checkpoints_mixed:
        run.phase_tallies.filter(phase=Phase.EVALUATION).update(mixed=True)
    for phase in Phase:
        if (path := layout.TRACES[phase]) in bundle.sizes:
            for traces in _batches(lines_of(bundle, path, TraceLine), 50):
                _load_traces(run, phase, traces)
    for points in _batches(enumerate(lines_of(bundle, layout.METRICS, MetricLine)), 1000):
        _load_metrics(run, points)
    run.save(update_fields=["last_seq", "not_finite"])


def _batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    source = iter(items)
    return iter(lambda: list(islice(source, size)), [])


def _require_distinct(run: Run, phase: Phase) -> None:
    """Not for each batch: Postgres has no statistics on this run yet, and might read all of it each time."""
    counts = run.attempts.aggregate(rows=Count("seq"), places=Count("seq", distinct=True))
    if counts["rows"] != counts["places"]:
        raise InvalidFile(layout.RESULTS[phase], "repeats the seq of an attempt in another phase")


def _load_traces(run: Run, phase: Phase, traces: list[TraceLine]) -> None:
    attempts = run.attempts.filter(phase=phase, seq__in=[trace.seq for trace in traces])
    ids = dict(attempts.values_list("seq", "id"))
    if len(ids) != len(traces):
        raise InvalidFile(layout.TRACES[phase], "has a trace that belongs to no attempt")
    bulk_copy(Trace, [Trace(attempt_id=ids[trace.seq], content=trace.trace) for trace in traces])
    attempts.update(has_trace=True)


def _load_metrics(run: Run, points: list[tuple[int, MetricLine]]) -> None:
    # Each gets an id of its own, or two equal points would be taken for one event sent twice.
    events = [
        Metric(
            kind="metric",
            values={point.name: point.value},
            event_id=str(line),
            **point.model_dump(include={"step", "phase", "source", "wall_time"}),
        )
        for line, point in points
    ]
    store_metrics(run, events)
