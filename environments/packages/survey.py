"""Runs in a package's sandbox: `python -m environments.packages.survey ADAPTER...` prints what they find there."""

import json
import os
import sys
from dataclasses import asdict
from importlib import metadata

from environments.adapters.registry import BUILT_IN, ENTRY_POINTS, adapter_class


def main() -> None:
    # Libraries print as they load.
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        own = sorted(metadata.entry_points(group=ENTRY_POINTS).names - set(BUILT_IN))
        json.dump({name: asdict(adapter_class(name).survey()) for name in (*sys.argv[1:], *own)}, answer)
    os._exit(0)


if __name__ == "__main__":
    main()
