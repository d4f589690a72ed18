"""A team's packages, and installing one."""

from typing import Any
from uuid import UUID

from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import render
from django.views.decorators.http import require_GET, require_http_methods

from console.downloads import stored_response
from console.web.access import MemberRequest, member_required, render_live
from console.web.fields import ProseField, text_field
from console.web.launching import Body
from console.web.query_string import paged
from console.web.runs.layout import can_change
from console.web.sources import SourceForm, archive_field, source_page
from environments.adapters.registry import adapter_named
from environments.catalog import find_entry
from environments.models import Package
from environments.packages.queries import environment_id, get_install, get_package, package_of, packages_of
from recipes.actions.conclude import seal_if_due
from recipes.actions.packages import install_package
from runs.queries.workers import waiting_for
from teams.models import Role


class InstallForm(SourceForm):
    needs_source = False

    requirements = ProseField(
        "Requirements", "One on each line, as pip takes them, or owner/name on the Environments Hub.", rows=3
    )
    upload = archive_field("A zip or tar of a Python project or of plain files, or another console's package.")
    git_url = text_field("Or a git URL", "https://host/team/environments.git", max_length=2000)
    path = text_field("Folder", help_text="Install only this folder of it.", max_length=1000)
    python = text_field("Python", "3.12", "By default, the first that the libraries accept.")
    indexes = text_field("Further package index", "https://host/simple/", max_length=2000)

    def body(self) -> Body:
        lists = {
            "requirements": list(filter(None, map(str.strip, self.cleaned_data["requirements"].splitlines()))),
            "indexes": self.cleaned_data["indexes"].split(),
        }
        return super().body() | lists | self.values("python")


@require_GET
@member_required()
def packages(request: MemberRequest) -> HttpResponse:
    return render(request, "packages/list.html", paged(request, packages_of(request.member.team)))


@require_http_methods(["GET", "POST"])
@member_required(Role.MEMBER)
def new_package(request: MemberRequest) -> HttpResponse:
    asked = request.GET.get("requirement")
    return source_page(
        request, InstallForm, "packages/new.html", install_package, "package-install", requirements=asked
    )


@require_GET
@member_required()
def install(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = seal_if_due(get_install(request.member, run_id))
    context = {"run": run, "live": can_change(run), "waiting_for": waiting_for(run), "package": package_of(run)}
    return render_live(request, "packages/install.html", context)


@require_GET
@member_required()
def package(request: MemberRequest, package_id: UUID) -> HttpResponse:
    found = get_package(request.member.team, package_id)
    context = {"package": found, "adapters": _adapters(found), "distributions": sorted(found.distributions.items())}
    return render(request, "packages/package.html", context)


@require_GET
@member_required()
def download(request: MemberRequest, package_id: UUID) -> HttpResponseBase:
    return stored_response(get_package(request.member.team, package_id))


def _adapters(found: Package) -> list[dict[str, Any]]:
    """Each environment with whether a newer package lists it too, which is then the one that its name stands for."""
    newer = packages_of(found.team).filter(created_at__gt=found.created_at).values_list("environments", flat=True)
    replaced = {(adapter, name) for listed in newer for adapter, names in listed.items() for name in names}
    rows = []
    for adapter, names in found.environments.items():
        listed = [(name, environment_id(adapter, name), (adapter, name) in replaced) for name in names]
        rows.append({"name": adapter, "entry": find_entry(adapter_named(adapter).project), "environments": listed})
    return rows
