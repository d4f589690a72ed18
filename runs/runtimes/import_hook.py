"""Lets a job's own code win over Heldout's packages of the same name. It is copied into the job's Python.

Heldout lies among the worker's libraries, under names as common as `training`. Python would prefer those to a folder
without `__init__.py`, and to anything that the job appends to `sys.path`.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

INSTALLED = {"console", "environments", "recipes", "runs", "teams", "training", "workers"}
IN_A_CHECKOUT = {"benchmarks", "scripts", "tests"}


class JobCodeFinder:
    def __init__(self, heldout_root: str) -> None:
        self._heldout_root = heldout_root

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """None leaves the import to the usual finders, and so to Heldout's package."""
        if name not in INSTALLED | IN_A_CHECKOUT:
            return None
        elsewhere = [entry for entry in sys.path if os.path.realpath(entry) != self._heldout_root]
        if (spec := PathFinder.find_spec(name, elsewhere)) and _has_code(spec):
            return spec
        # `pip install -e` may add a finder of its own.
        later = sys.meta_path[sys.meta_path.index(PathFinder) + 1 :]
        return next(filter(None, (finder.find_spec(name, None) for finder in later)), None)


def _has_code(spec: ModuleSpec) -> bool:
    """Any folder passes for a namespace package, such as TensorBoard's `runs/`."""
    files = (
        name for folder in spec.submodule_search_locations or () for *_, names in os.walk(folder) for name in names
    )
    return spec.has_location or any(name.endswith(".py") for name in files)


def install(heldout_root: str) -> None:
    sys.meta_path.insert(0, JobCodeFinder(heldout_root))
