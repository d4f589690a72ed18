"""Puts Harbor in .tools without its dependencies. Its trajectory models need only pydantic, and check our exports."""

import sys

from scripts.steps import ROOT, say, succeeds

REQUIREMENT = "harbor==0.25.0"
FOLDER = ROOT / ".tools" / REQUIREMENT.replace("==", "-")
# Harbor as a whole needs Python 3.12.
OPTIONS = ["-qq", "--disable-pip-version-check", "--no-deps", "--no-compile", "--ignore-requires-python"]


def main() -> None:
    if (FOLDER / "harbor").exists():
        return
    say("Installing Harbor's models in .tools")
    if not succeeds(sys.executable, "-m", "pip", "install", *OPTIONS, "--target", FOLDER, REQUIREMENT):
        sys.exit("Harbor could not be installed; pip's reason is above.")


if __name__ == "__main__":
    main()
