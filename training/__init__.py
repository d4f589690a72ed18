import logging
import os

from recipes.runtime import NO_HUB_KERNELS

# Before anything here imports bitsandbytes, which would also warn that it has to do without.
os.environ.update(NO_HUB_KERNELS)
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
