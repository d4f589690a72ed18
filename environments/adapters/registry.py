"""Adapters by name: one for each folder here, and those that installed packages name in an entry point.

A folder's `__init__.py` declares its `ADAPTER` and imports no library, so the web process can read it.
"""

from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from environments.adapters.base import Adapter
from environments.episodes import Environment, EnvironmentFailure
from environments.packages.archive import own_settings, package_in

if TYPE_CHECKING:
    from environments.graders import Grader

ENTRY_POINTS = "heldout.environments"
FOLDER = Path(__file__).parent
BUILT_IN = tuple(sorted(path.parent.name for path in FOLDER.glob("*/__init__.py")))


def adapter_named(name: str) -> Adapter:
    """No package can replace a built-in adapter. Any other name gets the default declaration."""
    return import_module(f"{__package__}.{name}").ADAPTER if name in BUILT_IN else Adapter(name=name)


@cache
def built_in_adapters() -> list[Adapter]:
    return [adapter_named(name) for name in BUILT_IN]


def adapter_names() -> list[str]:
    """This reads packages' metadata and runs none of their code."""
    return sorted({*BUILT_IN, *metadata.entry_points(group=ENTRY_POINTS).names})


def source_problem(adapter: str, name: str, settings: dict[str, Any]) -> str | None:
    """Why a recipe cannot name this environment. No library and no third party's code runs here."""
    if adapter not in adapter_names() and not package_in(settings):
        return _no_such_adapter(adapter)
    return adapter_named(adapter).problem(name, own_settings(settings))


def adapter_class(adapter: str) -> Any:
    """Outside the host process, call this only for one of `BUILT_IN`."""
    if adapter in BUILT_IN:
        return resolve_name(adapter_named(adapter).environment)
    for entry_point in metadata.entry_points(group=ENTRY_POINTS, name=adapter):
        return entry_point.load()
    raise EnvironmentFailure(_no_such_adapter(adapter))


def open_environment(adapter: str, name: str, settings: dict[str, Any], grader: "Grader | None") -> Environment:
    """In this process. A job uses `HostedEnvironment`."""
    for library in adapter_named(adapter).libraries:
        try:
            metadata.version(library)
        except metadata.PackageNotFoundError:
            advice = f"Install the `{adapter}` extra: `make install EXTRAS={adapter}`."
            raise EnvironmentFailure(f"This worker lacks {library}. {advice}") from None
    return adapter_class(adapter)(name, settings, grader)


def _no_such_adapter(adapter: str) -> str:
    return f"No adapter is named {adapter!r}. These are installed: {', '.join(adapter_names())}."
