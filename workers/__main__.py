"""`heldout up` and `heldout worker` start this, once they have checked the options and chosen a name."""

import argparse
from decimal import Decimal

import django

from runs.runtimes.processes import freeze_gc

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--name", required=True)
    parser.add_argument("--price-per-hour", type=Decimal, required=True)
    parser.add_argument("--slots", type=int)
    options = parser.parse_args()
    with freeze_gc():
        django.setup()
        from workers.worker import work

    work(options.name, options.price_per_hour, options.slots)
