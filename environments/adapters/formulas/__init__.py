from typing import Any

from pydantic import Field

from environments.adapters.base import Adapter, Options

NAME = "read"


class FormulaOptions(Options):
    terms: int = Field(default=2, ge=1, le=8)
    # How far a term may hold others, as a fraction or a root does.
    depth: int = Field(default=1, ge=1, le=3)


class FormulasAdapter(Adapter):
    def problem(self, name: str, settings: dict[str, Any]) -> str | None:
        return None if name == NAME else f"The only environment of this adapter is {NAME!r}."

    def media(self, name: str, settings: dict[str, Any]) -> list[str]:
        return ["image"]


ADAPTER = FormulasAdapter(
    name="formulas",
    environment="environments.adapters.formulas.adapter:Formulas",
    libraries=("matplotlib",),
    replies="answer",
    default_name=NAME,
    settings_model=FormulaOptions,
)
