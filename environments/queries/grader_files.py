"""The only ways from a request or a recipe to an uploaded grader."""

from uuid import UUID

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404

from environments.graders.opening import GRADER_INPUT
from environments.graders.spec import GraderSpec, PythonPart
from environments.models import GraderFile
from runs.protocol.spec import Input
from teams.models import Team
from teams.refusals import Refused


def grader_files_of(team: Team) -> QuerySet[GraderFile]:
    return GraderFile.objects.filter(team=team).order_by("-created_at")


def get_grader_file(team: Team, file_id: UUID) -> GraderFile:
    return get_object_or_404(grader_files_of(team), pk=file_id)


def files_used_by(team: Team, grader: GraderSpec) -> list[GraderFile]:
    """Refuses a grader that names a file or a function that the team does not have."""
    files = {file.sha256: file for file in grader_files_of(team).filter(sha256__in=grader.files)}
    for index, part in enumerate(grader.parts):
        if not isinstance(part, PythonPart):
            continue
        if (file := files.get(part.sha256)) is None:
            message = f"{team.name} has no Python grader with the hash {part.sha256[:12]}. Upload it first."
            raise Refused(message, f"grader.parts.{index}.sha256")
        if part.function not in file.functions:
            message = f"{file.name} has no reward function {part.function}. It has {', '.join(file.functions)}."
            raise Refused(message, f"grader.parts.{index}.function")
    return [files[sha256] for sha256 in grader.files]


def grader_inputs(team: Team, grader: GraderSpec) -> list[Input]:
    """Empty unless the grader runs uploaded code."""
    files = [file.as_stored_file() for file in files_used_by(team, grader)]
    return [Input(name=GRADER_INPUT, files=files, origin="Python graders")] if files else []
