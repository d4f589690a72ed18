"""Installs harnesses for the tests in .tools: those named, or else one for each wire API."""

import os
import sys

from scripts.steps import ROOT, say

FOLDER = ROOT / ".tools" / "harnesses"
ONE_FOR_EACH_API = ("pi", "codex", "claude-code", "gemini-cli")


def main(names: list[str]) -> None:
    os.environ["HELDOUT_HARNESSES"] = str(FOLDER)
    from environments.harnesses.definition import HarnessError
    from environments.harnesses.install import harness_named, install, installation_of

    try:
        for harness in map(harness_named, names):
            if not installation_of(harness):
                say(f"Installing {harness.title} in .tools")
                install(harness)
    except HarnessError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(sys.argv[1:] or list(ONE_FOR_EACH_API))
