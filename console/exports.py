"""A run's evidence as downloads, for pages and the API alike."""

from collections.abc import Iterator

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, StreamingHttpResponse
from django.urls import reverse

from environments.queries.trajectories import trajectories, zipped
from recipes.actions.evidence import checked, seal_if_due
from recipes.queries.datasets import examples_of
from recipes.queries.trained import get_trained
from recipes.regrade import regrader
from recipes.usage.card import CARD_NAME, model_card
from runs.actions.evidence.export import bundle_name, export_bundle
from runs.actions.evidence.sharing import current_report, share_key
from runs.evidence.bundle.attestation import pem_of
from runs.evidence.bundle.layout import in_blocks
from runs.evidence.report import POLICY
from runs.evidence.spreadsheet import csv_blocks
from runs.models import Attempt, Run
from runs.queries.access import get_attempt
from runs.queries.result_lines import result_blocks
from runs.queries.results import result_values
from runs.queries.sealed import signing_key
from teams.models import Membership
from teams.refusals import Refused

ZIP, CSV, JSON_LINES, PEM = "application/zip", "text/csv", "application/jsonl", "application/x-pem-file"
MARKDOWN = "text/markdown"


def bundle_response(run: Run, outputs: str | None) -> StreamingHttpResponse:
    wanted = {"true": True, "1": True, "false": False, "0": False}.get((outputs or "true").lower())
    if wanted is None:
        raise Refused("outputs must be true or false.", "outputs")
    return _download(export_bundle(seal_if_due(run), regrader, outputs=wanted), ZIP, f"{bundle_name(run)}.zip")


def csv_response(run: Run, attempts: QuerySet[Attempt]) -> StreamingHttpResponse:
    return _download(csv_blocks(result_values(attempts)), f"{CSV}; charset=utf-8", f"attempts-{run.id}.csv")


def json_lines_response(run: Run, attempts: QuerySet[Attempt]) -> StreamingHttpResponse:
    return _download(result_blocks(attempts), JSON_LINES, f"attempts-{run.id}.jsonl")


def dataset_response(run: Run) -> StreamingHttpResponse:
    return _download(in_blocks(each.line() for each in examples_of(run)), JSON_LINES, f"dataset-{run.id}.jsonl")


def card_response(run: Run) -> StreamingHttpResponse:
    card = model_card(get_trained(checked(run))).encode()
    return _download(iter([card]), f"{MARKDOWN}; charset=utf-8", CARD_NAME)


def trajectory_response(run: Run, seq: int) -> StreamingHttpResponse:
    name, content = next(trajectories(run, run.attempts.filter(pk=get_attempt(run, seq).pk)))
    return _download(iter([content]), "application/json", name)


def trajectories_response(run: Run, attempts: QuerySet[Attempt]) -> StreamingHttpResponse:
    return _download(zipped(trajectories(run, attempts)), ZIP, f"trajectories-{run.id}.zip")


def report_response(run: Run) -> HttpResponse:
    """The report has a style of its own, which the pages' policy forbids. The sandbox gives it no origin."""
    headers = {
        "Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'; sandbox",
        "Content-Disposition": f'inline; filename="report-{run.id}.html"',
        "Cache-Control": "no-store",
        "Referrer-Policy": "no-referrer",
        "X-Robots-Tag": "noindex",
    }
    return HttpResponse(current_report(seal_if_due(run), regrader), headers=headers)


def public_key_response() -> HttpResponse:
    headers = {"Content-Disposition": 'attachment; filename="heldout-public-key.pem"'}
    return HttpResponse(pem_of(signing_key().public_key()), PEM, headers=headers)


def share_url(request: HttpRequest, member: Membership, run: Run) -> str | None:
    key = share_key(member, run)
    return key and request.build_absolute_uri(reverse("shared-report", args=[key]))


def _download(blocks: Iterator[bytes], media_type: str, name: str) -> StreamingHttpResponse:
    return StreamingHttpResponse(blocks, media_type, headers={"Content-Disposition": f'attachment; filename="{name}"'})
