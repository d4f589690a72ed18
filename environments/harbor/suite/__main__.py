"""Writes tasks of the suite as Harbor task folders."""

import argparse
from pathlib import Path

from environments.harbor.suite.generator import LEVELS, TEST_SECONDS, SuiteSettings, generate
from environments.harbor.task import WORKDIR, HarborTask

DOCKERFILE = f"FROM debian:stable-slim\nWORKDIR {WORKDIR}\n"
CONFIGURATION = f"""schema_version = "1.4"

[verifier]
timeout_sec = {TEST_SECONDS}

[environment]
network_mode = "no-network"
"""


def write_task(task: HarborTask, folder: Path) -> None:
    files = {
        "instruction.md": f"{task.instruction}\n".encode(),
        "task.toml": CONFIGURATION.encode(),
        "environment/Dockerfile": (DOCKERFILE + ("COPY files/ .\n" if task.files else "")).encode(),
        **{f"environment/files{path.removeprefix(WORKDIR)}": file.content for path, file in task.files.items()},
        **{f"tests/{path}": file.content for path, file in task.tests.files.items()},
        **{f"solution/{path}": file.content for path, file in task.solution.files.items()},
    }
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m environments.harbor.suite", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--difficulty", choices=list(LEVELS), default="easy")
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    draws = SuiteSettings(difficulty=args.difficulty).draws(args.seed)
    for _ in range(args.count):
        task = generate(*next(draws))
        write_task(task, args.folder / task.name)


if __name__ == "__main__":
    main()
