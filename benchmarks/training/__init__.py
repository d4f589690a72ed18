"""Stock GRPOTrainer against Heldout's training. docs/performance.md gives the method."""

import training  # noqa: F401 - before TRL is imported, it keeps bitsandbytes from fetching code.
