"""The files that `bench` and `estimate` write beside their figures."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from twinmac.host.outputs import writing_file, writing_folder
from twinmac.perf.plots import plot_roofline, plot_timeline, require_matplotlib
from twinmac.perf.timeline import TRACE_SIGNATURE, write_trace
from twinmac.perf.usage import Usage
from twinmac.spec.config import Hardware

_PLOTS = ("roofline.svg", "timeline.svg")


@contextmanager
def pictures(
    trace: str | Path | None, plot: str | Path | None
) -> Iterator[Callable[[str, dict[str, Any], Hardware, Usage, Usage], None]]:
    """Refuses at once what cannot be written, and gives a function that draws a model's phases."""
    if plot:
        require_matplotlib()
    with ExitStack() as outputs:
        folder = plot and outputs.enter_context(writing_folder(Path(plot), _PLOTS))
        file = trace and outputs.enter_context(writing_file(Path(trace), TRACE_SIGNATURE))

        def draw(
            name: str, figures: dict[str, Any], hardware: Hardware, prefill: Usage, decode: Usage
        ) -> None:
            clock_mhz = hardware.clocks.core_mhz
            if file:
                write_trace(file, prefill.traces + decode.traces, clock_mhz)
            if folder:
                roofline, timeline = (folder / it for it in _PLOTS)
                plot_roofline(roofline, name, figures, hardware)
                phases = {"prefill": prefill.traces, "decode": decode.traces}
                plot_timeline(timeline, phases, clock_mhz)

        yield draw
