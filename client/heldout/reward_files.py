"""A Python grader as it is uploaded: one file, or a zip file that also holds its helpers."""

from __future__ import annotations

import ast
import io
import os
import posixpath
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path


def grader_content(main: Path, others: Sequence[Path] = ()) -> bytes:
    """`main` with `others`, and with the files around it that any of them imports."""
    waiting = [path.parent.resolve() / path.name for path in (main, *others)]
    main, found = waiting[0], {}
    while waiting:
        if (path := waiting.pop()) not in found:
            found[path] = path.read_bytes()
            imported = imported_paths(path.as_posix(), found[path], main.parent.as_posix())
            waiting += filter(Path.is_file, map(Path, imported))
    root = os.path.commonpath([path.parent for path in found])
    files = {path.relative_to(root).as_posix(): content for path, content in found.items()}
    return packed(main.relative_to(root).as_posix(), files)


def packed(main: str, files: Mapping[str, bytes]) -> bytes:
    """The same files give the same bytes, and so the same hash. The zip file's comment names the main one."""
    if len(files) == 1:
        return files[main]
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.comment = main.encode()
        for path in sorted(files):
            entry = zipfile.ZipInfo(path)
            entry.create_system, entry.external_attr = 3, 0o644 << 16
            archive.writestr(entry, files[path])
    return content.getvalue()


def imported_paths(path: str, source: bytes, top: str) -> Iterator[str]:
    """The paths that the file's imports could mean, if `top` were on Python's path."""
    try:
        nodes = ast.walk(ast.parse(source)) if path.endswith(".py") else iter(())
    except (SyntaxError, ValueError, RecursionError):
        # The console says what is wrong with it.
        return
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            level = getattr(node, "level", 0)
            for alias in node.names:
                place = posixpath.join(posixpath.dirname(path), *[".."] * (level - 1)) if level else top
                for name in f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split("."):
                    place = posixpath.normpath(posixpath.join(place, name))
                    yield from (f"{place}.py", f"{place}/__init__.py")
