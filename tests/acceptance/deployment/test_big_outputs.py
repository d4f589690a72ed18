"""One output goes every way that a file can go, and no process needs more memory for gigabytes than for megabytes."""

import contextlib
import re
import shutil
import sys
import threading
from pathlib import Path

import psutil
import pytest

from heldout.capture.log import MEBIBYTE
from tests.support.commands import run_command
from tests.support.jobs import outputs_of

# In MiB. The first has several parts in S3. The second is past 2 GiB, from where a zip needs wider headers.
SMALL, BIG = 128, 2100
MOST_GROWTH = 48
# A process's peak includes its parent's memory at the fork, so the parent has to be small.
MEASURED = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
SERVERS = {"workers.supervisor": "supervisor", "gunicorn": "web", "workers": "worker"}


class Peaks(dict):
    """The most resident memory that each kind of process has had, in MiB."""

    def __init__(self, stack):
        self._stack = stack

    def client(self, *args):
        done = run_command(
            sys.executable, "-c", MEASURED, self._stack.program, *args, env=self._stack.env, timeout=3600
        )
        assert done.returncode == 0, done.stdout + done.stderr
        *lines, kibibytes = done.stdout.splitlines()
        self._note(f"heldout {args[0]}", kibibytes)
        print(f"After heldout {args[0]}: {self}", flush=True)
        return "\n".join(lines)

    @contextlib.contextmanager
    def of_servers(self):
        ended = threading.Event()
        watcher = threading.Thread(target=self._watch, args=[ended])
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()

    def _watch(self, ended):
        """The kernel keeps each peak, so looking now and then misses only a process's last moment."""
        while not ended.wait(0.5):
            for process in psutil.Process(self._stack.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error, OSError):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    for word in SERVERS.keys() & set(process.cmdline()):
                        for kibibytes in re.findall(r"^VmHWM:\s+(\d+)", status, re.M):
                            self._note(SERVERS[word], kibibytes)

    def _note(self, name, kibibytes):
        self[name] = max(self.get(name, 0), int(kibibytes) // 1024)


def round_trip(stack, mebibytes, folder):
    print(f"\nPeak memory in MiB, with an output of {mebibytes} MiB", flush=True)
    api, peaks = stack.api, Peaks(stack)
    script = f"""
        [ -z "$HELDOUT_RESUME" ] || exec wc -c <"$HELDOUT_RESUME/model"
        head -c {MEBIBYTE + 1} /dev/urandom >block
        while cat block; do :; done | head -c {mebibytes * MEBIBYTE} >model
    """
    with peaks.of_servers():
        run = api.launch(command=script, outputs=["model"])
        api.comparison(run, timeout=3600)
        output = outputs_of(api, run)["model"]
        assert output["size"] == mebibytes * MEBIBYTE

        # A job starts only if its copy has the stored hash. `pull` and `verify` check that too.
        resumed = api.wait(api.post(f"runs/{run['id']}/resume/", json={}).json(), timeout=3600)
        assert (resumed["status"], api.log(resumed)) == ("succeeded", f"{output['size']}\n")

        peaks.client("export", run["id"], "-o", folder / "bundle.zip")
        assert (folder / "bundle.zip").stat().st_size > output["size"]
        peaks.client("verify", folder / "bundle.zip")
        (folder / "bundle.zip").unlink()

        peaks.client("pull", run["id"], "-o", folder)
        options = ("--spending-limit=1", "--no-code", f"--input=data={folder / 'model'}", "--follow")
        shown = peaks.client("run", *options, "--", "sh", "-c", 'sha256sum "$HELDOUT_INPUTS/data/model"')
        assert output["sha256"] in shown
    return peaks


@pytest.mark.parametrize("storage", ["s3", "folder"])
def test_memory_is_flat(storage, start_stack, request, tmp_path):
    stack = start_stack(env=request.getfixturevalue("s3").env if storage == "s3" else {})
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    small, big = (round_trip(stack, size, tmp_path / str(size)) for size in (SMALL, BIG))
    assert big.keys() > set(SERVERS.values())
    assert {name: big[name] - small[name] for name in big if big[name] > small[name] + MOST_GROWTH} == {}
    assert storage == "folder" or not any((stack.folder / "storage").iterdir())
