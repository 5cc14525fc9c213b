from tests.small_model import checkpoint, converted, own_cache  # noqa: F401
