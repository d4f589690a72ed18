"""The init container of a job with several pods: `python -m runs.runtimes.clusters.gather FOLDER RANK COUNT SECONDS`.

Kubernetes places pods one by one, so this holds each back until all have a node. One that waits too long gives its node
up and is queued again, or two jobs that each had some of their nodes would wait for each other for ever.
"""

import random
import signal
import sys
import time
from pathlib import Path

# The Job's failure policy replaces a pod that exits with this.
TRY_AGAIN = 75
POLL_SECONDS = 0.2


def main(folder: Path, rank: int, count: int, seconds: float) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder.mkdir(parents=True, exist_ok=True)
    # Unequal, so that two jobs do not give up together and meet in the same way again.
    deadline = time.monotonic() + seconds * random.uniform(0.5, 1)
    mark = folder / str(rank)
    try:
        mark.touch()
        while time.monotonic() < deadline:
            if len(list(folder.iterdir())) >= count:
                return 0
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        pass
    mark.unlink(missing_ok=True)
    return TRY_AGAIN


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])))
