"""The weight stream: reads what the matrix instructions need from DDR, far ahead of them."""

from typing import Any

from amaranth import Array, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import Fifo, Level
from twinmac.rtl.blocks.streams import delay, fire
from twinmac.rtl.blocks.walker import Walker
from twinmac.rtl.interfaces import INDEX_BITS, ArgumentRead, Faulting
from twinmac.rtl.memory.axi import ReadBurst
from twinmac.rtl.memory.bursts import BurstMaker, Segment, SegmentLookup
from twinmac.rtl.memory.lists import ListReader
from twinmac.spec.config import MemoryConfig
from twinmac.spec.instruction import ARGUMENTS
from twinmac.spec.isa import SEGMENTS
from twinmac.spec.layout import STRIPE_LINES

_OFFSET_BITS = Segment["length"].width + 1
"""One more than any segment needs: a stride cannot leap from inside one round to its start."""

Extent = data.StructLayout({"blocks": 16, "groups": 16, "lines": 15})
"""`blocks` × `groups` runs of `lines` lines."""

StreamJob = data.StructLayout(
    {
        "extent": Extent,
        "segment": range(SEGMENTS),
        "offset_lines": _OFFSET_BITS,
        "block_stride_lines": 16,
        "group_stride_lines": 16,
        "list_at": range(ARGUMENTS),
        "list_limit": 16,
        "lists_groups": 1,  # and not the blocks
        "paired": 1,
        "index": INDEX_BITS,
    }
)


def extent_walker(address_bits: tuple[int, ...] = ()) -> Walker:
    return Walker([field.width for _, field in Extent], address_bits)


class WeightStream(Component):
    """Asks for one line a clock, while the weight buffer has a place for it.

    Line `i` of a run's whole stream goes to port `i // STRIPE_LINES % ports`, wherever it lies in
    DDR. The weight buffer relies on that to put the ports' answers back in order. `freed` pulses
    for each line that leaves the buffer.
    """

    def __init__(self, config: MemoryConfig) -> None:
        self.config = config
        super().__init__(
            {
                "job": In(stream.Signature(StreamJob)),
                "segments": Out(SegmentLookup),
                "arguments": Out(ArgumentRead),
                "bursts": Out(stream.Signature(ReadBurst)).array(config.ports),
                "freed": In(1),
                "waits_for_room": Out(1),
                "fault": Out(Faulting),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        job, port_bits = self.job.payload, exact_log2(self.config.ports)
        m.submodules.walker = walker = extent_walker((_OFFSET_BITS,))
        m.submodules.maker = maker = BurstMaker(64, _OFFSET_BITS + 1, port_bits)
        m.submodules.lists = lists = ListReader(_OFFSET_BITS)
        wiring.connect(m, lists.arguments, wiring.flipped(self.arguments))
        m.submodules.reserved = reserved = Level(self.config.weight_buffer_lines, slack=2)
        m.submodules.queued = queued = Fifo(
            data.StructLayout({"burst": ReadBurst, "port": port_bits}), 16, maker.LATENCY + 3
        )

        # A job is steady for some clocks before it is offered. Its listed axis stands still in the
        # walker, and the list moves it.
        is_listed = delay(m, job.list_limit != 0, name="is_listed")
        own_strides = job.block_stride_lines, job.group_stride_lines
        strides = [
            Mux(is_listed & (job.lists_groups == axis), 0, it)
            for axis, it in enumerate(own_strides)
        ]
        extent = job.extent
        m.d.comb += [
            *walker.describe(
                (extent.blocks, extent.groups, extent.lines), (job.offset_lines, (*strides, 1))
            ),
            walker.job.valid.eq(self.job.valid),
            self.job.ready.eq(walker.job.ready),
            self.segments.number.eq(job.segment),
            lists.start.eq(fire(self.job) & is_listed),
            lists.job.repeats.eq(Mux(job.lists_groups, extent.blocks, 1)),
            lists.job.count.eq(Mux(job.lists_groups, extent.groups, extent.blocks)),
            lists.job.stride.eq(Mux(job.lists_groups, *reversed(own_strides))),
            lists.job.at.eq(job.list_at),
            lists.job.limit.eq(job.list_limit),
            lists.job.paired.eq(job.paired),
        ]
        listed, lists_groups, index = Signal(), Signal(), Signal(INDEX_BITS)
        with m.If(fire(self.job)):
            m.d.sync += [
                maker.segment.eq(self.segments.segment),
                listed.eq(is_listed),
                lists_groups.eq(job.lists_groups),
                index.eq(job.index),
            ]
        m.d.sync += self.fault.index.eq(index)

        position = Signal(exact_log2(STRIPE_LINES) + port_bits)
        in_stripe, port = (
            position[: exact_log2(STRIPE_LINES)],
            position[len(position) - port_bits :],
        )
        has_slack, distances = delay(m, reserved.has_slack & queued.has_slack), lists.distances
        moves_on = walker.last[2] & (walker.last[1] | lists_groups)
        m.d.sync += self.waits_for_room.eq(walker.step.valid & ~reserved.has_slack)
        m.d.comb += [
            walker.step.ready.eq(has_slack & (distances.valid | ~listed)),
            distances.ready.eq(has_slack & moves_on),
        ]
        with m.If(fire(walker.step)):
            m.d.sync += position.eq(position + 1)
        m.d.comb += [
            reserved.push.eq(fire(walker.step)),
            reserved.pop.eq(self.freed),
            maker.valid.eq(delay(m, fire(walker.step), reset=True)),
            maker.offset.eq(delay(m, walker.address() + Mux(listed, distances.payload, 0))),
            maker.ends.eq(delay(m, walker.last.all() | in_stripe.all())),
            maker.tag.eq(delay(m, port)),
            self.fault.valid.eq(maker.outside),
            queued.i.valid.eq(maker.burst_valid),
            queued.i.payload.burst.address.eq(maker.address),
            queued.i.payload.burst.more.eq(maker.more),
            queued.i.payload.port.eq(maker.burst_tag),
        ]

        # One register on the way out: a burst every other clock is plenty.
        held: Any = Signal.like(queued.o.payload, reset_less=True)
        holding = Signal()
        m.d.comb += queued.o.ready.eq(~holding)
        with m.If(~holding):
            m.d.sync += [holding.eq(queued.o.valid), held.eq(queued.o.payload)]
        with m.Elif(Array(out.ready for out in self.bursts)[held.port]):
            m.d.sync += holding.eq(0)
        for number, out in enumerate(self.bursts):
            m.d.comb += [out.valid.eq(holding & (held.port == number)), out.payload.eq(held.burst)]
        return m
