"""What is asked of an install, and what it reports. The console and the job share these."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from environments.packages.archive import PYTHON_VERSION

ARCHIVE_PATH, REPORT_PATH = "package.tar", "package.json"
# As Prime Intellect's Environments Hub names them.
HUB_ID = re.compile(r"(?P<owner>[\w-]+)/(?P<name>\w[\w.-]*)(?:@(?P<version>[\w.+]+))?", re.ASCII)
HUB_INDEX = "https://hub.primeintellect.ai/{owner}/simple/"
GIT = re.compile(r"git\+https?://\S+")
NO_PASSWORDS = "holds a password or token, which would be saved in the package. Give it as a private git URL"


def _requirement(text: str) -> str:
    text = text.strip()
    if re.search(r"://[^/\s]*@", text):
        raise ValueError(NO_PASSWORDS)
    if not (HUB_ID.fullmatch(text) or GIT.fullmatch(text)):
        try:
            Requirement(text if text.isprintable() else "")
        except InvalidRequirement:
            raise ValueError("must be like gem-llm==0.1.0, owner/name or git+https://host/repository") from None
    return text


def _index(url: str) -> str:
    if not re.fullmatch(r"https?://\S+", url):
        raise ValueError("must start with https://")
    if "@" in urlsplit(url).netloc:
        raise ValueError(NO_PASSWORDS)
    return url


class PackageSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    requirements: list[Annotated[str, Field(max_length=2000), AfterValidator(_requirement)]] = Field(
        default=[], max_length=100, description="As pip takes them, or `owner/name` on the Environments Hub."
    )
    path: str | None = Field(default=None, max_length=1000, description="Install this folder of the source.")
    python: str | None = Field(
        default=None, pattern=f"^{PYTHON_VERSION}$", description="By default, the first that the libraries accept."
    )
    indexes: list[Annotated[str, Field(max_length=2000), AfterValidator(_index)]] = Field(
        default=[], max_length=10, description="Package indexes to look in before the usual one."
    )


def on_the_hub(text: str) -> tuple[str, str] | None:
    """The requirement and the index that `owner/name` stands for."""
    if not (hub := HUB_ID.fullmatch(text)):
        return None
    version = f"=={hub['version']}" if hub["version"] not in (None, "latest") else ""
    return hub["name"] + version, HUB_INDEX.format(owner=hub["owner"])


def name_in(requirement: str) -> str:
    if hub := HUB_ID.fullmatch(requirement):
        return hub["name"]
    if GIT.fullmatch(requirement):
        place = requirement.partition("subdirectory=")[2] or urlsplit(requirement).path.partition("@")[0]
        return place.rstrip("/").rpartition("/")[2].removesuffix(".git")
    return Requirement(requirement).name


class PackageContents(BaseModel):
    python: str
    distributions: dict[str, str] = Field(description="The version of each, by name.")
    environments: dict[str, list[str]] = Field(description="For each adapter that it serves, the names that it lists.")


class PackageReport(PackageContents):
    # The distribution that the source was, if it was one.
    project: str | None = None
