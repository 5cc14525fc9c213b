"""From a float graph to 4-bit weights. `convert` runs the steps; docs/quality.md explains them."""

RECIPE_VERSION = 3
"""Raised whenever the same checkpoint would give another file, so that caches convert anew."""

CANDIDATES = 32
"""Sub-scales that each group of weights tries."""
KERNEL_CHANNELS = 8
