import math
import uuid
from decimal import Decimal

from django.db import models


class Worker(models.Model):
    """A machine's offer to execute runs. Workers are the operator's, and serve every team."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    name = models.CharField(max_length=200)
    # For each slot.
    price_per_hour = models.DecimalField(max_digits=15, decimal_places=6)
    slots = models.PositiveIntegerField(default=1)
    # One {"id", "name", "memory_mb"} for each GPU.
    gpus = models.JSONField(default=list)
    runtimes = models.JSONField(default=list)
    # The names of the read-only folders that runs may take as inputs.
    folders = models.JSONField(default=list)
    # Text to text; matched against `RunSpec.requires`.
    labels = models.JSONField(default=dict)
    # One `environments.harnesses.offer.Offer` for each installed harness.
    harnesses = models.JSONField(default=list)
    draining = models.BooleanField(default=False)
    # On the database's clock. Null once the worker has shut down.
    heartbeat_at = models.DateTimeField(null=True)
    created_at = models.DateTimeField(auto_now_add=True)

    def slots_for(self, gpus: int) -> int:
        """How many slots' worth of the machine that many GPUs are. No GPU is more than one slot."""
        return min(gpus, math.ceil(gpus * self.slots / len(self.gpus))) if gpus and self.gpus else 1

    def price_for(self, gpus: int) -> Decimal:
        return self.price_per_hour * self.slots_for(gpus)
