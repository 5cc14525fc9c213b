"""Ways to make the simulated DDR misbehave."""

import math


def fail(harness, direction, after_bursts=0):
    """Answer one burst with SLVERR, once `after_bursts` more in that direction have passed."""
    harness.call("fail", direction == "write", after_bursts)


def silence(harness, seconds, after_bursts=0):
    """Take and answer nothing for a time, once `after_bursts` more have been requested."""
    harness.call("silence", after_bursts, math.ceil(seconds * harness.axi_hz))
