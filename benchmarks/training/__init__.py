"""Stock GRPOTrainer against Heldout's training. docs/performance.md gives the method."""
