"""Rotary position encodings: from a config's parameters to a frequency for each pair."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from twinmac.models.blocks.attention import Rope
from twinmac.models.settings import Settings

Frequencies = NDArray[np.floating]
Scaling = Callable[[Settings, Frequencies], tuple[Frequencies, float]]

_SHARED_KEYS = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")
_ORIGINAL = "original_max_position_embeddings"


def read_rope(config: Settings, head_size: int, parameters: Settings | None = None) -> Rope:
    """The encoding that `parameters` describe, by default the config's own.

    transformers 4 saves `rope_theta` and `rope_scaling`; version 5 saves `rope_parameters`.
    """
    if parameters is None:
        old = config.section("rope_scaling")
        parameters = old if old.values else config.section("rope_parameters")
        if config.has(_ORIGINAL):
            parameters = Settings(
                {**parameters.values, _ORIGINAL: config.size(_ORIGINAL)}, config.source
            )
    shared = {key: config.values[key] for key in _SHARED_KEYS if key in config.values}
    parameters = parameters.with_defaults(**shared).with_defaults(rope_theta=10_000.0)

    config.require_off("rope_interleaved")
    parameters.require_off("full_attention", "sliding_attention")
    if head_size % 2:
        config.refuse("head_dim", f"RoPE needs an even head size, not {head_size}")
    if parameters.number("partial_rotary_factor", 1.0) != 1:
        parameters.refuse("partial_rotary_factor", "twinmac rotates whole heads")
    theta = parameters.number("rope_theta")
    if theta <= 1:
        parameters.refuse("rope_theta", "it must be more than 1")
    type_key = "type" if parameters.has("type") and not parameters.has("rope_type") else "rope_type"
    scaling = parameters.choice(
        type_key, _SCALINGS, None if parameters.has("factor") else "default"
    )
    frequencies, amplitude = scaling(parameters, theta ** -(np.arange(0, head_size, 2) / head_size))
    return Rope(tuple(frequencies.tolist()), amplitude)


def _unscaled(parameters: Settings, frequencies: Frequencies) -> tuple[Frequencies, float]:
    return frequencies, 1.0


def _linear(parameters: Settings, frequencies: Frequencies) -> tuple[Frequencies, float]:
    return frequencies / parameters.number("factor"), 1.0


def _llama3(parameters: Settings, frequencies: Frequencies) -> tuple[Frequencies, float]:
    """Slow the pairs that turn little within the original context, blending by turns."""
    turns = _original_positions(parameters) * frequencies / (2 * math.pi)
    few, many = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
    slowed = np.interp(turns, [few, many], [1, 0])
    return _blend(frequencies, parameters.number("factor"), slowed), 1.0


def _yarn(parameters: Settings, frequencies: Frequencies) -> tuple[Frequencies, float]:
    """As `_llama3`, but blending by the index of the pair, and with a larger amplitude."""
    original, pairs = _original_positions(parameters), len(frequencies)
    factor = parameters.number("factor", parameters.size("max_position_embeddings") / original)

    def pair_that_turns(turns: float) -> float:
        theta = parameters.number("rope_theta")
        return pairs * math.log(original / (2 * math.pi * turns), theta)

    first = pair_that_turns(parameters.number("beta_fast", 32.0))
    last = pair_that_turns(parameters.number("beta_slow", 1.0))
    if parameters.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)

    growth = 0.1 * math.log(max(factor, 1))
    above, below = (parameters.get(key, float, 0.0) for key in ("mscale", "mscale_all_dim"))
    amplitude = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    return _blend(frequencies, factor, slowed), parameters.number("attention_factor", amplitude)


def _original_positions(parameters: Settings) -> int:
    return parameters.size(_ORIGINAL, parameters.size("max_position_embeddings"))


def _blend(frequencies: Frequencies, factor: float, slowed: Frequencies) -> Frequencies:
    return frequencies * (1 - slowed + slowed / factor)


_SCALINGS: dict[str, Scaling] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # It acts only past max_position_embeddings, where contexts end.
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
