from __future__ import annotations

from heldout.cli import control, files, launch, look, recipes, reproduce, run, sweeps, sync
from heldout.cli.frame import Commands


def register(commands: Commands) -> None:
    for module in (launch, run, sync, look, control, files, reproduce, recipes, sweeps):
        module.register(commands)
