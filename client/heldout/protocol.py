"""What both the client and the console need of the protocol between them."""

from __future__ import annotations

import re

PREFIXES = (b"heldout.event ", b"nodus.rl_event ")
MAX_EVENT_BYTES = 1024 * 1024
TRACE_FIELDS = ("input", "output", "verifier", "messages", "tools")
# Stands in a spool for events that may never have reached it. The console rejects it with this message.
REWRITTEN = b'{"kind": "lost", "message": "$HELDOUT_EVENTS was overwritten, which can lose events. Append to it."}'
# This much of what was last read from the events file is kept, to notice when the file is overwritten.
REMEMBERED_BYTES = 65_536
# The `source` of the metrics that Heldout itself measures beside a job, and of those that it reads from its files.
SYSTEM_SOURCE = "heldout.system"
TENSORBOARD_SOURCE = "heldout.tensorboard"
SYSTEM_PREFIX = "system/"
GPU_IDLE = "gpu_idle_seconds"


def without_arguments(command: list[str]) -> list[str]:
    """The program and its first script, by their files' names. Any other word could be a secret."""
    program = [word.rpartition("/")[2] for word in command[:1] if re.fullmatch(r"[\w./+-]+", word)]
    scripts = [word.rpartition("/")[2] for word in command[1:] if re.fullmatch(r"[\w./-]+\.(py|sh)", word)]
    return program + scripts[:1]
