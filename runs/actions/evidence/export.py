"""Hands out evidence as a bundle, a report or a shared link. Nothing is signed here: that happened at sealing."""

from collections.abc import Iterable, Iterator
from itertools import chain
from uuid import uuid4
from zipfile import ZIP_DEFLATED

from django.core import signing
from django.db import transaction
from django.http import Http404
from django.shortcuts import get_object_or_404
from zipstream import ZipStream

from runs.actions.evidence.check import quick_check, reassess_if_changed
from runs.actions.outputs import holds_secret
from runs.evidence.bundle import layout
from runs.evidence.bundle.layout import Digest, Hasher, document_bytes, tag_files
from runs.evidence.managed import Regrader
from runs.evidence.report import retitled
from runs.models import Document, Evidence, Run
from runs.protocol.vocabulary import Status
from runs.queries.sealed import Sealed, document_of, public_name
from runs.runtimes.masking import Masker
from teams.access import require_role
from teams.actions.audit import record
from teams.models import Membership, Role
from teams.refusals import Conflict

# These two say what the evidence shows, so they are written once everything else has been read.
_CLAIMS = (layout.COMPARISON, layout.REPORT)


def _sealed_evidence(run: Run) -> Evidence:
    if hasattr(run, "evidence"):
        return run.evidence
    if run.status == Status.LOST:
        raise Conflict("This lost run may still report more. Its evidence is sealed once it is stopped or released.")
    if run.ingested_at:
        raise Conflict("This run is large, and its evidence is still being sealed. Ask again once it has concluded.")
    raise Conflict("Evidence is sealed when a run has ended. Until then, export its attempts as CSV or JSON Lines.")


def bundle_name(run: Run) -> str:
    return f"heldout-{run.id}"


def export_bundle(run: Run, regrader: Regrader, *, outputs: bool = True) -> Iterator[bytes]:
    """Refuses before it returns, so that a refusal never cuts a download short."""
    evidence, sealed = _sealed_evidence(run), Sealed(run)
    if sealed.fault:
        reassess_if_changed(sealed, {}, regrader)
        raise Conflict(f"No bundle can be made. {evidence.comparison['detail']}")
    left_out = {} if outputs else {path: "left_out" for path in sealed.subjects if path.startswith(layout.OUTPUTS)}
    return (block for block in _Writer(sealed, evidence.omitted | left_out).stream(regrader) if block)


def places_of_secrets(run: Run, masker: Masker) -> Iterator[str]:
    """The bundle's files, other than outputs, that hold one. A job's text is masked, but a name or a prompt is not."""
    sealed = Sealed(run)
    for path in sealed.expected() if masker.longest else ():
        if not path.startswith(layout.OUTPUTS):
            text = b""
            for block in sealed.blocks(path):
                if masker.found_in(text := text[-masker.longest :] + block):
                    yield path
                    break


class _Writer:
    def __init__(self, sealed: Sealed, omitted: dict[str, str]) -> None:
        self._sealed, self._omitted = sealed, omitted
        self._zip = ZipStream(compress_type=ZIP_DEFLATED)
        self._written: dict[str, Digest] = {}

    def stream(self, regrader: Regrader) -> Iterator[bytes]:
        sealed, run = self._sealed, self._sealed.run
        found: dict[str, Digest | None] = {}
        stored = {output.path: output for output in run.outputs.all()}
        outputs = {entry.file: stored.get(entry.path) for entry in (sealed.record.outputs if sealed.record else ())}
        for path in sealed.expected():
            # A bundle is made to be handed on.
            if path not in self._omitted and (output := outputs.get(path)) and holds_secret(output):
                self._omitted[path] = "left_out"
            if path in _CLAIMS or (path in self._omitted and path == sealed.adapter_file()):
                found[path] = sealed.read(path)
            elif path not in self._omitted:
                yield from self._copy(path, found)
        reassess_if_changed(sealed, found, regrader)
        for path, content in self._claims().items():
            yield from self._payload(path, [content])
        for name, content in tag_files(self._written, document_of(run, layout.ATTESTATION), self._omitted).items():
            yield from self._file(name, content)
        yield from self._zip.footer()

    def _claims(self) -> dict[str, bytes]:
        """After damage, the signed verdict must not travel on. Verifying then names these two as changed as well."""
        run = self._sealed.run
        if not run.evidence.damage:
            return {path: document_of(run, path) for path in _CLAIMS}
        return {
            layout.COMPARISON: document_bytes(run.evidence.comparison),
            layout.REPORT: document_of(run, Document.CURRENT_REPORT),
        }

    def _copy(self, path: str, found: dict[str, Digest | None]) -> Iterator[bytes]:
        def readable() -> Iterator[bytes]:
            try:
                yield from self._sealed.blocks(path)
            except FileNotFoundError:
                found[path] = None

        blocks = readable()
        first = next(blocks, b"")
        if path not in found:
            yield from self._payload(path, chain([first], blocks))
            found.setdefault(path, self._written[path])

    def _payload(self, path: str, blocks: Iterable[bytes]) -> Iterator[bytes]:
        hasher = Hasher()
        yield from self._file(path, hasher.through(blocks))
        self._written[path] = hasher.digest()

    def _file(self, path: str, content: bytes | Iterable[bytes]) -> Iterator[bytes]:
        # Weights and media do not compress. Level 1 is quick, and too weak for a log to look like a zip bomb.
        level = 0 if path.startswith((layout.OUTPUTS, layout.MEDIA)) else 1
        self._zip.add(content, f"{bundle_name(self._sealed.run)}/{path}", compress_level=level)
        yield from self._zip.all_files()


@transaction.atomic
def share_report(member: Membership, run: Run) -> None:
    """Makes a read-only link for someone with no account. A run has one at a time, so sharing again keeps it."""
    require_role(member, Role.MEMBER)
    evidence = _sealed_evidence(run)
    if Evidence.objects.filter(pk=evidence.pk, share_id=None).update(share_id=uuid4()):
        record(member, "report.share", run.id, name=run.name)
    evidence.refresh_from_db(fields=["share_id"])


@transaction.atomic
def revoke_report(member: Membership, run: Run) -> None:
    require_role(member, Role.MEMBER)
    if Evidence.objects.filter(run=run, share_id__isnull=False).update(share_id=None):
        record(member, "report.revoke", run.id, name=run.name)


def share_key(member: Membership, run: Run) -> str | None:
    """Not for viewers, who could otherwise pass the report on."""
    share_id = run.evidence.share_id if hasattr(run, "evidence") and member.can_launch else None
    return _signer().sign(share_id.hex) if share_id else None


def shared_run(key: str) -> Run:
    try:
        return get_object_or_404(Run.objects.select_related("evidence"), evidence__share_id=_signer().unsign(key))
    except signing.BadSignature:
        raise Http404 from None


def current_report(run: Run, regrader: Regrader) -> bytes:
    """Always written by this console. The HTML in an imported bundle is a stranger's, and is never served."""
    evidence = _sealed_evidence(run)
    quick_check(run, regrader)
    try:
        return retitled(document_of(run, Document.CURRENT_REPORT), public_name(run))
    except FileNotFoundError:
        raise Conflict(f"The report is unavailable. {evidence.comparison['detail']}") from None


def _signer() -> signing.Signer:
    # Signed, so that a copy of the database alone opens no link.
    return signing.Signer(salt="heldout.shared-report", sep=".")
