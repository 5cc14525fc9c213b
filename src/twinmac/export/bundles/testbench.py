"""Self-checking Verilog testbenches, and their vectors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinmac.export.bundles.bundle import render
from twinmac.rtl.standalone.axi_stream import NEVER_STALLS, Streams
from twinmac.spec.layout import ceil_div

Transfer = tuple[str, tuple[Any, ...]]
"""A stream's name without its `s_axis_` or `m_axis_`, and a value for each of its payload ports."""


def write_vectors(path: Path, values: Iterable[int], bits: int) -> None:
    """A file for `$readmemh`."""
    digits = ceil_div(bits, 4)
    path.write_text("".join(f"{value:0{digits}x}\n" for value in values), encoding="utf-8")


def split(values: bytes, size: int) -> list[int]:
    """Little-endian words of `size` bytes."""
    return [int.from_bytes(values[at : at + size], "little") for at in range(0, len(values), size)]


def pack(values: Iterable[Any], widths: Iterable[int]) -> int:
    """Two's complement fields side by side, the first lowest."""
    word = offset = 0
    for value, width in zip(values, widths, strict=True):
        word |= (int(value) & (1 << width) - 1) << offset
        offset += width
    return word


@dataclass(frozen=True)
class Stream:
    """Ports that move together, and the values that they carry in turn."""

    name: str
    fields: Mapping[str, int]
    """Each port's width."""
    values: Sequence[Sequence[int]]
    """For each transfer, a value for each of `fields`."""
    valid: str | None = None
    """Without one, a source gives a value in every clock."""
    ready: str | None = None

    @property
    def bits(self) -> int:
        return sum(self.fields.values())

    def connections(self) -> dict[str, str]:
        wires, offset = {}, 0
        for port, width in self.fields.items():
            wires[port] = f"{self.name}_data[{offset + width - 1}:{offset}]"
            offset += width
        handshake = {self.valid: f"{self.name}_valid", self.ready: f"{self.name}_ready"}
        return wires | {port: wire for port, wire in handshake.items() if port}


@dataclass(frozen=True)
class StreamTest:
    """Feeds `sources` to a block, with random stalls, and expects exactly `sinks` of it."""

    sources: Sequence[Stream]
    sinks: Sequence[Stream]
    clock: str = "clk"
    reset: str = "rst"
    """Active low if its name ends in `n`."""

    def write(self, top: str, folder: Path) -> None:
        reset = "!in_reset" if self.reset.endswith("n") else "in_reset"
        connections = {self.clock: "clk", self.reset: reset}
        streams = [*self.sources, *self.sinks]
        for stream in streams:
            connections |= stream.connections()
        values = {"top": top, "sources": self.sources, "sinks": self.sinks}
        render("stream_tb.v", folder / f"{top}_tb.v", connections=connections, **values)
        for stream in streams:
            words = (pack(value, stream.fields.values()) for value in stream.values)
            write_vectors(folder / f"{top}_{stream.name}.hex", words, stream.bits)


def with_last(name: str, values: Sequence[tuple[Any, ...]]) -> Iterator[Transfer]:
    """A job's transfers on a stream that has `tlast`."""
    for count, value in enumerate(values, 1):
        yield name, (*value, count == len(values))


def axi_stream_test(streams: Streams, transfers: Sequence[Transfer]) -> StreamTest:
    """For an `AxiStreamBlock`."""
    sources, sinks = [], []
    for port, pins in streams.items():
        direction, _, name = port.split("_")
        stream = Stream(
            name,
            {f"{port}_{pin}": bits for pin, bits in pins.items()},
            [values for stream_name, values in transfers if stream_name == name],
            valid=f"{port}_tvalid",
            ready=None if port in NEVER_STALLS else f"{port}_tready",
        )
        (sources if direction == "s" else sinks).append(stream)
    return StreamTest(sources, sinks, clock="aclk", reset="aresetn")
