"""What a phase of a run took."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from twinmac.spec.program import Program, Report


@dataclass
class Usage:
    tokens: int = 0
    passes: int = 0
    seconds: float = 0.0
    """Wall time on this machine."""
    cycles: int = 0
    ddr_bytes: int = 0
    cycles_source: str | None = None
    """`None` until a device has run: the float model counts no cycles."""
    counters: Counter[str] = field(default_factory=Counter, repr=False)
    trace: bool = field(default=False, repr=False)
    """Whether a pass should record its instructions' times, which then go to `traces`."""
    traces: list[tuple[Program, Report]] = field(default_factory=list, repr=False)

    def add(self, program: Program, report: Report) -> None:
        self.passes += 1
        self.cycles += report.cycles
        self.ddr_bytes += report.ddr_bytes
        self.cycles_source = report.source
        self.counters.update(report.counters)
        if report.spans:
            self.traces.append((program, report))

    @contextmanager
    def stopwatch(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start

    def figures(self, clock_mhz: float) -> dict[str, Any]:
        """As the commands' JSON has them. `tokens_per_s` is the device's rate at that clock."""
        rate = self.tokens * clock_mhz * 1e6 / self.cycles if self.cycles else None
        names = ("tokens", "passes", "cycles", "ddr_bytes", "seconds", "cycles_source")
        return {name: getattr(self, name) for name in names} | {"tokens_per_s": rate}
