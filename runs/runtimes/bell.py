"""A pipe through which a keeper tells its supervisor that there is output, so that neither looks for it in vain."""

import os
import select
from contextlib import suppress

_PIPE_BYTES = 65536


class Bell:
    def __init__(self) -> None:
        self._heard, self.rope = os.pipe()
        os.set_blocking(self.rope, False)
        self._ringing = select.poll()
        self._ringing.register(self._heard, select.POLLIN)

    def wait(self, seconds: float) -> None:
        """Returns at once if it has rung since the last call, or if nobody holds the rope any more."""
        if self._ringing.poll(seconds * 1000):
            os.read(self._heard, _PIPE_BYTES)


def ring(rope: int) -> None:
    """It never waits: a full pipe has rung already, and a dead supervisor's successor looks without a bell."""
    with suppress(OSError):
        os.write(rope, b".")
