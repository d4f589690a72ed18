import io
from collections.abc import Mapping
from pathlib import PurePosixPath

from environments.actions.stored_files import keep
from environments.graders.uploads import MAX_GRADER_MIB, TOO_LARGE, BadUpload, reward_file, stored_name
from environments.models import GraderFile
from runs.actions.storage import Readable
from runs.protocol.text import storable_text
from teams.models import Membership
from teams.refusals import Refused, TooLarge


def store_grader_file(
    member: Membership, name: str, source: Readable, others: Mapping[str, Readable] | None = None
) -> GraderFile:
    """One grader, from a file and the `others` that come with it. They are parsed here, and never run."""
    files, room = {}, MAX_GRADER_MIB * 2**20
    for given, readable in {name: source, **(others or {})}.items():
        content = readable.read(room + 1)
        if (room := room - len(content)) < 0:
            raise TooLarge(TOO_LARGE, "file")
        files[storable_text(PurePosixPath(given).name)[:200] or "grader.py"] = content
    try:
        file = reward_file(files)
    except BadUpload as problem:
        raise Refused(storable_text(str(problem)), "file") from None
    path = stored_name(file.content)
    fields = {"name": storable_text(file.name)[:200], "functions": file.functions}
    stored = keep(member, GraderFile, path, io.BytesIO(file.content), "grader_file.create", fields)[0]
    # An earlier version of the console may have found fewer functions in the same file.
    stored.functions = list(dict.fromkeys([*stored.functions, *file.functions]))
    stored.save(update_fields=["functions"])
    return stored
