from functools import cache

import pytest

from tests.converting import convert
from tests.models.cases import long_rope
from tests.random_checkpoint import FAMILIES, write_checkpoint
from twinmac.models.checkpoint import open_checkpoint
from twinmac.models.converted import ConvertedModel

VARIANTS = {family: (family, {}) for family in FAMILIES} | {
    # A norm after a branch of only 24 channels magnifies the odd token's rounding, in float too.
    "gemma4": ("gemma4", {"hidden_size_per_layer_input": 88}),
    # Whole blocks take the direct FIFO. Three query heads to a KV head overflow one instruction.
    "blocks": (
        "llama",
        {"hidden_size": 192, "intermediate_size": 320, "num_attention_heads": 3}
        | {"num_key_value_heads": 1, "num_hidden_layers": 5, "vocab_size": 4200, "mlp_bias": True},
    ),
    "wide heads": ("gemma3", {"head_dim": 96, "num_key_value_heads": 2, "sliding_window": 70}),
    "packed heads": ("phi3", {"head_dim": 96, "partial_rotary_factor": 0.75}),
    "whole taps": ("lfm2", {"hidden_size": 128, "conv_bias": True, "full_attn_idxs": [0]}),
    "long text": ("phi3", long_rope(64, attention_factor=0.9)),
    "twelve to one": ("qwen3", {"num_attention_heads": 12, "num_key_value_heads": 1}),
}


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """A small random model of `VARIANTS`, by name."""

    @cache
    def build(name):
        folder = tmp_path_factory.mktemp("compiler")
        family, overrides = VARIANTS[name]
        convert(open_checkpoint(write_checkpoint(folder, family, **overrides)), folder / "model")
        return ConvertedModel.open(folder / "model")

    return build
