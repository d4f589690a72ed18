"""File responses for the pages and the API.

They carry what a job or a user wrote, so a browser must save or show them, and never run them.
"""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from posixpath import basename, normpath

from django.core.files.storage import default_storage
from django.db.models import QuerySet
from django.http import FileResponse, HttpRequest, HttpResponse, JsonResponse, StreamingHttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import get_object_or_404
from django.urls import reverse
from django.utils.text import slugify
from zipstream import ZipStream

from environments.models import GraderFile, Package, TaskSet
from environments.queries import open_stored, trajectories, zipped
from recipes.actions.conclude import checked, seal_if_due
from recipes.building.choices import Format, recipe_text
from recipes.definition import Recipe
from recipes.models import Draft
from recipes.queries.datasets import examples_of, with_files
from recipes.queries.drafts import exported, title_of
from recipes.queries.trained import checkpoints_of, get_trained, outputs_in, trained_by
from recipes.regrade import regrader
from recipes.usage import CARD_NAME, model_card
from runs.actions.evidence.export import bundle_name, current_report, export_bundle, share_key
from runs.actions.outputs import require_readable
from runs.actions.storage import BLOCK_BYTES
from runs.evidence.bundle.attestation import pem_of
from runs.evidence.bundle.layout import in_blocks, output_files, table_blocks
from runs.evidence.report import POLICY
from runs.models import Attempt, Media, MediaUse, Output, Run
from runs.queries.access import get_attempt
from runs.queries.logs import read_log, require_log
from runs.queries.results import csv_blocks, result_values
from runs.queries.sealed import signing_key
from runs.queries.texts import with_exchanges, with_transcript
from teams.models import Membership
from teams.refusals import Conflict, Refused

ZIP, CSV, JSON_LINES, PEM = "application/zip", "text/csv", "application/jsonl", "application/x-pem-file"
MARKDOWN = "text/markdown"
_RANGE = re.compile(r"bytes=(?:([0-9]{1,19})-([0-9]{0,19})|-([0-9]{1,19}))")


def output_response(member: Membership, output: Output) -> FileResponse:
    require_readable(member, output)
    try:
        stored = default_storage.open(output.key)
    except FileNotFoundError:
        raise _lost(output) from None
    name = "".join(each if each.isprintable() else "_" for each in output.path.rpartition("/")[2])
    response = FileResponse(stored, as_attachment=True, filename=name, content_type="application/octet-stream")
    response["ETag"] = f'"{output.sha256}"'
    return response


def byte_range(header: str, size: int) -> tuple[int, int] | None:
    """The start and end of one range, which may be empty. None if the header asks for no such thing."""
    if not (asked := _RANGE.fullmatch(header)):
        return None
    first, last, tail = asked.groups()
    return max(size - int(tail), 0) if tail else int(first), min(int(last) + 1, size) if last else size


def media_response(member: Membership, sha256: str, asked: str) -> HttpResponse:
    """Its type was read from its bytes when it was stored. A browser seeks in audio only where ranges are answered."""
    file = get_object_or_404(Media, team=member.team, sha256=sha256)
    start, end = part if (part := byte_range(asked, file.size)) else (0, file.size)
    if start >= end:
        return HttpResponse(status=416, headers={"Content-Range": f"bytes */{file.size}"})
    try:
        with default_storage.open(file.key) as stored:
            stored.seek(start)
            response = HttpResponse(stored.read(end - start), file.media_type, 206 if part else 200)
    except FileNotFoundError:
        raise _lost(file) from None
    if part:
        response["Content-Range"] = f"bytes {start}-{end - 1}/{file.size}"
    response["Accept-Ranges"], response["Cache-Control"] = "bytes", "private, max-age=3600"
    response["Content-Disposition"] = f'inline; filename="{file.path}"'
    return response


def log_response(run: Run, start: int = 0, end: int | None = None) -> StreamingHttpResponse:
    require_log(run)
    end = run.log_size if end is None else end
    response = _download(read_log(run, start, end), "text/plain; charset=utf-8", f"{run.id}.log")
    response["Content-Length"] = end - start
    return response


def recipe_response(recipe: Recipe, asked: str | None) -> HttpResponse:
    if asked not in (None, "toml", "json"):
        raise Refused("format must be toml or json.", "format")
    kind: Format = "json" if asked == "json" else "toml"
    headers = _attachment(f"{recipe.id}.{kind}")
    return HttpResponse(recipe_text(recipe, kind), content_type=f"application/{kind}", headers=headers)


def draft_response(draft: Draft) -> JsonResponse:
    headers = _attachment(f"{slugify(title_of(draft))[:60] or 'draft'}.json")
    return JsonResponse(exported(draft), headers=headers, json_dumps_params={"indent": 2, "ensure_ascii": False})


def stored_response(row: TaskSet | GraderFile | Package) -> HttpResponseBase:
    suffix = PurePosixPath(row.path).suffix
    name = f"{slugify(row.name.removesuffix(suffix).removesuffix('.py'))[:60] or row.sha256[:12]}{suffix}"
    if isinstance(row, TaskSet) and row.media:
        return _download(_with_media(row), ZIP, f"{name.removesuffix(suffix)}.zip")
    return FileResponse(open_stored(row), as_attachment=True, filename=name, content_type="application/octet-stream")


def _with_media(task_set: TaskSet) -> Iterator[bytes]:
    archive, named = ZipStream(), MediaUse.objects.filter(owner=task_set.id).values("sha256")
    archive.add(_stored_blocks(task_set.key), task_set.path)
    for file in Media.objects.filter(team=task_set.team_id, sha256__in=named).order_by("sha256"):
        archive.add(_stored_blocks(file.key), f"media/{file.path}")
    return iter(archive)


def bundle_response(run: Run, outputs: str | None) -> StreamingHttpResponse:
    wanted = _is_true("outputs", outputs or "true")
    return _download(export_bundle(seal_if_due(run), regrader, outputs=wanted), ZIP, f"{bundle_name(run)}.zip")


def csv_response(run: Run, attempts: QuerySet[Attempt], transcripts: str | None) -> StreamingHttpResponse:
    traces = _is_true("transcripts", transcripts or "false")
    rows = result_values(attempts, traces=traces)
    if run.attempts.filter(has_trace=True).exists():
        rows = with_exchanges(run, rows)
    blocks = csv_blocks(map(with_transcript, rows), "transcript") if traces else csv_blocks(rows)
    return _download(blocks, f"{CSV}; charset=utf-8", f"attempts-{run.id}.csv")


def json_lines_response(run: Run, attempts: QuerySet[Attempt], transcripts: str | None) -> StreamingHttpResponse:
    rows = result_values(attempts, traces=_is_true("transcripts", transcripts or "false"))
    return _download(table_blocks(rows), JSON_LINES, f"attempts-{run.id}.jsonl")


def _is_true(name: str, text: str) -> bool:
    if text.lower() not in ("true", "1", "false", "0"):
        raise Refused(f"{name} must be true or false.", name)
    return text.lower() in ("true", "1")


def dataset_response(run: Run) -> StreamingHttpResponse:
    return _download(
        in_blocks(each.line() for each in with_files(run, examples_of(run))), JSON_LINES, f"dataset-{run.id}.jsonl"
    )


def card_response(run: Run) -> StreamingHttpResponse:
    card = model_card(get_trained(checked(run))).encode()
    return _download(iter([card]), f"{MARKDOWN}; charset=utf-8", CARD_NAME)


def checkpoint_response(member: Membership, run: Run, folder: str | None) -> StreamingHttpResponse:
    """By default the trained adapter, which comes with its card, or else the first checkpoint."""
    trained = trained_by(checked(run))
    folders = [*([trained.folder] if trained else []), *(checkpoint.path for checkpoint in checkpoints_of(run))]
    folder = normpath(folder or next(iter(folders), "."))
    if folder not in map(normpath, folders):
        raise Conflict(f"{run.name} has no checkpoint in that folder. `heldout pull` fetches its outputs.", "path")
    outputs = outputs_in(run, folder)
    for output in outputs.values():
        require_readable(member, output)
        if not default_storage.exists(output.key):
            raise _lost(output)
    archive, name = ZipStream(sized=True), f"{slugify(basename(folder))[:60] or 'model'}-{str(run.id)[:8]}"
    for path, file in output_files(list(outputs)).items():
        archive.add(_stored_blocks(outputs[path].key), f"{name}/{basename(file)}", size=outputs[path].size)
    if trained and folder == trained.folder and CARD_NAME not in outputs:
        archive.add(model_card(trained).encode(), f"{name}/{CARD_NAME}")
    response = _download(iter(archive), ZIP, f"{name}.zip")
    response["Content-Length"] = len(archive)
    return response


def _stored_blocks(key: str) -> Iterator[bytes]:
    with default_storage.open(key) as stored:
        yield from iter(lambda: stored.read(BLOCK_BYTES), b"")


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
    return HttpResponse(pem_of(signing_key().public_key()), PEM, headers=_attachment("heldout-public-key.pem"))


def share_url(request: HttpRequest, member: Membership, run: Run) -> str | None:
    key = share_key(member, run)
    return key and request.build_absolute_uri(reverse("shared-report", args=[key]))


def _download(blocks: Iterator[bytes], media_type: str, name: str) -> StreamingHttpResponse:
    return StreamingHttpResponse(blocks, media_type, headers=_attachment(name))


def _attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"'}


def _lost(output: Output | Media) -> Conflict:
    return Conflict(f"{output.path} was stored, but the storage no longer has it.")
