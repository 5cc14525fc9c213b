"""A benchmark's roofline and timeline as SVG."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from twinmac.errors import TwinmacError
from twinmac.perf.roofline import memory_ceiling
from twinmac.perf.timeline import Run, Traces, events
from twinmac.spec.config import Hardware
from twinmac.spec.instruction import Unit

_STYLE: Any = {"text.parse_math": False, "svg.hashsalt": "twinmac", "svg.fonttype": "none"}
_COLOURS = {"prefill": "#1f77b4", "decode": "#d95f02"}
_TRACKS = ("GEMM", "GEMV", "LOAD", "SFU", "STORE")
_LETTER = 0.006
"""A label's width for each letter, as a share of the timeline's."""
_GAP_CLOCKS = 8
"""Instructions of one operation that follow within so many are one bar."""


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
    """Each phase under the roof of its engine, at the traffic that it really has."""
    with _figure(path, 6.4, 4.2) as figure:
        axes = figure.subplots()
        ghz, intensity = hardware.clocks.core_mhz / 1000, np.geomspace(0.5, 2000, 400)
        memory, bytes_per_clock = memory_ceiling(hardware)
        slope = f"{memory}, {bytes_per_clock * ghz:.3g} GB/s"
        for phase, colour in _COLOURS.items():
            measured, least = figures[phase], figures[phase]["roofline"]
            peak = least["macs_per_clock"]
            engine = "the array" if peak == hardware.gemm.macs_per_clock else "the GEMV cores"
            roof = np.minimum(intensity * bytes_per_clock, peak) * ghz
            label = f"{slope}, and {engine}, {peak * ghz:.4g} GMAC/s"
            axes.plot(intensity, roof, color=colour, linewidth=1, label=label)
            label = (
                f"{phase}: {measured['tokens_per_s']:,.0f} tokens/s ({measured['cycles_source']})"
            )
            point = least["macs"] / measured["ddr_bytes"], least["macs"] / measured["cycles"] * ghz
            axes.plot(*point, "o", color=colour, label=label)
        axes.set(xscale="log", yscale="log", xlabel="MACs a byte to or from DDR", ylabel="GMAC/s")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        axes.set_title(f"{name}, {hardware.clocks.core_mhz:g} MHz design target", fontsize=11)
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right", fontsize=8)


def plot_timeline(path: Path, phases: Mapping[str, Traces], clock_mhz: float) -> None:
    """The middle layer of each phase's first pass, with a colour for each operation."""
    from matplotlib import colormaps
    from matplotlib.patches import Patch

    palette = cycle([*map(colormaps["tab20"], range(20)), *map(colormaps["Set3"], range(12))])
    colours = defaultdict(lambda: next(palette))
    with _figure(path, 10, 2.2 * len(phases) + 0.6) as figure:
        for axes, (phase, traces) in zip(figure.subplots(len(phases)), phases.items(), strict=True):
            layer, length, tracks = _middle_layer(traces[0])
            for row, bars in enumerate(tracks.values()):
                places = [(start / clock_mhz, (end - start) / clock_mhz) for _, start, end in bars]
                shades = [colours[step] for step, _, _ in bars]
                axes.broken_barh(places, (row - 0.4, 0.8), facecolors=shades)
                for step, start, end in bars:
                    if end - start > (len(step) + 2) * _LETTER * length:
                        middle = (start + end) / 2 / clock_mhz
                        axes.text(middle, row, step, ha="center", va="center", fontsize=7)
            axes.set_yticks(range(len(tracks)), list(tracks))
            label = f"µs at the {clock_mhz:g} MHz design target"
            axes.set(xlim=(0, length / clock_mhz), xlabel=label)
            title = f"{phase}, layer {layer} ({traces[0].report.source})"
            axes.set_title(title, loc="left", fontsize=11)
        keys = [Patch(color=colour, label=step) for step, colour in colours.items()]
        figure.legend(handles=keys, loc="outside lower center", ncols=9, fontsize=8, frameon=False)


def _middle_layer(run: Run) -> tuple[int, int, dict[str, list[tuple[str, int, int]]]]:
    """Its number, its cycles, and each track's bars: an operation with its start and its end."""
    every = list(events([(run.program, run.report)]))
    layer = max(event.label.layer or 0 for event in every) // 2
    own = [event for event in every if event.label.layer == layer]
    begin, end = min(it.start_cycle for it in own), max(it.end_cycle for it in own)
    tracks: dict[str, list[tuple[str, int, int]]] = {track: [] for track in reversed(_TRACKS)}
    for event in every:
        if event.end_cycle > begin and event.start_cycle < end:
            bars = tracks["SFU" if event.unit == Unit.VECTOR else event.opcode.name]
            # Matmuls overlap, so each is drawn from where the one before it ends.
            start = max(event.start_cycle - begin, bars[-1][2] if bars else 0)
            if bars and bars[-1][0] == event.label.step and start - bars[-1][2] <= _GAP_CLOCKS:
                start = bars.pop()[1]
            bars.append((event.label.step, start, min(event.end_cycle, end) - begin))
    return layer, end - begin, {track: bars for track, bars in tracks.items() if bars}
