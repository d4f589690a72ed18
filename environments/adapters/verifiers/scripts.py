"""Runs verifiers' scripts, such as the harness that it starts for every turn, in the package's own Python.

The library would have uv download each script's dependencies, unpinned. It would also start a new Python each time,
which takes a second of the trainer's CPU. Here each is forked from one that has already imported them.
"""

import asyncio
import hashlib
import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

PYTHON = [sys.executable, "-P"]
PRELOADED = [__name__, "openai.lib.streaming.chat", "openai.resources.chat", "httpx", "tenacity", "mcp"]


def run_scripts_here() -> None:
    from verifiers.v1.runtimes import ProgramResult
    from verifiers.v1.runtimes.subprocess import SubprocessRuntime

    multiprocessing.set_forkserver_preload(["environments.host.server", *PRELOADED])
    run_any = SubprocessRuntime.run

    async def run(runtime: Any, argv: list[str], env: dict[str, str]) -> Any:
        if argv[:2] != PYTHON:
            return await run_any(runtime, argv, env)
        status, stdout, stderr = await _forked(argv[2:], runtime.process_env(env), runtime.workdir)
        return ProgramResult(exit_code=status, stdout=stdout, stderr=stderr)

    SubprocessRuntime.prepare_uv_script, SubprocessRuntime.run = _prepare, run


async def _prepare(_runtime: object, script: str | bytes, *_: object, **__: object) -> list[str]:
    source = script.encode() if isinstance(script, str) else script
    path = Path(gettempdir(), f"script_{hashlib.sha256(source).hexdigest()}.py")
    if not path.exists():
        path.write_bytes(source)
    return [*PYTHON, str(path)]


async def _forked(argv: list[str], variables: dict[str, str], workdir: Path) -> tuple[int, str, str]:
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    with TemporaryDirectory() as folder:
        outputs = [Path(folder, "stdout"), Path(folder, "stderr")]
        child = multiprocessing.get_context("forkserver").Process(
            target=_main, args=(argv, variables, workdir, outputs)
        )
        child.start()
        loop.add_reader(child.sentinel, ended.set)
        try:
            await ended.wait()
        finally:
            loop.remove_reader(child.sentinel)
            if not ended.is_set() and child.pid:
                child.kill()
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
            child.join()
        stdout, stderr = (path.read_text(errors="replace") if path.exists() else "" for path in outputs)
    return child.exitcode or 0, stdout, stderr


def _main(argv: list[str], variables: dict[str, str], workdir: Path, outputs: list[Path]) -> None:
    os.setsid()
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(workdir)
    os.environ.update(variables)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")
