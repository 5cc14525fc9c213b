from tests.small_model import checkpoint, converted, model, own_cache  # noqa: F401
