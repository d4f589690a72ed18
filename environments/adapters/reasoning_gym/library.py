"""Loads one family of Reasoning Gym. Only the host process and the catalog's generators call this."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from dataclasses import MISSING, fields
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

from environments.adapters.offensive_words import is_offensive
from environments.episodes import EnvironmentFailure

PACKAGE = "reasoning_gym"
# The adapter sets these.
NOT_SETTINGS = ("seed", "size")

_NAME = re.compile(r'^DATASET_NAME = "(\w+)"', re.MULTILINE)


@cache
def family_modules() -> dict[str, str]:
    """By family. `composite` is not among them: it mixes families, which would get past what is known of each."""
    root = Path(_without_running(PACKAGE).__path__[0])
    named = ((path, _NAME.search(path.read_text("utf-8"))) for path in sorted(root.glob("*/**/*.py")))
    return {found[1]: ".".join(path.relative_to(root.parent).with_suffix("").parts) for path, found in named if found}


def load_family(name: str) -> Any:
    """Returns the library's `factory`, with this family registered."""
    module = family_modules().get(name)
    if module is None:
        raise EnvironmentFailure(f"Reasoning Gym has no family named {name!r}.")
    # Its modules import each other in a circle, which opens only here.
    importlib.import_module(f"{PACKAGE}.coaching")
    _without_running(".".join(module.split(".")[:2]))
    importlib.import_module(module)
    return importlib.import_module(f"{PACKAGE}.factory")


def default_settings(name: str) -> dict[str, Any]:
    known = [field for field in fields(load_family(name).DATASETS[name][1]) if field.name not in NOT_SETTINGS]
    return {each.name: each.default if each.default_factory is MISSING else each.default_factory() for each in known}


def dataset_maker(name: str, settings: dict[str, Any]) -> Callable[[int, int], Any]:
    """Makes the family's dataset for a seed and a size."""
    factory, defaults = load_family(name), default_settings(name)
    if unknown := sorted(settings.keys() - defaults.keys()):
        raise EnvironmentFailure(f"{name} has no setting {unknown[0]!r}. It has: {', '.join(defaults) or 'none'}.")

    def make(seed: int, size: int) -> Any:
        try:
            given = {key: _like(defaults[key], value) for key, value in settings.items()}
            dataset = factory.create_dataset(name, seed=seed, size=size, **given)
        except (AssertionError, TypeError, ValueError) as error:
            raise EnvironmentFailure(f"{name} refuses its settings: {error}") from None
        if name == "group_anagrams":
            # A task may have hundreds of words, so passing over whole tasks could leave none.
            dataset.anagrams = [words for words in dataset.anagrams if not is_offensive(" ".join(words))]
        return dataset

    return make


def _like(default: Any, value: Any) -> Any:
    """JSON and TOML have neither tuples nor enumerations."""
    if isinstance(default, list | tuple) and isinstance(value, list):
        return type(default)(_like(default[0] if default else None, item) for item in value)
    return type(default)(value) if isinstance(default, Enum) else value


def _without_running(package: str) -> Any:
    """The packages' own `__init__` import every family, and with them SymPy and Matplotlib, which takes seconds."""
    if package not in sys.modules:
        spec = importlib.util.find_spec(package)
        if spec is None:
            raise EnvironmentFailure("Reasoning Gym is not installed. It comes with the extra `train`.")
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return sys.modules[package]
