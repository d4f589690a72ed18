from pydantic import Field

from environments.adapters.base import Adapter, Options


class NotebookSettings(Options):
    # Of processor time, so that a busy machine interrupts no cell.
    cell_seconds: int = Field(10, ge=1, le=120)
    output_characters: int = Field(2000, ge=100, le=100_000)


ADAPTER = Adapter(
    name="notebook",
    environment="environments.adapters.notebook.adapter:Notebook",
    judge="environment",
    default_name="tables",
    names=("tables",),
    settings_model=NotebookSettings,
    needs_sandbox=True,
)
