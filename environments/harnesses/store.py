"""The harnesses on this host: their programs, the operator's own definitions, and what their checks found."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from environments.harnesses.definition import Harness, HarnessError, Package, read_definition, shipped_harnesses
from environments.harnesses.plan import SandboxKind
from runs.protocol.digests import digest_of
from runs.runtimes.environment import harness_folder
from runs.runtimes.folder import write_whole

# Written last, so that an install which broke off does not count.
RECEIPT = "receipt.json"
logger = logging.getLogger(__name__)


class Receipt(BaseModel):
    # As in "Node 24.9.0".
    runtime: str
    # The version of each package that was installed, by its name.
    packages: dict[str, str]


class Check(BaseModel):
    """Whether a harness solved a task, through the proxy and against a scripted policy."""

    passed: bool
    detail: str
    checked_at: datetime
    # Estimated from the length of its first request.
    prompt_tokens: int | None = None
    # Of the installation that was checked.
    digest: str


@dataclass(frozen=True)
class Installed:
    harness: Harness
    folder: Path
    receipt: Receipt

    @property
    def digest(self) -> str:
        return digest_of([self.harness.digest, self.receipt.model_dump()])

    def check_in(self, sandbox: SandboxKind) -> Check | None:
        """None if there has been none since the definition or the program last changed."""
        with suppress(OSError, ValueError):
            check = Check.model_validate_json(self._check_path(sandbox).read_bytes())
            return check if check.digest == self.digest else None
        return None

    def record(self, sandbox: SandboxKind, check: Check) -> None:
        self._check_path(sandbox).parent.mkdir(exist_ok=True)
        write_whole(self._check_path(sandbox), check.model_dump_json())

    def _check_path(self, sandbox: SandboxKind) -> Path:
        return harness_folder() / "checks" / f"{self.harness.name}.{sandbox}.json"


def definitions_folder() -> Path:
    return harness_folder() / "definitions"


def program_folder(package: Package) -> Path:
    """Harnesses that differ only in their options share one."""
    return (harness_folder() / "programs").resolve() / package.folder_name


def known_harnesses() -> dict[str, Harness]:
    known = dict(shipped_harnesses())
    for path in sorted(definitions_folder().glob("*.toml")):
        try:
            known.setdefault(path.stem, read_definition(path))
        except HarnessError as error:
            logger.warning("%s", error)
    return known


def harness_named(name: str) -> Harness:
    known = known_harnesses()
    if name not in known:
        raise HarnessError(f"There is no harness {name!r}. The harnesses are {', '.join(known)}.")
    return known[name]


def installation_of(harness: Harness) -> Installed | None:
    folder = program_folder(harness.package)
    try:
        return Installed(harness, folder, Receipt.model_validate_json((folder / RECEIPT).read_bytes()))
    except (OSError, ValueError):
        return None


def installed(name: str) -> Installed:
    if found := installation_of(harness_named(name)):
        return found
    raise HarnessError(f"The harness {name} is not installed here. Run `heldout harness install {name}`.")
