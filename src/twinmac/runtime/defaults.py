"""The defaults that the command line shows and the Python functions share."""

CONTEXT = 4096
MAX_TOKENS = 512
STREAMS = 16
STREAM_TOKENS = 512
"""Where a number of streams is given, each after the first adds this to the pool."""
PROMPT_TOKENS = 128
NEW_TOKENS = 64
RTL_NEW_TOKENS = 4
