from __future__ import annotations

from heldout.cli import (
    control,
    delete,
    evaluate,
    files,
    harbor,
    launch,
    look,
    merge,
    recipes,
    reproduce,
    run,
    sweeps,
    sync,
    tokens,
)
from heldout.cli.frame import Commands


def register(commands: Commands) -> None:
    for module in (
        launch,
        evaluate,
        run,
        sync,
        look,
        control,
        delete,
        files,
        harbor,
        merge,
        reproduce,
        recipes,
        sweeps,
        tokens,
    ):
        module.register(commands)
