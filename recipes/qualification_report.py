"""What a qualification job found, as it writes it to its outputs."""

from pydantic import BaseModel

QUALIFICATION_PATH = "qualification.json"


class QualificationCheck(BaseModel):
    name: str
    passed: bool
    detail: str
    # One that is not is a warning: it may fail, and the recipe still qualifies.
    blocking: bool = True

    @property
    def blocks(self) -> bool:
        return self.blocking and not self.passed


class QualificationReport(BaseModel):
    checks: list[QualificationCheck]
    # Starting Python and loading the model. Downloading it is left out, since a worker does that once.
    setup_seconds: float
    # For one held-out task in one phase.
    seconds_per_task: float
    seconds_per_step: float
    hardware: str
    # Of the files of a model that has no revision.
    model_digest: str | None = None
