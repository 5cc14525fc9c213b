"""When each instruction ran, and the same as a trace that Perfetto opens."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from twinmac.spec.instruction import INSTRUCTION_BYTES, Unit
from twinmac.spec.isa import FORMATS, Opcode
from twinmac.spec.program import Arguments, Label, Program, Report, Spans

TRACE_SIGNATURE = rb'\{"traceEvents": \[\{"ph": "M", [^}]*"args": \{"name": "NPU: '
_LANES_PER_UNIT = 100


class Run(NamedTuple):
    program: Program
    arguments: Arguments
    report: Report

    @property
    def spans(self) -> Spans:
        assert self.report.spans is not None
        return self.report.spans


Traces = Sequence[Run]


class Event(NamedTuple):
    instruction: int
    opcode: Opcode
    label: Label
    start_cycle: int
    end_cycle: int

    @property
    def unit(self) -> Unit:
        return Unit(FORMATS[self.opcode].unit)


def events(passes: Iterable[tuple[Program, Report]]) -> Iterator[Event]:
    """The instructions of some passes, each pass following straight on from the last."""
    offset = 0
    for program, report in passes:
        for index, start, end in () if report.spans is None else report.spans.tolist():
            opcode = Opcode(program.code[index * INSTRUCTION_BYTES])
            yield Event(index, opcode, program.labels[index], offset + start, offset + end)
        offset += report.cycles


def write_trace(path: Path, traces: Traces, clock_mhz: float) -> None:
    """Chrome's trace format. Slices of one track must nest, so overlapping ones get lanes."""
    lanes: dict[Unit, list[int]] = {unit: [] for unit in Unit}
    sources = " and then ".join(dict.fromkeys(it.report.source for it in traces))
    records = [_name("process_name", 0, f"NPU: {sources} cycles, {clock_mhz:g} MHz design target")]
    for event in events((it.program, it.report) for it in traces):
        ends = lanes[event.unit]
        lane = next((i for i, end in enumerate(ends) if end <= event.start_cycle), len(ends))
        track = 1 + event.unit * _LANES_PER_UNIT + lane
        if lane == len(ends):
            records.append(_name("thread_name", track, event.unit.name.lower()))
        ends[lane : lane + 1] = [event.end_cycle]
        # Perfetto counts whole nanoseconds.
        start_ns, end_ns = (round(cycle * 1000 / clock_mhz) for cycle in event[-2:])
        details = {"instruction": event.instruction, "layer": event.label.layer}
        records.append(
            {
                "ph": "X",
                "name": f"{event.opcode.name} {event.label.step}",
                "pid": 1,
                "tid": track,
                "ts": start_ns / 1000,
                "dur": (end_ns - start_ns) / 1000,
                "args": details | {"cycles": event.end_cycle - event.start_cycle},
            }
        )
    path.write_text(json.dumps({"traceEvents": records, "displayTimeUnit": "ns"}))


def _name(kind: str, track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": 1, "tid": track, "args": {"name": name}}
