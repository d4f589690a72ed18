import ast
import hashlib
import io
from pathlib import PurePosixPath

from django.db import transaction

from environments.actions.stored_files import delete_unused, keep
from environments.models import GraderFile
from runs.actions.storage import Readable
from runs.protocol.text import storable_text
from teams.models import Membership
from teams.refusals import Refused, TooLarge

MAX_GRADER_MIB = 1
SIGNATURE = "def reward(completions, answer, **kwargs)"


def store_grader_file(member: Membership, name: str, source: Readable) -> GraderFile:
    """The file is parsed here, and never run."""
    content = source.read(MAX_GRADER_MIB * 2**20 + 1)
    if len(content) > MAX_GRADER_MIB * 2**20:
        raise TooLarge(f"A Python grader is limited to {MAX_GRADER_MIB} MiB.", "file")
    name = storable_text(PurePosixPath(name).name)[:200] or "grader.py"
    fields = {"name": name, "functions": _reward_functions(name, content)}
    # A job finds the file by the hash that its recipe states.
    path = f"{hashlib.sha256(content).hexdigest()}.py"
    return keep(member, GraderFile, path, io.BytesIO(content), "grader_file.create", fields)[0]


@transaction.atomic
def delete_grader_file(member: Membership, file: GraderFile) -> None:
    delete_unused(member, file, "grader_file.delete")


def _reward_functions(name: str, content: bytes) -> list[str]:
    try:
        module = ast.parse(content)
    except SyntaxError as error:
        place = f", line {error.lineno}" if error.lineno else ""
        raise Refused(f"{name} is not Python in UTF-8{place}: {error.msg}.", "file") from None
    except (ValueError, RecursionError, MemoryError):
        raise Refused(f"{name} is not Python in UTF-8, or is nested too deeply.", "file") from None
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    found = [node.name for node in functions if not node.name.startswith("_") and _takes_completions(node.args)]
    if not found:
        raise Refused(f"{name} has no function that takes completions, such as {SIGNATURE}.", "file")
    return list(dict.fromkeys(found))


def _takes_completions(arguments: ast.arguments) -> bool:
    names = [argument.arg for argument in (*arguments.args, *arguments.kwonlyargs)]
    return "completions" in names or (arguments.kwarg is not None and names in ([], ["prompts"]))
