"""Installs the programs that the tests need, or with `sandbox` only bubblewrap. Without root they go in .tools."""

import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from scripts.steps import APT, ROOT, apt_install, say, succeeds

TOOLS = ROOT / ".tools"
UNPACKED = TOOLS / "debian"


@dataclass(frozen=True)
class Program:
    name: str
    # None of them where Debian's build is too old.
    debian: tuple[str, ...]
    # Where those packages put it.
    path: str
    conda: str | None

    def is_missing(self) -> bool:
        return not succeeds(self.name, "--version", quiet=True)


CHROMIUM = Program("chromium", ("chromium", "fonts-liberation"), "usr/lib/chromium/chromium", None)
BUBBLEWRAP = Program("bwrap", ("bubblewrap",), "usr/bin/bwrap", "bubblewrap")
PROGRAMS = [
    Program("redis-server", ("redis-server",), "usr/bin/redis-server", "redis-server"),
    Program("git", ("git",), "usr/bin/git", "git"),
    *([BUBBLEWRAP] if sys.platform == "linux" else []),
    Program("rclone", (), "", "rclone"),
    Program("docker-compose", (), "", "docker-compose"),
    CHROMIUM,
]
# Only the acceptance test of the images needs this, and installs it.
DEBOOTSTRAP = Program("debootstrap", ("debootstrap",), "usr/sbin/debootstrap", None)
DOCKER = {"dockerd": "docker.io", "busybox": "busybox-static"}


def main() -> None:
    install(PROGRAMS)
    if sys.platform == "linux" and not install_docker():
        say("The tests of the Docker runtime will be skipped: they need root, dockerd and a static busybox")


def install_sandbox() -> None:
    """A console works without it, for its owners."""
    if sys.platform != "linux" or still_missing([BUBBLEWRAP]):
        say("bubblewrap could not be installed. Members' custom runs wait until a worker has it")
        return
    # A console is started without make, and so without .tools on its PATH.
    launcher, beside_python = TOOLS / "bin" / BUBBLEWRAP.name, Path(sys.executable).with_name(BUBBLEWRAP.name)
    if launcher.exists():
        shutil.copy(launcher, beside_python)


def install(programs: list[Program]) -> None:
    if missing := still_missing(programs):
        names = ", ".join(program.name for program in missing)
        sys.exit(f"The tests need {names}, which could not be installed. Put that, or micromamba, on PATH.")


def still_missing(programs: list[Program]) -> list[Program]:
    """Tries each source in turn, and returns what none had."""
    missing = [program for program in programs if program.is_missing()]
    for source in (from_apt, from_conda_forge, from_unpacked_debian, from_playwright):
        if missing:
            source(missing)
            missing = [program for program in missing if program.is_missing()]
    return missing


def install_docker() -> bool:
    """Those tests start an engine of their own, and build their image from busybox."""
    packages = [package for name, package in DOCKER.items() if not shutil.which(name)]
    return apt_install(*packages) if packages else os.geteuid() == 0


def from_apt(programs: list[Program]) -> None:
    if not (programs := [program for program in programs if program.debian]):
        return
    # One package that this distribution lacks fails the whole request.
    if not apt_install(*(package for program in programs for package in program.debian)):
        for program in programs:
            apt_install(*program.debian)


def from_conda_forge(programs: list[Program]) -> None:
    for program in programs:
        if program.conda and conda_create(TOOLS / program.conda, program.conda):
            provide(program, TOOLS / program.conda / "bin" / program.name)


def conda_create(prefix: Path, *packages: str) -> bool:
    if not shutil.which("micromamba"):
        return False
    say(f"Installing {', '.join(packages)} from conda-forge in .tools")
    create = ["micromamba", "create", "--yes", "--quiet", "--root-prefix", TOOLS / "mamba", "--prefix", prefix]
    return succeeds(*create, "--override-channels", "--channel", "conda-forge", *packages)


def from_unpacked_debian(programs: list[Program]) -> None:
    """Anyone may download Debian's packages, with the dependencies that the system lacks, and unpack them."""
    programs = [program for program in programs if program.debian]
    if not (programs and shutil.which("apt-get")):
        return
    say(f"Unpacking Debian's {', '.join(program.name for program in programs)} in .tools")
    UNPACKED.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        for folder in ("lists", "archives"):
            Path(cache, folder, "partial").mkdir(parents=True)
        apt = [*APT, "-o", f"Dir::State::Lists={cache}/lists", "-o", f"Dir::Cache={cache}", "-o", "Debug::NoLocking=1"]
        succeeds(*apt, "update")
        for program in programs:
            succeeds(*apt, "install", "--yes", "--download-only", "--no-install-recommends", *program.debian)
        for package in Path(cache, "archives").glob("*.deb"):
            succeeds("dpkg-deb", "--extract", package, UNPACKED)
    for program in programs:
        if (UNPACKED / program.path).exists():
            provide(program, UNPACKED / program.path, **unpacked_environment())


def unpacked_environment() -> dict[str, str]:
    architecture = sysconfig.get_config_var("MULTIARCH")
    libraries = [f"usr/lib/{architecture}", f"lib/{architecture}", f"usr/lib/{architecture}/pulseaudio"]
    fonts = UNPACKED / "fonts.conf"
    fonts.write_text(
        '<fontconfig><dir>/usr/share/fonts</dir><dir prefix="relative">usr/share/fonts</dir>'
        '<cachedir prefix="relative">font-cache</cachedir></fontconfig>'
    )
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(str(UNPACKED / folder) for folder in libraries),
        "FONTCONFIG_FILE": str(fonts),
        "GIT_EXEC_PATH": str(UNPACKED / "usr/lib/git-core"),
        "GIT_TEMPLATE_DIR": str(UNPACKED / "usr/share/git-core/templates"),
    }


def from_playwright(programs: list[Program]) -> None:
    if CHROMIUM not in programs:
        return
    from playwright.sync_api import sync_playwright

    say("Installing Playwright's Chromium")
    libraries = ["--with-deps"] if os.geteuid() == 0 else []
    if succeeds(sys.executable, "-m", "playwright", "install", "--no-shell", *libraries, "chromium"):
        with sync_playwright() as playwright:
            provide(CHROMIUM, Path(playwright.chromium.executable_path))


def provide(program: Program, path: Path, **variables: str) -> None:
    launcher = TOOLS / "bin" / program.name
    launcher.parent.mkdir(parents=True, exist_ok=True)
    exports = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    launcher.write_text("\n".join(["#!/bin/sh", *exports, f'exec {shlex.quote(str(path))} "$@"', ""]))
    launcher.chmod(0o755)


if __name__ == "__main__":
    if sys.argv[1:] == ["sandbox"]:
        install_sandbox()
    else:
        main()
