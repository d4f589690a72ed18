"""Reads what a recipe says to an adapter, and names what is wrong with it."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from environments.episodes import EnvironmentFailure
from environments.graders import Grader


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(map(str, first["loc"]))
            if first["type"] == "extra_forbidden" and len(first["loc"]) == 1:
                known = ", ".join(cls.model_fields) or "none"
                raise EnvironmentFailure(f"The environment has no setting {name}. It has: {known}.") from None
            raise EnvironmentFailure(f"The environment's setting {name} is not valid. {first['msg']}.") from None


def refuse_grader(grader: Grader | None, judge: str) -> None:
    if grader is not None:
        raise EnvironmentFailure(f"{judge} judges its own episodes. Choose the grader `environment`.")
