"""The job that makes a package of requirements and of its working directory, and proves that it can be built."""

import json
import os
import sys
import tempfile
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

import heldout
from environments.adapters.registry import built_in_adapters
from environments.episodes import EnvironmentFailure, Survey
from environments.packages.archive import LOCK, PYTHON_FILE
from environments.packages.locking import Locked, adapters_for, is_project, lock, repack
from environments.packages.request import ARCHIVE_PATH, REPORT_PATH, PackageReport, PackageSettings
from environments.packages.store import Store
from runs.protocol.text import storable

MAX_LISTED = 2000


def make_package(settings: PackageSettings, source: Path | None, archive: Path, store: Store) -> PackageReport:
    """Raises `EnvironmentFailure` with the cause."""
    requirements, indexes = settings.requirements, settings.indexes
    folder = source and _chosen_folder(source, settings.path)
    if folder and _is_package(folder) and not requirements:
        locked = repack(folder, archive)
        return _report(locked, _survey(locked, archive, store))
    locked = lock(requirements, archive, store, folder=folder, python=settings.python, indexes=indexes)
    found = _survey(locked, archive, store)
    if more := [requirement for survey in found.values() for requirement in survey.requirements]:
        print(f"It also needs {', '.join(more)}.")
        store.remove(locked.sha256)
        locked = lock([*requirements, *more], archive, store, folder=folder, python=settings.python, indexes=indexes)
        found = _survey(locked, archive, store)
    return _report(locked, found)


def _is_package(folder: Path) -> bool:
    """A project may have files of these names too."""
    return (folder / PYTHON_FILE).is_file() and (folder / LOCK).is_file() and not is_project(folder)


def _chosen_folder(source: Path, path: str | None) -> Path:
    """An archive often holds everything in one folder."""
    listed = [each for each in source.iterdir() if each.name not in (".git", "__MACOSX", ".DS_Store")]
    roots = [source, listed[0]] if len(listed) == 1 and listed[0].is_dir() else [source]
    for folder in (root / (path or "") for root in reversed(roots)):
        if folder.is_dir() and folder.resolve().is_relative_to(source.resolve()):
            return folder
    raise EnvironmentFailure(f"The source has no folder {path}.")


def _survey(locked: Locked, archive: Path, store: Store) -> dict[str, Survey]:
    print(f"Installing {len(locked.distributions)} distributions for Python {locked.python}.")
    adapters = [adapter.name for adapter in adapters_for(locked.distributions)]
    installed = store.unpacked(archive, locked.sha256)
    printed = installed.run(["-m", "environments.packages.survey", *adapters], "Its environments could not be listed")
    try:
        found = TypeAdapter(dict[str, Survey]).validate_json(printed)
    except ValidationError:
        raise EnvironmentFailure("An adapter's survey of the package is not valid.") from None
    if not found:
        store.remove(locked.sha256)
        libraries = ", ".join(sorted({adapter.package for adapter in built_in_adapters() if adapter.package}))
        raise EnvironmentFailure(
            f"It has no adapter of its own, and none of the libraries that Heldout has one for: {libraries}. "
            "Add the one that it is written for as a further requirement (--with)."
        )
    return found


def _report(locked: Locked, found: dict[str, Survey]) -> PackageReport:
    names = {adapter: [name[:200] for name in survey.names[:MAX_LISTED]] for adapter, survey in found.items()}
    fields = {"python": locked.python, "distributions": locked.distributions, "environments": names}
    return PackageReport(**storable(fields), project=next(iter(locked.own), None))


def main() -> None:
    settings = PackageSettings(**json.loads(Path(os.environ["HELDOUT_SPEC"]).read_bytes())["install"])
    # Moved aside, so that none of the user's files, or links, can stand where an output goes.
    work = Path.cwd()
    brought, source = list(work.iterdir()), Path(tempfile.mkdtemp(dir=work))
    for path in brought:
        path.rename(source / path.name)
    try:
        report = make_package(settings, source if brought else None, work / ARCHIVE_PATH, Store())
    except EnvironmentFailure as failure:
        print(failure)
        (work / ARCHIVE_PATH).unlink(missing_ok=True)
        heldout.fail(str(failure))
        sys.exit(1)
    (work / REPORT_PATH).write_text(report.model_dump_json(indent=2), "utf-8")


if __name__ == "__main__":
    main()
