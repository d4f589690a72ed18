"""Gives a new virtual environment some of the tests' own libraries, much faster than installing them again."""

import csv
import os
import shutil
import sys
import tomllib
from importlib import metadata
from importlib.util import cache_from_source
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.commands import ROOT

NEVER_LOADED = (".h", ".hpp", ".cuh")


def link_declared_libraries(environment, extras):
    """Only those that pyproject.toml leads to, so that a library which it fails to declare is missing."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + [line for extra in extras for line in project["optional-dependencies"][extra]]
    files = (file for library in _closure(declared) for file in _files(library) if os.access(file, os.F_OK))
    targets = {file: str(environment) + file.removeprefix(sys.prefix) for file in files}
    for folder in {target.rpartition("/")[0] for target in targets.values()}:
        Path(folder).mkdir(parents=True, exist_ok=True)
    for file, target in targets.items():
        _link(file, target)


def _closure(declared):
    libraries, seen, waiting = {}, set(), [(line, "") for line in declared]
    while waiting:
        line, asked = waiting.pop()
        requirement = Requirement(line)
        if requirement.marker and not requirement.marker.evaluate({"extra": asked}):
            continue
        for extra in ("", *requirement.extras):
            if (requirement.name, extra) not in seen:
                seen.add((requirement.name, extra))
                library = metadata.distribution(requirement.name)
                libraries[library.name] = library
                waiting += [(line, extra) for line in library.requires or ()]
    return libraries.values()


def _files(library):
    packages = library.locate_file("")
    for name, *_ in csv.reader(library.read_text("RECORD").splitlines()):
        file = os.path.normpath(f"{packages}/{name}")
        if not (name.endswith(NEVER_LOADED) or (name.startswith("..") and _is_script(file))):
            yield file
        if name.endswith(".py"):
            yield cache_from_source(file)


def _is_script(file):
    """A library's script names the tests' own interpreter, which has every library."""
    if not Path(file).is_file():
        return False
    with Path(file).open("rb") as content:
        return content.read(2) == b"#!"


def _link(file, target):
    """Not a symbolic link, which would lead out of a sandbox."""
    try:
        os.link(file, target)
    except OSError:
        shutil.copy2(file, target)
