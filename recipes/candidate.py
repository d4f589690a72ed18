"""A checkpoint that is scored against its base, however it was trained."""

from typing import Annotated

from pydantic import BaseModel, Field

CANDIDATE_INPUT = "candidate"


class Candidate(BaseModel, extra="forbid", frozen=True):
    """An adapter or a whole model: on the hub at a commit, or else in `$HELDOUT_INPUTS/candidate`."""

    # Its id on the hub, or where its files came from.
    id: str
    revision: Annotated[str | None, Field(pattern=r"^[0-9a-f]{40}$")] = None
    # The SHA-256 of each of its files in storage, by name.
    files: dict[str, str] = {}
