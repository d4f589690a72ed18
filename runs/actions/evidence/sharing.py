"""A read-only link to one run's report, for someone who has no account."""

from uuid import uuid4

from django.core import signing
from django.db import transaction
from django.http import Http404
from django.shortcuts import get_object_or_404

from runs.actions.evidence.check import glance
from runs.actions.evidence.export import sealed_evidence
from runs.evidence.managed import Regrader
from runs.evidence.report import retitled
from runs.models import Document, Evidence, Run
from runs.queries.report import public_name
from runs.queries.sealed import document_of
from teams.access import require_role
from teams.actions.audit import record
from teams.models import Membership, Role
from teams.refusals import Conflict


@transaction.atomic
def share_report(member: Membership, run: Run) -> None:
    """A run has one link at a time, so sharing again keeps it."""
    require_role(member, Role.MEMBER)
    evidence = sealed_evidence(run)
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
    evidence = sealed_evidence(run)
    glance(run, regrader)
    try:
        return retitled(document_of(run, Document.CURRENT_REPORT), public_name(run))
    except FileNotFoundError:
        raise Conflict(f"The report is unavailable. {evidence.comparison['detail']}") from None


def _signer() -> signing.Signer:
    # Signed, so that a copy of the database alone opens no link.
    return signing.Signer(salt="heldout.shared-report", sep=".")
