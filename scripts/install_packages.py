"""Sets up .venv with the extras named as arguments. Does nothing when it already has them."""

from __future__ import annotations

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.steps import ROOT, apt_install, say, succeeds

VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
PIP_OPTIONS = ["-qq", "--disable-pip-version-check", "--no-compile"]
PIP_INSTALL = [str(PYTHON), "-m", "pip", "install", *PIP_OPTIONS]
UV_INSTALL = [str(PYTHON), "-m", "uv", "--system-certs", "pip", "install", "--quiet"]
CONSTRAINTS = ROOT / "constraints.txt"
RARELY_IMPORTED = r"/tests/|/transformers/models/(?!auto/)|/torch/(testing|onnx|_inductor)/"


def main(extras: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Heldout needs Python 3.11 or newer; name one, as in `make demo PYTHON=python3.12`.")
    # The folder counts too, since a virtual environment does not survive a move.
    wanted = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes() + CONSTRAINTS.read_bytes()).hexdigest()
    stamps = [VENV / f"installed-{extra}" for extra in extras]
    if PYTHON.exists() and all(stamp.exists() and stamp.read_text() == wanted for stamp in stamps):
        return
    if not succeeds(PYTHON, "-m", "pip", "--version", quiet=True):
        create_venv()
    if sys.platform == "linux" and not has_gpu():
        install_cpu_torch(PIP_INSTALL)
    say("Installing Heldout and its libraries in .venv; the first time, this takes a few minutes")
    install(["--constraint", str(CONSTRAINTS), "--editable", f".[{','.join(extras)}]"])
    # A sandbox cannot write bytecode, so it would compile the same libraries at every start.
    # Some packages hold files that do not compile, and never import them.
    succeeds(PYTHON, "-m", "compileall", "-qq", "-j", "0", "-x", RARELY_IMPORTED, VENV / "lib", quiet=True)
    for stamp in stamps:
        stamp.write_text(wanted)


def install(requirements: list[str]) -> None:
    """uv is several times faster, but does not read pip's settings, so a mirror named there leaves the work to pip."""
    if not pip_has_a_mirror() and install_uv() and succeeds(*UV_INSTALL, "--python", PYTHON, *requirements):
        return
    # pip does not retry a download that breaks off, but keeps those that finished.
    if not (succeeds(*PIP_INSTALL, *requirements) or succeeds(*PIP_INSTALL, *requirements)):
        sys.exit("The libraries could not be installed; pip's reason is above.")


def pip_has_a_mirror() -> bool:
    settings = subprocess.run([PYTHON, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    return ".index-url=" in settings


def install_uv() -> bool:
    return succeeds(*PIP_INSTALL, "--constraint", CONSTRAINTS, "uv")


def create_venv() -> None:
    say("Creating .venv")
    create = [sys.executable, "-m", "venv", "--clear", VENV]
    if succeeds(*create, quiet=True):
        return
    # Debian and Ubuntu keep the part of Python that provides pip in a package of its own.
    package = f"python3.{sys.version_info.minor}-venv"
    borrow_pip = [sys.executable, "-m", "pip", "--python", PYTHON, "install", "--quiet", "pip"]
    if succeeds(*create, "--without-pip") and succeeds(*borrow_pip, quiet=True):
        return
    if not (apt_install(package) and succeeds(*create)):
        sys.exit(f"{sys.executable} cannot create {VENV}; on Debian and Ubuntu, install {package}.")


def has_gpu() -> bool:
    return bool(shutil.which("nvidia-smi")) and succeeds("nvidia-smi", "--list-gpus", quiet=True)


def install_cpu_torch(pip_install: list[str], python: Path = PYTHON) -> None:
    """The usual Linux build brings several gigabytes of CUDA libraries."""
    pin = next(line for line in CONSTRAINTS.read_text().splitlines() if line.startswith("torch=="))
    if succeeds(*pip_install, "--no-deps", "--no-index", pin, quiet=True):
        return  # It is installed already, or pip has been told of a folder that holds it.
    say("There is no GPU here, so taking the CPU build of torch")
    if not (succeeds(*pip_install, "--no-deps", f"{pin}+cpu", quiet=True) or install_from_pytorch(python, pin)):
        say("No CPU build of torch can be had, so taking the usual one, which is larger and also runs on a CPU")


def install_from_pytorch(python: Path, pin: str) -> bool:
    """pip does not know where PyTorch publishes its CPU builds, and uv does."""
    return install_uv() and succeeds(*UV_INSTALL, "--python", python, "--no-deps", "--torch-backend=cpu", pin)


if __name__ == "__main__":
    main(sys.argv[1:])
