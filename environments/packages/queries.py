"""Finds a team's packages."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID

from django.db.models import QuerySet
from django.http import Http404
from django.shortcuts import get_object_or_404

from environments.adapters.base import Adapter
from environments.adapters.registry import BUILT_IN, adapter_named
from environments.models import Package
from environments.packages.archive import PACKAGES_INPUT, file_name, package_in
from environments.packages.request import ARCHIVE_PATH
from runs.models import Run
from runs.protocol.spec import Input
from runs.protocol.vocabulary import Status
from runs.queries.access import get_run
from teams.models import Membership, Team


def packages_of(team: Team) -> QuerySet[Package]:
    return Package.objects.filter(team=team).order_by("-created_at")


def get_package(team: Team, package_id: UUID) -> Package:
    return get_object_or_404(packages_of(team), pk=package_id)


def find_package(team: Team, reference: str) -> Package | None:
    """By id, hash or name. Of several with one name, the newest."""
    packages = packages_of(team)
    with suppress(ValueError):
        return packages.filter(pk=UUID(reference)).first()
    return packages.filter(sha256=reference).first() or packages.filter(name=reference).first()


def package_for(team: Team, adapter: str, name: str) -> Package | None:
    """The newest that lists the environment, or else the newest that has the adapter."""
    serving = packages_of(team).filter(environments__has_key=adapter)
    return serving.filter(environments__contains={adapter: [name]}).first() or serving.first()


def adapters_served(team: Team) -> set[str]:
    return {adapter for found in packages_of(team).values_list("environments", flat=True) for adapter in found}


def environment_id(adapter: str, name: str) -> str:
    """As the catalog would have it."""
    return f"{adapter_named(adapter).project if adapter in BUILT_IN else adapter}.{name}"


def listed_ids(team: Team) -> list[str]:
    listings = packages_of(team).values_list("environments", flat=True)
    return sorted({environment_id(adapter, name) for each in listings for adapter in each for name in each[adapter]})


def listed_environment(team: Team, environment_id: str) -> tuple[str, str] | None:
    """The adapter and name that an id such as `verifiers.wordle` stands for, if a package lists that environment."""
    project, _, name = environment_id.partition(".")
    adapter = next((each for each in BUILT_IN if adapter_named(each).project == project), project)
    return (adapter, name) if packages_of(team).filter(environments__contains={adapter: [name]}).exists() else None


def how_to_install(adapter: Adapter) -> str:
    return f"`heldout environments install {adapter.package} --spending-limit 1`"


def package_inputs(team: Team, settings: Iterable[Mapping[str, Any]]) -> list[Input]:
    """Empty unless one of these environments runs in a package."""
    packages = packages_of(team).filter(sha256__in=list(filter(None, map(package_in, settings))))
    files = [each.as_stored_file().model_copy(update={"path": file_name(each.sha256)}) for each in packages]
    return [Input(name=PACKAGES_INPUT, files=files, origin="Packages")] if files else []


def get_install(member: Membership, run_id: UUID) -> Run:
    run = get_run(member, run_id)
    if not run.installs_package:
        raise Http404
    return run


def package_of(install: Run) -> Package | None:
    """Found by hash, since installing the same again makes no new package."""
    made = install.outputs.filter(path=ARCHIVE_PATH).values("sha256")
    return packages_of(install.team).filter(sha256__in=made).first() if install.status == Status.SUCCEEDED else None
