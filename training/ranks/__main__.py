"""A follower's process: `python -m training.ranks FOLDER RANK COUNT`."""

import signal
import sys
from pathlib import Path

from runs.runtimes.processes import freeze_gc

# A stop signals every process, and the leader needs this one to finish its step. SIG_IGN would pass to vLLM.
signal.signal(signal.SIGTERM, lambda *_: None)
with freeze_gc():
    # The leader's commands need these modules. Importing them now overlaps with the leader's own imports.
    import training.phases  # noqa: F401
    from training.ranks.follower import follow

sys.exit(follow(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])))
