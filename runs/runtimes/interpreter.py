"""A job's own `python`: it has the worker's libraries, and what the job installs stays out of the worker's."""

import os
import shlex
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from runs.runtimes import import_hook
from runs.runtimes.folder import RunFolder

_HEAD_BYTES = 1024


def place_python(folder: RunFolder) -> None:
    """A virtual environment over the worker's. It names none of its own paths, which differ in a sandbox."""
    programs, root = folder.programs, folder.programs.parent
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(root)}))
    packages.mkdir(parents=True)
    programs.mkdir()
    (root / "pyvenv.cfg").write_text(f"home = {sys.base_prefix}/bin\ninclude-system-site-packages = false\n")
    layers = (f"import site; site.addsitedir({path!a})\n" for path in site.getsitepackages())
    shutil.copy(import_hook.__file__, packages / "_heldout_import_hook.py")
    hook = f"import _heldout_import_hook as hook; hook.install({str(Path(__file__).resolve().parents[2])!a})\n"
    (packages / "worker.pth").write_text("".join([*layers, hook]))
    for name in ("python", "python3", f"python3.{sys.version_info.minor}"):
        (programs / name).symlink_to(sys.executable)
    _wrap_scripts(programs)


def _wrap_scripts(programs: Path) -> None:
    """The first line of `pip` or `torchrun` names the worker's interpreter, so each is run through the job's."""
    theirs, launcher = Path(sys.executable).parent, programs / ".launcher"
    launcher.write_text(f'#!/bin/sh\nexec "${{0%/*}}/python" {shlex.quote(str(theirs))}/"${{0##*/}}" "$@"\n')
    launcher.chmod(0o755)
    for name in _python_scripts(theirs):
        (programs / name).symlink_to(launcher.name)


def _python_scripts(programs: Path) -> Iterator[str]:
    for path in programs.iterdir():
        with suppress(OSError), path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
            if head.startswith(b"#!") and os.fsencode(programs / "python") in head:
                yield path.name
