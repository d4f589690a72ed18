"""On a CUDA host, installs vLLM in .venv/vllm, where a worker finds it.

It has an environment of its own because it needs other versions of torch and transformers than training is tested with.
"""

import os
import sys

from scripts.install_packages import PIP_OPTIONS, VENV, has_gpu
from scripts.steps import ROOT, say, succeeds

HOME = VENV / "vllm"
PINS = ROOT / "constraints-vllm.txt"


def main() -> None:
    has_chosen = os.environ.get("HELDOUT_VLLM_PYTHON") or os.environ.get("HELDOUT_SAMPLER") == "in-process"
    stamp, wanted = HOME / "installed", f"{HOME}\n{PINS.read_text()}"
    if has_chosen or not has_gpu() or (stamp.exists() and stamp.read_text() == wanted):
        return
    say("Installing vLLM in .venv/vllm; it is several gigabytes, so this takes a few minutes")
    pip = [sys.executable, "-m", "pip", "--python", str(HOME / "bin" / "python"), "install", *PIP_OPTIONS]
    created = succeeds(sys.executable, "-m", "venv", "--clear", "--without-pip", HOME)
    if not (created and succeeds(*pip, "--constraint", PINS, "vllm")):
        sys.exit("vLLM could not be installed; the reason is above. HELDOUT_SAMPLER=in-process does without it.")
    stamp.write_text(wanted)


if __name__ == "__main__":
    main()
