"""What `bench` and `estimate` both report."""

from typing import Any

from twinmac.models.device_graph import DeviceGraph
from twinmac.perf.causes import explain
from twinmac.perf.roofline import Least, least_work, roofline
from twinmac.perf.usage import Usage
from twinmac.spec.config import Hardware


def phase_figures(
    device: DeviceGraph, hardware: Hardware, prefill: Usage, decode: Usage, streams: int = 1
) -> dict[str, Any]:
    """Of each stream's prompt in turn, and of their plain decode after that."""
    clock_mhz = hardware.clocks.core_mhz

    def phase(usage: Usage, least: Least, macs_per_clock: int) -> dict[str, Any]:
        return usage.figures(clock_mhz) | {
            "counters": dict(usage.counters),
            "roofline": roofline(usage, hardware, least, macs_per_clock),
            "traced": explain(usage.traces, hardware) if usage.traces else None,
        }

    reading, writing = least_work(
        device, prefill.tokens // streams, decode.tokens // streams, streams
    )
    engine = hardware.gemm if streams > 1 else hardware.gemv
    return {
        "prefill": phase(prefill, reading, hardware.gemm.macs_per_clock),
        "decode": phase(decode, writing, engine.macs_per_clock),
        "first_token_s": prefill.cycles / streams / clock_mhz / 1e6,
        "clock_mhz": clock_mhz,
        "cycles_source": decode.cycles_source,
    }
