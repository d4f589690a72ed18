"""Responses that carry what a job or a user wrote. A browser must save or show them as text, and never run them."""

from pathlib import PurePosixPath

from django.core.files.storage import default_storage
from django.http import FileResponse, HttpResponse, JsonResponse, StreamingHttpResponse
from django.utils.text import slugify

from environments.models import GraderFile, TaskSet
from environments.queries.tasks import open_stored
from recipes.building.files import Format, recipe_text
from recipes.definition import Recipe
from recipes.models import Draft
from recipes.queries.drafts import exported, title_of
from runs.actions.outputs import require_readable
from runs.models import Output, Run
from runs.queries.logs import read_log, require_log
from teams.models import Membership
from teams.refusals import Conflict, Refused


def output_response(member: Membership, output: Output) -> FileResponse:
    require_readable(member, output)
    try:
        stored = default_storage.open(output.key)
    except FileNotFoundError:
        raise Conflict(f"{output.path} was stored, but the storage no longer has it.") from None
    name = "".join(each if each.isprintable() else "_" for each in output.path.rpartition("/")[2])
    response = FileResponse(stored, as_attachment=True, filename=name, content_type="application/octet-stream")
    response["ETag"] = f'"{output.sha256}"'
    return response


def log_response(run: Run, start: int = 0, end: int | None = None) -> StreamingHttpResponse:
    require_log(run)
    end = run.log_size if end is None else end
    headers = {
        "Content-Disposition": f'attachment; filename="{run.id}.log"',
        "Content-Length": str(end - start),
        "Content-Type": "text/plain; charset=utf-8",
    }
    return StreamingHttpResponse(read_log(run, start, end), headers=headers)


def recipe_response(recipe: Recipe, asked: str | None) -> HttpResponse:
    if asked not in (None, "toml", "json"):
        raise Refused("format must be toml or json.", "format")
    kind: Format = "json" if asked == "json" else "toml"
    headers = {"Content-Disposition": f'attachment; filename="{recipe.id}.{kind}"'}
    return HttpResponse(recipe_text(recipe, kind), content_type=f"application/{kind}", headers=headers)


def draft_response(draft: Draft) -> JsonResponse:
    headers = {"Content-Disposition": f'attachment; filename="{slugify(title_of(draft))[:60] or "draft"}.json"'}
    return JsonResponse(exported(draft), headers=headers, json_dumps_params={"indent": 2, "ensure_ascii": False})


def stored_response(row: TaskSet | GraderFile) -> FileResponse:
    suffix = PurePosixPath(row.path).suffix
    name = f"{slugify(row.name.removesuffix(suffix).removesuffix('.py'))[:60] or row.sha256[:12]}{suffix}"
    return FileResponse(open_stored(row), as_attachment=True, filename=name, content_type="application/octet-stream")
