from typing import Any
from uuid import UUID

from django.http import FileResponse, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_GET

from console.downloads import stored_response
from console.web.access import MemberRequest, member_required
from console.web.runs.address import changed, paged
from environments.episodes import Split
from environments.models import TaskSet
from environments.queries.task_sets import get_task_set, task_sets_of
from environments.queries.tasks import task_page
from environments.task_sets.report import Report
from environments.task_sets.stored import TASKS_FILE

PAGE_TASKS = 50


@member_required()
@require_GET
def task_sets(request: MemberRequest) -> HttpResponse:
    return render(request, "task_sets/list.html", paged(request, task_sets_of(request.member.team).defer("report")))


@member_required()
@require_GET
def task_set(request: MemberRequest, task_set_id: UUID) -> HttpResponse:
    found = get_task_set(request.member.team, task_set_id)
    has_check = "run" in found.report and found.team.runs.filter(pk=found.report["run"]).exists()
    context = {"task_set": found, "has_check": has_check, "body": f"task_sets/{found.adapter}.html"}
    return render(
        request, "task_sets/detail.html", context | (_browsing(request, found) if found.path == TASKS_FILE else {})
    )


def _browsing(request: MemberRequest, found: TaskSet) -> dict[str, Any]:
    page, shown = task_page(found, request.GET, PAGE_TASKS), request.GET.get("split")
    chips = [
        {
            "label": split.replace("_", " ").capitalize(),
            "url": changed(request, split=None if split == shown else split.value),
            "count": count,
            "active": split == shown,
        }
        for split in Split
        if (count := found.splits.get(split))
    ]
    return {
        "report": Report.model_validate(found.report),
        "tasks": page.tasks,
        "chips": chips,
        "first_url": changed(request) if request.GET.get("cursor") else None,
        "next_url": page.next_cursor and changed(request, cursor=str(page.next_cursor)),
    }


@member_required()
@require_GET
def download(request: MemberRequest, task_set_id: UUID) -> FileResponse:
    return stored_response(get_task_set(request.member.team, task_set_id))
