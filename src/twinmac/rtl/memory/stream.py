"""The weight stream: reads what the matrix instructions need from DDR, far ahead of them."""

from typing import Any

from amaranth import Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import Fifo, Level
from twinmac.rtl.blocks.resets import add_with_own_reset
from twinmac.rtl.blocks.streams import delay, fire
from twinmac.rtl.blocks.walker import Walker
from twinmac.rtl.interfaces import INDEX_BITS, ArgumentRead, Faulting
from twinmac.rtl.memory.axi import ReadBurst
from twinmac.rtl.memory.bursts import BurstMaker, Segment, SegmentLookup
from twinmac.rtl.memory.lists import ListReader
from twinmac.rtl.memory.stripes import LEAD_LINES, STRIPE_SHIFT, Stripes
from twinmac.spec.config import MemoryConfig
from twinmac.spec.instruction import ARGUMENTS
from twinmac.spec.isa import SEGMENTS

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

    The weight buffer deals the `Stripes` too, and so puts the ports' answers back in order. `freed`
    pulses for each line that leaves it. A port that owes more than `lead_lines` gets no new burst
    and holds up the others, which keeps them all near one place in DDR.
    """

    def __init__(self, config: MemoryConfig) -> None:
        self.config = config
        super().__init__(
            {
                "job": In(stream.Signature(StreamJob)),
                "segments": Out(SegmentLookup),
                "arguments": Out(ArgumentRead),
                "bursts": Out(stream.Signature(ReadBurst)).array(config.ports),
                "stripe_shift": In(STRIPE_SHIFT),
                "lead_lines": In(LEAD_LINES),
                "landed": In(config.ports),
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
        add_with_own_reset(m, "lists", lists := ListReader(_OFFSET_BITS))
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
        listed = Signal()
        lists_groups = Signal()
        index = Signal(INDEX_BITS)
        with m.If(fire(self.job)):
            m.d.sync += [
                maker.segment.eq(self.segments.segment),
                listed.eq(is_listed),
                lists_groups.eq(job.lists_groups),
                index.eq(job.index),
            ]
        m.d.sync += self.fault.index.eq(index)

        m.submodules.stripes = stripes = Stripes(self.config.ports)
        has_slack, distances = (
            delay(m, reserved.has_slack & queued.has_slack, name="has_slack"),
            lists.distances,
        )
        moves_on = walker.last[2] & (walker.last[1] | lists_groups)
        m.d.sync += self.waits_for_room.eq(walker.step.valid & ~reserved.has_slack)
        m.d.comb += [
            walker.step.ready.eq(has_slack & (distances.valid | ~listed)),
            distances.ready.eq(has_slack & moves_on),
        ]
        m.d.comb += [
            reserved.push.eq(fire(walker.step)),
            reserved.pop.eq(self.freed),
            stripes.shift.eq(self.stripe_shift),
            stripes.step.eq(fire(walker.step)),
            maker.valid.eq(delay(m, fire(walker.step), name="stepped", reset=True)),
            maker.offset.eq(
                delay(m, walker.address() + Mux(listed, distances.payload, 0), name="offset")
            ),
            maker.ends.eq(delay(m, walker.last.all() | stripes.ends, name="ends")),
            maker.tag.eq(delay(m, stripes.port, name="port")),
            self.fault.valid.eq(maker.outside),
            queued.i.valid.eq(maker.burst_valid),
            queued.i.payload.burst.address.eq(maker.address),
            queued.i.payload.burst.more.eq(maker.more),
            queued.i.payload.port.eq(maker.burst_tag),
        ]

        # One register on the way out: a burst every other clock is plenty.
        held: Any = Signal(ReadBurst, reset_less=True)
        holding = Signal(self.config.ports)
        new = queued.o.payload
        m.d.comb += queued.o.ready.eq(~holding.any())
        with m.If(queued.o.ready):
            m.d.sync += [holding.eq(queued.o.valid << new.port), held.eq(new.burst)]
        for number, out in enumerate(self.bursts):
            owed = Signal(range(2 * len(LEAD_LINES)), name=f"owed_{number}")
            asked = Signal(3, name=f"asked_{number}")
            may_ask = delay(m, owed <= self.lead_lines, name=f"may_ask_{number}")
            m.d.comb += [
                out.valid.eq(holding[number] & may_ask),
                out.payload.eq(held),
            ]
            m.d.sync += [asked.eq(0), owed.eq(owed + asked - self.landed[number])]
            with m.If(fire(out)):
                m.d.sync += [holding[number].eq(0), asked.eq(held.more + 1)]
        return m
