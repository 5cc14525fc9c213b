import pytest

from tests.small_model import checkpoint, converted, model, own_cache  # noqa: F401


@pytest.fixture
def free_host(monkeypatch):
    """Beside a toy model's pass the host takes so long that guessing seldom pays."""
    monkeypatch.setattr("twinmac.runtime.prices.HOST_SLOWDOWN", 0)
