"""Confines a command that has no run's folder: it sees the system and this Python, read-only, and little else."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

import heldout
from runs.runtimes import bubblewrap
from runs.runtimes.environment import CERTIFICATES, DEFAULTS, LIBRARIES, inherited
from runs.runtimes.processes import RUN_VARIABLE
from runs.runtimes.sandbox import Mount

ROOT = Path(__file__).parents[2]
PACKAGES = (ROOT / "environments", ROOT / "runs", Path(heldout.__file__).parent)
NO_SANDBOX = "No sandbox is available here. Install bubblewrap, and allow it to create user namespaces."


@cache
def is_available() -> bool:
    return bubblewrap.is_available()


def confined(
    command: Sequence[str],
    *,
    network: bool = False,
    readable: Iterable[str | Path] = (),
    writable: Iterable[str | Path] = (),
) -> list[str]:
    """Start it with `environment()`. Paths stay the same inside, and it begins in an empty /tmp of its own.

    It ends, with all that it has started, when the thread that started it does.
    """
    shown = [Mount(path, str(path)) for path in (*_python_paths(), *map(Path, readable)) if path.exists()]
    shown += [Mount(Path(path), str(path), writable=True) for path in writable]
    return bubblewrap.command(bubblewrap.options("/tmp", above=shown, network=network, init=True), command)


def environment(variables: Mapping[str, str] | None = None, *, home: str = "/tmp") -> dict[str, str]:
    """No secret and no setting of the console's. It keeps the run's id, by which the worker finds what is left."""
    programs = os.pathsep.join((str(Path(sys.executable).parent), "/usr/local/bin", os.defpath))
    places = {"PATH": programs, "HOME": home, "TMPDIR": home, "LANG": "C.UTF-8", "TZ": "UTC"}
    # Idle threads of numerical libraries would take the trainer's cores.
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    python = {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(_search_path()), "PYTHONNOUSERSITE": "1"}
    chosen = DEFAULTS | inherited(*CERTIFICATES, *LIBRARIES) | places | threads | dict(variables or {})
    return chosen | python | inherited(RUN_VARIABLE)


def _search_path() -> list[str]:
    return [path for path in dict.fromkeys(sys.path) if Path(path).is_absolute()]


def _python_paths() -> list[Path]:
    """A checkout, like the current folder, may hold the console's data. So only its packages are shown."""
    prefixes = (sys.prefix, sys.base_prefix)
    outside = [Path(path) for path in _search_path() if not any(map(Path(path).is_relative_to, prefixes))]
    return [*(path for path in outside if path not in (ROOT, Path.cwd())), *PACKAGES]
