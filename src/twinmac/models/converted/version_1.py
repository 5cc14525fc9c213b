"""The header of a version 1 file, as version 2 would have it. It rests on no class of today's."""

import hashlib
from collections import namedtuple
from collections.abc import Collection
from typing import Any

Spans = dict[str, tuple[int, int]]
"""The offset and the size in bytes of each tensor."""

_ATTENTION, _FFN = ("q", "k", "v", "o"), ("gate", "up", "down")
_NORMS = ("attn_norm", "attn_post_norm", "ffn_norm", "ffn_post_norm", "q_norm", "k_norm")


def migrate(stored: dict[str, Any], spans: Spans) -> tuple[dict[str, Any], Spans]:
    """The graph, in which every layer was attention and an FFN, and the tensors."""
    old, gains = stored["graph"], stored["pre_norm_gains"]

    def block(kind: str, linears: tuple[str, ...], **own: Any) -> dict[str, Any]:
        biases = [name for name in old["biases"] if name in linears]
        return {"kind": kind, "biases": biases, "post_norm": old["post_norms"], **own}

    def layer(rope: dict[str, Any] | None, window: int | None) -> list[dict[str, Any]]:
        own = {"rope": rope and [rope["frequencies"], rope["amplitude"]], "window": window}
        own |= {"shape": [old["heads"], old["kv_heads"], old["head_size"]]}
        own |= {"scale": old["score_scale"], "qk_norm": old["qk_norm"]}
        ffn = {"size": old["ffn_size"], "activation": old["activation"], "gated": old["gated"]}
        return [block("attn", _ATTENTION, **own), block("ffn", _FFN, **ffn)]

    spans = dict(spans)
    for index in range(len(old["layers"])):
        offset, _ = spans.pop(f"layers.{index}.vectors")
        for name, length in _vectors(old, gains).items():
            spans[f"layers.{index}.{name}"] = offset, 2 * _padded(length)
            offset += 2 * _padded(length)
    graph = {
        "shape": [old["vocab_size"], old["hidden_size"], old["max_positions"]],
        "norm": [old["norm"], old["norm_eps"]],
        "learned_positions": old["learned_positions"],
        "head_bias": "head" in old["biases"],
        "layers": [layer(**keys) for keys in old["layers"]],
    }
    return graph | {"pre_norm_gains": gains, "formats": {}}, spans


def in_order(names: Collection[str]) -> list[str]:
    """A graph's float tensors, as they went into the fingerprint."""
    layers = range(sum(name.endswith(".q.weight") for name in names))
    modules = [f"layers.{index}.{it}" for index in layers for it in _ATTENTION + _FFN + _NORMS]
    modules = ["embed", "positions", *modules, "final_norm", "head"]
    every = (module + kind for module in modules for kind in ("", ".weight", ".gain", ".bias"))
    return [name for name in every if name in names]


def fingerprint(stored: dict[str, Any], text: str, weights_digest: str) -> str:
    """Of the checkpoint that the file was made from, if that had these weights."""

    def as_printed(value: Any) -> Any:
        if isinstance(value, dict):
            name = "Graph" if "layers" in value else "Layer" if "rope" in value else "Rope"
            return namedtuple(name, value)(*map(as_printed, value.values()))  # pyright: ignore
        return tuple(map(as_printed, value)) if isinstance(value, list) else value

    printed = repr((as_printed(stored["graph"]), text, weights_digest))
    return hashlib.sha256(printed.encode()).hexdigest()


def _vectors(old: dict[str, Any], pre_norm_gains: bool) -> dict[str, int]:
    """What lay back to back in a tensor `layers.N.vectors`."""
    hidden, ffn, width = old["hidden_size"], old["ffn_size"], _padded(old["head_size"])
    outputs = {"kv": 2 * old["kv_heads"] * width, "q": old["heads"] * width, "o": hidden}
    outputs |= {"up": ffn} | ({"gate": ffn} if old["gated"] else {}) | {"down": hidden}
    biased = {"kv" if name in ("k", "v") else name for name in old["biases"]}
    biased |= {"kv", "q", "up", "gate"} if old["norm"] == "layer" else set()
    lengths = {}
    for name, length in outputs.items():
        lengths |= {f"{name}.scale": length} | ({f"{name}.bias": length} if name in biased else {})
    for half in ("attn", "ffn"):
        lengths |= {f"{half}_norm.gain": hidden} if pre_norm_gains else {}
        lengths |= {f"{half}_post_norm.gain": hidden} if old["post_norms"] else {}
    return lengths | ({"q_norm.gain": width, "k_norm.gain": width} if old["qk_norm"] else {})


def _padded(length: int) -> int:
    return -(-length // 64) * 64
