"""Reads uploaded reward files, and finds the reward functions in them. Nothing is run."""

import ast
import hashlib
import io
import posixpath
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from heldout.files import imported_paths, packed

MAX_GRADER_MIB = 1
MAX_FILES = 200
ZIP_START = b"PK\x03\x04"
SIGNATURES = "def reward(completions, answer, **kwargs), or verl's compute_score(data_source, solution_str, ...)"
TOO_LARGE = f"A Python grader is limited to {MAX_GRADER_MIB} MiB and {MAX_FILES} files, with its helpers."
_REPLIES = {"completions", "completion_ids", "solution_str", "solution_strs"}
# For what is made or imported from elsewhere, the name is all that there is to go by.
_LIKE_A_REWARD = re.compile(r"reward|score|penalty|punish", re.IGNORECASE)
_LIKE_A_FACTORY = re.compile(r"[A-Z]|(get|make|create|build)_")

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class BadUpload(Exception):
    """The message is a sentence for the user."""


@dataclass(frozen=True)
class RewardFile:
    name: str
    functions: list[str]
    # One Python file, or a zip file.
    content: bytes


def stored_name(content: bytes) -> str:
    """A job finds the file by the hash that its recipe states."""
    return hashlib.sha256(content).hexdigest() + (".zip" if content.startswith(ZIP_START) else ".py")


def reward_file(uploaded: Mapping[str, bytes]) -> RewardFile:
    """From Python files, the data files that they read, and zip files of both."""
    files: dict[str, bytes] = {}
    main = None
    for name, content in uploaded.items():
        if content.startswith(ZIP_START):
            main = _unpack(name, content, files)
        else:
            files[name] = content
    if len(files) > MAX_FILES or sum(map(len, files.values())) > MAX_GRADER_MIB * 2**20:
        raise BadUpload(TOO_LARGE)
    sources = {path: content for path, content in files.items() if path.endswith(".py") or len(files) == 1}
    functions = {path: reward_functions(path, content) for path, content in sources.items()}
    if not functions.get(main or ""):
        main = _main_file(sources, functions)
    if not main or not functions[main]:
        found = f"{main or 'The upload'} has no function that takes completions, such as {SIGNATURES}."
        advice = "Upload a helper together with the file that imports it. Call a factory, as in brief = make(200)."
        raise BadUpload(f"{found} {advice}")
    return RewardFile(posixpath.basename(main), functions[main], packed(main, files))


def _unpack(name: str, content: bytes, files: dict[str, bytes]) -> str:
    """Adds its files to `files`, and returns its comment."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for entry in archive.infolist():
                path = PurePosixPath(entry.filename.replace("\\", "/"))
                if path.is_absolute() or ".." in path.parts:
                    raise BadUpload(f"{name} holds {entry.filename!r:.100}, which is outside its folder.")
                if entry.is_dir() or any(part.startswith((".", "__MACOSX", "__pycache__")) for part in path.parts):
                    continue
                if len(files) >= MAX_FILES or entry.file_size + sum(map(len, files.values())) > MAX_GRADER_MIB * 2**20:
                    raise BadUpload(TOO_LARGE)
                with archive.open(entry) as file:
                    files[str(path)] = file.read(entry.file_size)
            return archive.comment.decode(errors="replace")
    except (zipfile.BadZipFile, zlib.error, RuntimeError, ValueError, EOFError, OSError):
        raise BadUpload(f"{name} is a zip file that is damaged or encrypted.") from None


def _main_file(sources: Mapping[str, bytes], functions: Mapping[str, list[str]]) -> str | None:
    """The one with reward functions that no other imports."""
    if len(sources) == 1:
        return next(iter(sources))
    imported = {
        other
        for path, content in sources.items()
        for top in ("", posixpath.dirname(path))
        for other in imported_paths(path, content, top)
        if other != path
    }
    mains = [path for path in sources if functions[path] and path not in imported]
    if len(mains) > 1:
        advice = "Upload one at a time, with the helpers that it imports."
        raise BadUpload(f"{mains[0]} and {mains[1]} both have reward functions. {advice}")
    return mains[0] if mains else None


def reward_functions(name: str, content: bytes) -> list[str]:
    """Those that the file defines, makes with a factory, or imports and never calls."""
    try:
        module = ast.parse(content)
    except SyntaxError as error:
        place = f", line {error.lineno}" if error.lineno else ""
        raise BadUpload(f"{name} is not Python in UTF-8{place}: {error.msg}.") from None
    except (ValueError, RecursionError, MemoryError):
        raise BadUpload(f"{name} is not Python in UTF-8, or is nested too deeply.") from None
    found: dict[str, None] = {}
    factories: set[str] = set()
    imported = []
    for node in _top_level(module.body):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() if _scores_replies(node):
                found[node.name] = None
            case ast.FunctionDef() | ast.ClassDef():
                if any(isinstance(inner, Definition) and _scores_replies(inner) for inner in ast.walk(node)):
                    factories.add(node.name)
            case ast.Assign([ast.Name(target)], value) | ast.AnnAssign(ast.Name(target), _, ast.expr() as value):
                if _makes_a_reward(target, value, factories, found):
                    found[target] = None
            case ast.ImportFrom() if node.level or str(node.module).partition(".")[0] not in sys.stdlib_module_names:
                imported += [alias.asname or alias.name for alias in node.names]
    called = {getattr(node.func, "id", "") for node in ast.walk(module) if isinstance(node, ast.Call)}
    exported = [each for each in imported if _LIKE_A_REWARD.search(each) and not _LIKE_A_FACTORY.match(each)]
    found |= dict.fromkeys(each for each in exported if each not in called)
    return [each for each in found if not each.startswith("_")]


def _top_level(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    waiting = statements[::-1]
    while waiting:
        node = waiting.pop()
        if not isinstance(node, ast.If | ast.Try):
            yield node
        elif not (isinstance(node, ast.If) and "__name__" in {getattr(each, "id", "") for each in ast.walk(node.test)}):
            waiting += (node.body + node.orelse)[::-1]


def _scores_replies(function: Definition) -> bool:
    names = [argument.arg for argument in (*function.args.args, *function.args.kwonlyargs)]
    name = getattr(function, "name", "")
    if "solution_str" in names and not {"ground_truth", "extra_info"} & set(names) and not function.args.kwarg:
        # verl's files have helpers such as extract_solution(solution_str).
        return name.startswith("compute_score")
    if _REPLIES & set(names) or (name.startswith("compute_score") and "ground_truth" in names[1:]):
        return True
    return function.args.kwarg is not None and names in ([], ["prompts"])


def _makes_a_reward(target: str, value: ast.expr, factories: set[str], found: Mapping[str, None]) -> bool:
    if isinstance(value, ast.Lambda):
        return _scores_replies(value)
    if not isinstance(value, ast.Call | ast.Name | ast.Attribute):
        return False
    source = value.func if isinstance(value, ast.Call) else value
    names = [getattr(each, "id", getattr(each, "attr", "")) for each in ast.walk(source)]
    # Such as partial(reward, limit=3).
    wrapped = [getattr(each, "id", "") for each in getattr(value, "args", ())]
    if any(each in found for each in names + wrapped) or factories.intersection(names):
        return True
    return not target.isupper() and any(map(_LIKE_A_REWARD.search, [target, *names, *wrapped]))
