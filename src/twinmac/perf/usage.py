"""What a phase of a run took."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from twinmac.perf.timeline import Run

HOST_SLOWDOWN = 12
"""We assume that a core of the board takes this many times as long as one of a desktop."""


@dataclass
class Usage:
    tokens: int = 0
    passes: int = 0
    seconds: float = 0.0
    """Wall time on this machine."""
    host_seconds: float = 0.0
    """Of that, the time between an interrupt and the doorbell that follows straight on."""
    cycles: int = 0
    ddr_bytes: int = 0
    cycles_source: str | None = None
    """`None` until a device has run: the float model counts no cycles."""
    counters: Counter[str] = field(default_factory=Counter, repr=False)
    trace: bool = field(default=False, repr=False)
    """Whether a pass should record its instructions' times, which then go to `traces`."""
    traces: list[Run] = field(default_factory=list, repr=False)

    def add(self, run: Run, follows: bool = False) -> None:
        report = run.report
        self.passes += 1
        self.host_seconds += report.host_seconds if follows else 0
        self.cycles += report.cycles
        self.ddr_bytes += report.ddr_bytes
        self.cycles_source = report.source
        self.counters.update(report.counters)
        if report.spans is not None:
            self.traces.append(run)

    def __add__(self, other: "Usage") -> "Usage":
        names = ("tokens", "passes", "seconds", "host_seconds", "cycles", "ddr_bytes", "counters")
        sums = {name: getattr(self, name) + getattr(other, name) for name in names}
        return Usage(**sums, cycles_source=self.cycles_source or other.cycles_source)

    def figures(self, clock_mhz: float) -> dict[str, Any]:
        """As the commands' JSON has them. `tokens_per_s` is the device's own rate at that clock."""
        names = ("tokens", "passes", "cycles", "ddr_bytes", "seconds", "host_seconds")
        device_s = self.cycles / clock_mhz / 1e6
        host_s = self.host_seconds * (1 if self.cycles_source == "board" else HOST_SLOWDOWN)
        return {name: getattr(self, name) for name in (*names, "cycles_source")} | {
            "tokens_per_s": self.tokens / device_s if self.cycles else None,
            "tokens_per_s_with_host": self.tokens / (device_s + host_s) if self.cycles else None,
        }
