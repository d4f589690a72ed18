"""Keeps a run's cloud sandboxes within its limit.

All of a sandbox's time to live is charged before it starts, and what it did not use is given back once it is gone. So
a crash can overstate a bill, but cannot pass a limit.
"""

import threading
from contextlib import ExitStack
from decimal import ROUND_UP, Decimal
from uuid import uuid4

from recipes.actions.endpoints import RunAccount
from runs.models import Charge
from runs.models.run import SANDBOX_CHARGE
from runs.protocol.endpoints import LimitReached
from runs.protocol.spec import PRECISION
from runs.runtimes.cloud import Booking


class MeteredSandboxes:
    def __init__(self, provider: str, account: RunAccount) -> None:
        self._provider, self._account = provider, account
        self._booked: dict[str, tuple[Booking, Charge]] = {}
        self._waiting: set[str] = set()
        self._settled = threading.Condition()

    def book(self, booking: Booking) -> str:
        """Waits while others hold the money that it needs. Raises `LimitReached` if none of them can give it back."""
        amount = self._cost(booking, booking.seconds)
        with self._settled, ExitStack() as stack:
            self._waiting.add(booking.trial)
            stack.callback(self._waiting.discard, booking.trial)
            while True:
                alone = all(held.trial in self._waiting for held, _ in self._booked.values())
                try:
                    charge = self._account.reserve(SANDBOX_CHARGE + self._provider, amount, alone)
                except LimitReached:
                    if alone:
                        raise
                    self._settled.wait()
                else:
                    self._booked[key := uuid4().hex] = booking, charge
                    return key

    def settle(self, key: str, seconds: float) -> None:
        with self._settled:
            booking, charge = self._booked.pop(key)
            self._settled.notify_all()
            used = self._cost(booking, min(max(seconds, 0), booking.seconds))
            self._account.settle(charge, used - self._cost(booking, booking.seconds), 0, 0)

    def _cost(self, booking: Booking, seconds: float) -> Decimal:
        return (booking.price_per_hour(self._provider) * Decimal(seconds) / 3600).quantize(PRECISION, ROUND_UP)
