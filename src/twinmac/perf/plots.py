"""A benchmark's roofline and timeline as SVG."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from twinmac.errors import TwinmacError
from twinmac.perf.timeline import Traces, events
from twinmac.spec.config import Hardware
from twinmac.spec.instruction import Unit

_STYLE: Any = {"text.parse_math": False, "svg.hashsalt": "twinmac", "svg.fonttype": "none"}
_COLOURS = {"prefill": "#1f77b4", "decode": "#d95f02"}
_TRACKS = ("GEMM", "GEMV", "LOAD", "SFU", "STORE")
_SHADES = ("#4c78a8", "#9ecae9")


def require_matplotlib() -> None:
    if not find_spec("matplotlib"):
        raise TwinmacError("plots need matplotlib: get it with `pip install matplotlib`")


@contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        yield (figure := Figure(figsize=(width, height), layout="constrained"))
        figure.savefig(path, metadata={"Date": None})


def plot_roofline(path: Path, name: str, figures: dict[str, Any], hardware: Hardware) -> None:
    """Each phase under the roof of its engine."""
    with _figure(path, 6.4, 4.2) as figure:
        axes = figure.subplots()
        ghz, intensity = hardware.clocks.core_mhz / 1000, np.geomspace(0.5, 2000, 400)
        for phase, engine, cores in (
            ("prefill", "GEMM", hardware.gemm),
            ("decode", "GEMV", hardware.gemv),
        ):
            roof = np.minimum(intensity * hardware.peak_bytes_per_clock, cores.macs_per_clock) * ghz
            label = f"{engine} roof, {cores.macs_per_clock * ghz:.4g} GMAC/s"
            axes.plot(intensity, roof, color=_COLOURS[phase], linewidth=1, label=label)
            measured, limit = figures[phase], figures[phase]["roofline"]
            label = (
                f"{phase}: {measured['tokens_per_s']:,.0f} tokens/s, "
                f"{limit['share']:.0%} of the roof ({measured['cycles_source']})"
            )
            point = limit["macs"] / limit["least_bytes"], limit["macs"] / measured["cycles"] * ghz
            axes.plot(*point, "o", color=_COLOURS[phase], label=label)
        axes.set(xscale="log", yscale="log", xlabel="MACs a byte from DDR", ylabel="GMAC/s")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        axes.set_title(f"{name}, {hardware.clocks.core_mhz:g} MHz design target", fontsize=11)
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right", fontsize=9)


def plot_timeline(path: Path, phases: Mapping[str, Traces], clock_mhz: float) -> None:
    """The middle layer of each phase's first pass. Neighbouring instructions differ in shade."""
    with _figure(path, 9, 2 * len(phases)) as figure:
        for axes, (phase, traces) in zip(figure.subplots(len(phases)), phases.items(), strict=True):
            first = traces[0]
            every = list(events([first]))
            layer = max(event.label.layer or 0 for event in every) // 2
            own = [event for event in every if event.label.layer == layer]
            begin, end = min(it.start_cycle for it in own), max(it.end_cycle for it in own)
            bars: dict[str, list[tuple[float, float]]] = {track: [] for track in _TRACKS}
            for event in every:
                if event.end_cycle > begin and event.start_cycle < end:
                    bar = bars["SFU" if event.unit == Unit.VECTOR else event.opcode.name]
                    # Matmuls overlap, so each is drawn from where the one before it ends.
                    start_us = max(
                        (event.start_cycle - begin) / clock_mhz, sum(bar[-1]) if bar else 0
                    )
                    bar.append((start_us, (event.end_cycle - begin) / clock_mhz - start_us))
            used = [track for track in reversed(_TRACKS) if bars[track]]
            for row, track in enumerate(used):
                axes.broken_barh(bars[track], (row - 0.4, 0.8), facecolors=_SHADES)
            axes.set_yticks(range(len(used)), used)
            axes.set(
                xlim=(0, (end - begin) / clock_mhz),
                xlabel=f"µs at the {clock_mhz:g} MHz design target",
            )
            axes.set_title(f"{phase}, layer {layer} ({first[1].source})", loc="left", fontsize=11)
