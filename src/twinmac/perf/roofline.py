"""The least work that a phase must do, and so the rate that no schedule can pass."""

from typing import Any

from twinmac.models.device_graph import DeviceGraph
from twinmac.perf.usage import Usage
from twinmac.spec.config import Hardware


def phase_figures(
    device: DeviceGraph, hardware: Hardware, prefill: Usage, decode: Usage, streams: int = 1
) -> dict[str, Any]:
    """The figures of each stream's prompt, and of their plain decode after that.

    Prefill must read the weights once a prompt, and decode once a pass, with the KV caches.
    Only the weights' own MACs count: attention and padding are overhead. Of a prompt, only the last
    token needs the head, and any last layers that read others' keys and values.
    """
    graph, layer_weights, weight_bytes, prompt_weights = device.graph, 0, 0.0, 0
    for layer, blocks in zip(device.layers, graph.layers, strict=True):
        for block in blocks:
            for name, linear in graph.linears(block).items():
                count = linear.outputs.length * linear.inputs.length
                form = layer.matrices[linear.joined_as or name].format
                layer_weights += count
                weight_bytes += count * form.mean_bits / 8
        if all(block.state_layer is None for block in blocks):
            prompt_weights = layer_weights
    head_weights = graph.vocab_size * graph.hidden_size
    weight_bytes += sum(it.outputs * it.inputs * it.format.mean_bits / 8 for it in device.slabs)
    lengths = range(prefill.tokens // streams + 1, (prefill.tokens + decode.tokens) // streams + 1)
    state_bytes = sum(
        block.least_state_bytes(length) for length in lengths for block in graph.blocks
    )
    return {
        "prefill": _figures(
            prefill,
            hardware,
            macs=prefill.tokens * prompt_weights
            + streams * (layer_weights - prompt_weights + head_weights),
            least_bytes=streams * weight_bytes,
            macs_per_clock=hardware.gemm.macs_per_clock,
        ),
        "decode": _figures(
            decode,
            hardware,
            macs=decode.tokens * (layer_weights + head_weights),
            least_bytes=len(lengths) * weight_bytes + streams * state_bytes,
            macs_per_clock=(hardware.gemm if streams > 1 else hardware.gemv).macs_per_clock,
        ),
        "clock_mhz": hardware.clocks.core_mhz,
        "cycles_source": decode.cycles_source,
    }


def _figures(
    usage: Usage, hardware: Hardware, macs: int, least_bytes: float, macs_per_clock: int
) -> dict[str, Any]:
    clock_mhz = hardware.clocks.core_mhz
    cycles = {
        "memory": least_bytes / hardware.peak_bytes_per_clock,
        "compute": macs / macs_per_clock,
    }
    bound = max(cycles, key=cycles.__getitem__)
    return usage.figures(clock_mhz) | {
        "counters": dict(usage.counters),
        "roofline": {
            "macs": macs,
            "least_bytes": round(least_bytes),
            "bound": bound,
            "tokens_per_s": usage.tokens * clock_mhz * 1e6 / cycles[bound],
            "share": cycles[bound] / usage.cycles,
        },
    }
