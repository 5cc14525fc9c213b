import os
import signal
from pathlib import Path

from hypothesis import settings

# The tests keep out of the user's cache, and share the cores with one another.
os.environ.setdefault("TWINMAC_CACHE", str(Path(__file__).parents[1] / "build" / "cache"))
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# A shell has its background jobs ignore Ctrl-C, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
