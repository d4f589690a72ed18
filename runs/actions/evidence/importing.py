"""Takes another console's bundle in as a read-only run. Its envelope is kept, and nothing is signed again."""

from contextlib import ExitStack
from tempfile import TemporaryFile

from django.core.files.storage import default_storage
from django.db import DataError, IntegrityError, transaction
from django.utils import timezone

from runs.actions.evidence.check import as_imported
from runs.actions.evidence.history import note_look
from runs.actions.evidence.loading import load_rows
from runs.actions.evidence.sealing import keep_sealed
from runs.actions.ingest.outlines import outline_runs
from runs.actions.logs import append_log
from runs.actions.outputs import store_output
from runs.actions.storage import BLOCK_BYTES, Readable
from runs.evidence.assessment import Assessment
from runs.evidence.bundle import layout
from runs.evidence.bundle.findings import Findings
from runs.evidence.bundle.layout import digest_blocks
from runs.evidence.bundle.reader import Bundle, NotABundle, open_bundle
from runs.evidence.bundle.verify import InvalidFile, verify
from runs.evidence.managed import Regrader
from runs.evidence.record import Record
from runs.models import Document, Run
from runs.protocol.vocabulary import RunKind
from runs.queries.report import report_of
from runs.queries.sealed import Sealed
from teams.access import require_role
from teams.actions.audit import record as audit
from teams.models import Membership, Role
from teams.refusals import Refused

MAX_BUNDLE_MIB = 64 * 1024
_SHOWN_PROBLEMS = 5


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
            load_rows(run, bundle, record)
            note_look(run)
            outline_runs(Run.objects.filter(pk=run.pk))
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
    keep_sealed(run, record, assessment, documents, signer)
    run.evidence.omitted = findings.omitted
    run.evidence.save(update_fields=["omitted"])
    # An export writes the tables again from these rows, so they must give back the bytes that were signed.
    sealed = Sealed(run)
    for path in (*layout.RESULTS.values(), *layout.TRACES.values(), layout.METRICS):
        if path in sealed.expected() and sealed.read(path) != sealed.subjects[path]:
            raise InvalidFile(path, "is not written in the format's canonical form")


def _keep_files(run: Run, bundle: Bundle, record: Record) -> None:
    """Storage has no transaction, so files come last and are taken back by hand."""
    with ExitStack() as undo:
        for block in bundle.blocks(layout.LOG) if layout.LOG in bundle.sizes else []:
            append_log(run.id, block)
            undo.callback(default_storage.delete, run.log_chunks.latest("offset").key)
        for entry in record.outputs:
            if entry.file in bundle.sizes:
                with bundle.open(entry.file) as file:
                    undo.callback(default_storage.delete, store_output(run.id, entry.path, file).key)
        undo.pop_all()
