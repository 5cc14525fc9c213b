"""What is known of each family's real weights and activations, planted in a random checkpoint.

docs/quality.md gives the sources. Where nothing is reported, a family gets what its kin have.
"""

import numpy as np

BEGIN = 0
"""The token that gathers massive activations, and with them the attention of all that follow."""
HUGE = [3, 41]
"""Channels of the residual stream."""


def plant(family, name, values, config):
    """Change one tensor, which has its name in transformers."""
    parts = name.removeprefix("model.").removesuffix(".weight").split(".")
    layer = int(parts[1]) if parts[0] == "layers" else None
    for each in _PLANTS[family]:
        each(parts[-1], layer, values, config)


def _sink(module, layer, values, config):
    """The first token is a thousand times the rest, in two channels. Its keys stand out."""
    if module == "embed_tokens":
        values[BEGIN, HUGE] = 1000 * values.std() * np.array([1, -1])
    elif module in ("k_proj", "q_proj"):
        values[-1, HUGE[0]] = 1.5 if module == "k_proj" else 0


def _super_weights(module, layer, values, config):
    """One input of an early `down` meets weights forty times the rest: Mistral and Phi-3."""
    if module == "down_proj" and layer == 0:
        values[HUGE, 7] = 40 * values.std() * np.array([1, -1])


def _heavy_tails(module, layer, values, config):
    """One input of LFM2's `w2`, and one of `out_proj`, is a thousand times the rest."""
    if module == "w3":
        values[5] *= 1000
    elif module == "in_proj":
        values[config["hidden_size"] + 5] *= 1000
    elif module == "w2" or (module == "out_proj" and _convolves(config, layer)):
        values[:, 5] /= 300


def _convolves(config, layer):
    kinds = config.get("layer_types")
    return kinds[layer] == "conv" if kinds else layer not in config["full_attn_idxs"]


def _granite_gains(module, layer, values, config):
    """Gains are about 5, a few 30, and some next to nothing."""
    if module.endswith("layernorm"):
        values *= 5
        values[HUGE], values[10] = 30, -6e-5
    elif module in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "input_linear"):
        values /= 7


def _olmo_gains(module, layer, values, config):
    """The first layer's QK-norms pass only a few channels. The norms after a branch are small."""
    if module in ("q_norm", "k_norm") and layer == 0:
        values *= 0.0015 if module == "q_norm" else 0.007
        values[[2, 17]] = 2.6, -3.5
    elif module.endswith("layernorm"):
        values *= 0.1 + 0.2 * layer


def _gemma_gains(module, layer, values, config):
    """A norm after a branch has gains fifty times the rest, and those before take that back."""
    offset = config["model_type"] != "gemma4_text"
    gains = values + offset
    if module.startswith("post_") and module.endswith("norm"):
        gains[HUGE] *= 50
    elif module in ("input_layernorm", "pre_feedforward_layernorm", "norm") and (
        layer != 0 or module != "input_layernorm"
    ):
        gains *= 8
        gains[HUGE] /= 50
    else:
        return
    values[:] = gains - offset


def _gemma4_sizes(module, layer, values, config):
    """The first layer's stream reaches 1,500 and is then scaled by 0.018. V reaches 900."""
    if module == "layer_scalar" and layer == 0:
        values[:] = 0.0178
    elif module in ("post_feedforward_layernorm", "post_per_layer_input_norm") and layer == 0:
        values *= 20
    elif module == "v_proj":
        values *= 300
    elif module == "per_layer_input_gate":
        values[:, HUGE] /= 50
        values /= 20 if layer == 0 else 1


_PLANTS = {
    **dict.fromkeys(("mistral", "ministral3", "phi3", "smollm3"), (_sink, _super_weights)),
    **dict.fromkeys(("granite", "granite4"), (_sink, _granite_gains)),
    **dict.fromkeys(("lfm2", "lfm3"), (_sink, _heavy_tails)),
    "olmo2": (_olmo_gains,),
    "gemma2": (_gemma_gains,),
    "gemma4": (_gemma_gains, _gemma4_sizes),
}
REPORTED = tuple(_PLANTS)
