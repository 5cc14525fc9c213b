"""Rotary position encodings: from a config's parameters to a frequency for each pair."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from twinmac.models.blocks.attention import Rope
from twinmac.models.settings import Settings

Frequencies = NDArray[np.floating]
Scaling = Callable[[Settings, Frequencies], Rope]

_SHARED_KEYS = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")
_ORIGINAL = "original_max_position_embeddings"


def read_rope(
    config: Settings, head_size: int, parameters: Settings | None = None, partial: bool = False
) -> Rope:
    """The encoding that `parameters` describe, by default the config's own.

    Only in some families may it be `partial`, and leave the end of each head alone.
    """
    parameters = parameters or rope_parameters(config)
    shared = {key: config.values[key] for key in _SHARED_KEYS if key in config.values}
    parameters = parameters.with_defaults(**shared).with_defaults(rope_theta=10_000.0)

    config.require_off("rope_interleaved")
    parameters.require_off("full_attention", "sliding_attention")
    type_key = "type" if parameters.has("type") and not parameters.has("rope_type") else "rope_type"
    scaling = parameters.choice(
        type_key, _SCALINGS, None if parameters.has("factor") else "default"
    )
    share = parameters.number("partial_rotary_factor", 1.0)
    if share > 1 or (share < 1 and not partial and scaling is not _proportional):
        parameters.refuse("partial_rotary_factor", "this family rotates whole heads")
    size = head_size if scaling is _proportional else int(head_size * share)
    if size % 2 or not size:
        config.refuse("head_dim", f"RoPE needs an even number of a head's channels, not {size}")
    theta = parameters.number("rope_theta")
    if theta <= 1:
        parameters.refuse("rope_theta", "it must be more than 1")
    return scaling(parameters, theta ** -(np.arange(0, size, 2) / size))


def rope_parameters(config: Settings) -> Settings:
    """transformers 4 saves `rope_theta` and `rope_scaling`; version 5 saves `rope_parameters`."""
    old = config.section("rope_scaling")
    parameters = old if old.values else config.section("rope_parameters")
    if config.has(_ORIGINAL):
        return parameters.with_values(**{_ORIGINAL: config.size(_ORIGINAL)})
    return parameters


def read_rope_of_kind(config: Settings, head_size: int, kind: str, share: float) -> Rope:
    """Each kind of layer has its own. By default, those without a window turn only a `share`."""
    config.require_off("rope_scaling")
    far = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": share}
    kinds = {"sliding_attention": {"rope_theta": 1e4}, "full_attention": far}
    given = config.section("rope_parameters") if config.has("rope_parameters") else None
    parameters = Settings(given.get(kind, dict) if given else kinds[kind], config.source)
    if parameters.has("partial_rotary_factor") and parameters.values.get("rope_type") == "default":
        parameters = parameters.with_values(rope_type="proportional")  # As LFM3 is published.
    return read_rope(config.with_defaults(rope_theta=1e6), head_size, parameters)


def _rope(frequencies: Frequencies, amplitude: float = 1.0) -> Rope:
    return Rope(tuple(frequencies.tolist()), amplitude)


def _unscaled(parameters: Settings, frequencies: Frequencies) -> Rope:
    return _rope(frequencies)


def _linear(parameters: Settings, frequencies: Frequencies) -> Rope:
    return _rope(frequencies / parameters.number("factor"))


def _proportional(parameters: Settings, frequencies: Frequencies) -> Rope:
    """The slowest pairs stand still."""
    turning = int(parameters.number("partial_rotary_factor", 1.0) * len(frequencies))
    frequencies[turning:] = 0
    return _rope(frequencies / parameters.number("factor", 1.0))


def _longrope(parameters: Settings, frequencies: Frequencies) -> Rope:
    """Each pair is slowed by a factor of its own, and by another in a long text."""

    def slowed(key: str) -> Frequencies:
        factors = parameters.get(key, list)
        if len(factors) != len(frequencies):
            parameters.refuse(key, f"it must have {len(frequencies)} numbers")
        return frequencies / [parameters.with_values(**{key: it}).number(key) for it in factors]

    original = _original_positions(parameters)
    factor = parameters.number("factor", parameters.size("max_position_embeddings") / original)
    amplitude = math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
    short = _rope(slowed("short_factor"), parameters.number("attention_factor", amplitude))
    return replace(short, long=(original, tuple(slowed("long_factor").tolist())))


def _llama3(parameters: Settings, frequencies: Frequencies) -> Rope:
    """Slow the pairs that turn little within the original context, blending by turns."""
    turns = _original_positions(parameters) * frequencies / (2 * math.pi)
    few, many = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
    slowed = np.interp(turns, [few, many], [1, 0])
    return _rope(_blend(frequencies, parameters.number("factor"), slowed))


def _yarn(parameters: Settings, frequencies: Frequencies) -> Rope:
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
    amplitude = parameters.number("attention_factor", amplitude)
    return _rope(_blend(frequencies, factor, slowed), amplitude)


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
    "longrope": _longrope,
    "proportional": _proportional,
}
