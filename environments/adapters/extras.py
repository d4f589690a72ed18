"""The adapters whose libraries are heavy. Nothing is imported to find out whether they are installed."""

from importlib import metadata

from environments.episodes import EnvironmentFailure

# Each comes with the extra that has its adapter's name.
ADAPTER_LIBRARIES = {"textarena": "textarena", "miniwob": "miniwob"}


def require_extra(adapter: str, *others: str) -> None:
    for library in (ADAPTER_LIBRARIES[adapter], *others):
        try:
            metadata.version(library)
        except metadata.PackageNotFoundError:
            advice = f"Install the `{adapter}` extra: `make install EXTRAS={adapter}`."
            raise EnvironmentFailure(f"This worker lacks {library}. {advice}") from None
