"""Runs first in each Python process that a test starts. Collecting garbage is 40% of importing torch and exiting."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
