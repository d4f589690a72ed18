"""An IPython shell that runs one cell for each line of its input. It runs in a sandbox, and imports none of Heldout."""

import json
import os
import resource
import signal
import sys
import tempfile
from pathlib import Path

FOLDER = Path("/tmp/notebook")
FILE_BYTES = 64 * 1024 * 1024


def shortened(output: int, most: int) -> str:
    """An error comes last, so both ends are kept."""
    size = os.fstat(output).st_size
    if size <= most:
        return os.pread(output, size, 0).decode(errors="replace")
    first, last = (os.pread(output, most // 2, at).decode(errors="ignore") for at in (0, size - most // 2))
    return f"{first}\n[{size - most:,} bytes left out]\n{last}"


def main() -> None:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    setup = json.loads(requests.readline())
    FOLDER.mkdir()
    os.chdir(FOLDER)
    sys.path.insert(0, "")
    for name, text in setup["files"].items():
        Path(name).write_text(text, encoding="utf-8")
    options = {"colors": "nocolor", "xmode": "Minimal", "cache_size": 0}
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}, InteractiveShell=options))
    # The default opens a terminal for each `!command`, and so ends its lines with "\r\n".
    shell.system = shell.system_raw  # type: ignore[method-assign]
    os.environ["MPLBACKEND"] = "agg"

    def interrupt(*_: object) -> None:
        raise TimeoutError(f"The cell was interrupted after {setup['seconds']} seconds.")

    signal.signal(signal.SIGPROF, interrupt)
    resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_BYTES, FILE_BYTES))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    print("{}", file=answers)
    for line in requests:
        # At the level of descriptors, to have what its child processes print too.
        with tempfile.TemporaryFile() as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            signal.setitimer(signal.ITIMER_PROF, setup["seconds"])
            shell.run_cell(json.loads(line)["code"], store_history=True)
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(json.dumps({"output": shortened(output.fileno(), setup["characters"])}), file=answers)


if __name__ == "__main__":
    main()
