import os

METRICS_TOKEN = os.environ.get("HELDOUT_METRICS_TOKEN", "").strip()
