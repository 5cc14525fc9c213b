"""Reads a matmul's activations from L2, in the order in which an engine takes them."""

from typing import Any

from amaranth import Module
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import Fifo
from twinmac.rtl.blocks.streams import delay, fire
from twinmac.rtl.blocks.walker import Walker
from twinmac.rtl.interfaces import INDEX_BITS, L2_ADDRESS_BITS, instruction_layout, of_weights
from twinmac.spec.isa import MATMUL


class ActivationReader(Component):
    """The addresses of rows `port`, `port + ports`, … for each pass of each tile.

    Hold `matmul` from a clock before `start`, and keep at most `depth` matmuls under way. `index`
    names the instruction of the last address.
    """

    def __init__(self, passes_per_tile: int, port: int, ports: int, depth: int) -> None:
        self.passes_per_tile, self.port, self.ports, self.depth = (
            passes_per_tile,
            port,
            ports,
            depth,
        )
        super().__init__(
            {
                "matmul": In(instruction_layout(MATMUL)),
                "start": In(1),
                "address": Out(stream.Signature(L2_ADDRESS_BITS)),
                "index": Out(INDEX_BITS),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        matmul, passes = self.matmul, self.passes_per_tile
        counts = (16, len(matmul.groups), (2 * passes).bit_length(), 9)
        m.submodules.walker = walker = Walker(counts, (L2_ADDRESS_BITS,))
        m.submodules.jobs = jobs = Fifo(
            data.StructLayout({"walk": walker.job.payload.shape(), "index": INDEX_BITS}), self.depth
        )

        port_bits = exact_log2(self.ports)
        rows = (matmul.rows + (self.ports - 1 - self.port)) >> port_bits
        skipped = sum(matmul.src_pitch << bit for bit in range(port_bits) if self.port >> bit & 1)
        repeats = of_weights(matmul, lambda form: form.tiles * passes)
        m.d.comb += [
            *walker.describe(
                (matmul.blocks, matmul.groups, repeats, delay(m, rows, name="rows")),
                (
                    delay(m, matmul.src_reg + skipped, name="first_word"),
                    (0, 1, 0, matmul.src_pitch << port_bits),
                ),
                into=jobs.i.payload.walk,
            ),
            jobs.i.payload.index.eq(matmul.index),
            jobs.i.valid.eq(self.start & delay(m, matmul.rows > self.port, name="has_rows")),
            walker.job.payload.eq(jobs.o.payload.walk),
            walker.job.valid.eq(jobs.o.valid),
            jobs.o.ready.eq(walker.job.ready),
            self.address.payload.eq(walker.address()),
            self.address.valid.eq(walker.step.valid),
            walker.step.ready.eq(self.address.ready),
        ]
        with m.If(fire(walker.job)):
            m.d.sync += self.index.eq(jobs.o.payload.index)
        return m
