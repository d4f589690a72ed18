"""`start FOLDER` executes a run that was just claimed. `recover FOLDER` only stores what an earlier job left."""

import os
import sys
from pathlib import Path

from runs.runtimes.folder import RunFolder
from runs.runtimes.processes import freeze_gc
from workers.supervisor.link import KeeperLink

if __name__ == "__main__":
    mode, path = sys.argv[1:]
    folder = RunFolder(Path(path))
    # Before Django, which takes a second to load, so that the keeper loads meanwhile.
    link = KeeperLink(folder, start=mode == "start")

    with freeze_gc():
        import django

        django.setup()
        from workers.supervisor.supervisor import Supervisor

    Supervisor(folder, link).supervise()
    # Nothing is left to save, and unloading Django would only take processor time from the next run.
    os._exit(0)
