"""`heldout up` and `heldout worker` start this, once they have checked the options and chosen a name."""

import argparse
import gc
from decimal import Decimal

import django

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--name", required=True)
    parser.add_argument("--price-per-hour", type=Decimal, required=True)
    parser.add_argument("--slots", type=int)
    options = parser.parse_args()
    django.setup()

    from workers.worker import work

    # All that is loaded stays, so no later collection need walk through it.
    gc.freeze()
    work(options.name, options.price_per_hour, options.slots)
