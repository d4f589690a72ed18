import logging
import os

# TRL imports bitsandbytes, which on some CPUs would fetch code from the hub and run it. Sent here, it does without.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
