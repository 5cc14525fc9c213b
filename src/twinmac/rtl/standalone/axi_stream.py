"""A block whose ports are AXI4-Stream."""

from typing import Any

from amaranth import Cat, ClockDomain, Module
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.component import Component

Streams = dict[str, dict[str, int]]
"""The widths of each stream's payload ports. Those of `s_axis_*` are inputs."""

NEVER_STALLS = ("m_axis_largest",)
"""Streams without `tready`."""


class AxiStreamBlock(Component):
    """Has `aclk`, a synchronous `aresetn`, and the ports of `streams`."""

    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        ports = {"aclk": In(1), "aresetn": In(1)}
        for name, payload in streams.items():
            forward, back = (In, Out) if name.startswith("s_") else (Out, In)
            ports |= {f"{name}_{pin}": forward(bits) for pin, bits in payload.items()}
            ports[f"{name}_tvalid"] = forward(1)
            if name not in NEVER_STALLS:
                ports[f"{name}_tready"] = back(1)
        super().__init__(ports)

    def clocked_module(self) -> Module:
        m = Module()
        domain: Any = ClockDomain("sync")
        m.domains += domain
        m.d.comb += [domain.clk.eq(self.aclk), domain.rst.eq(~self.aresetn)]
        return m

    def expose(self, m: Module, name: str, inner: Any) -> None:
        """Join the ports of `name` to an Amaranth stream, whose payload has them side by side."""
        payload = Cat(getattr(self, f"{name}_{pin}") for pin in self.streams[name])
        wires = [(payload, inner.payload), (getattr(self, f"{name}_tvalid"), inner.valid)]
        if name not in NEVER_STALLS:
            wires.append((inner.ready, getattr(self, f"{name}_tready")))
        m.d.comb += [b.eq(a) if name.startswith("s_") else a.eq(b) for a, b in wires]


def let_through(m: Module, source: Any, sink: Any, allowed: Any) -> Any:
    """Join two streams' handshakes while `allowed`. Returns whether both are willing."""
    m.d.comb += [sink.valid.eq(source.valid & allowed), source.ready.eq(sink.ready & allowed)]
    return source.valid & sink.ready
