"""From offsets in a segment to checked AXI bursts."""

from typing import Any

from amaranth import Cat, Module, Signal
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.pipeline import Pipeline, WithReset
from twinmac.spec.isa import SEGMENTS
from twinmac.spec.layout import BURST_BYTES, LINE_BYTES
from twinmac.spec.registers import ADDRESS_BITS

_LINE_SHIFT = exact_log2(LINE_BYTES)

Segment = data.StructLayout({"base": ADDRESS_BITS - _LINE_SHIFT, "length": 32 - _LINE_SHIFT})
"""Both in lines."""

SegmentLookup = wiring.Signature({"number": Out(range(SEGMENTS)), "segment": In(Segment)})
"""`segment` is one LUT memory from `number`."""


class BurstMaker(Component):
    """Gathers consecutive units (lines or words) of a segment into bursts, without stalling.

    A burst ends at a unit given with `ends`, before one that
    does not follow on, and at each multiple of `BURST_BYTES`, so none crosses 4 KiB. The first unit
    outside the segment pulses `outside` a clock later, and from then on no burst leaves until a
    reset. `burst_valid` comes `LATENCY` clocks after a burst's last unit if that is known to be so.
    Its `burst_tag` is its first unit's `tag`.
    """

    LATENCY = 3

    def __init__(self, unit_bytes: int, offset_bits: int, tag_bits: int = 0) -> None:
        self.shift = exact_log2(LINE_BYTES // unit_bytes)
        super().__init__(
            {
                "segment": In(Segment),
                "valid": In(1),
                "offset": In(offset_bits),
                "ends": In(1),
                "tag": In(tag_bits),
                "outside": Out(1),
                "burst_valid": Out(1),
                "address": Out(ADDRESS_BITS - exact_log2(unit_bytes)),
                "more": Out(range(BURST_BYTES // unit_bytes)),
                "burst_tag": Out(tag_bits),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        p = Pipeline(m, valid=WithReset(self.valid), ends=self.ends, tag=self.tag)
        p.put(offset=self.offset)
        following = Signal.like(p.offset, reset_less=True)
        with m.If(p.valid):
            m.d.sync += following.eq(p.offset + 1)
        p.clock(
            address=((self.segment.base << self.shift) + p.offset)[: len(self.address)],
            beyond=p.offset[self.shift :] >= self.segment.length,
            jumps=p.offset != following,
        )

        # The burst in hand leaves when it is `closed`, or when a unit comes that jumps.
        address, more, tag = (
            Signal.like(it, name=f"open_{it.name}", reset_less=True)
            for it in (self.address, self.more, self.tag)
        )
        is_open = Signal()
        closed = Signal()
        blocked = Signal()
        ends = p.ends | p.address[: len(more)].all()
        m.d.comb += self.outside.eq(p.valid & p.beyond)
        m.d.sync += [
            closed.eq(p.valid & ends),
            self.burst_valid.eq((closed | is_open & p.valid & p.jumps) & ~blocked),
            Cat(self.address, self.more, self.burst_tag).eq(Cat(address, more, tag)),
        ]
        with m.If(p.valid):
            m.d.sync += [blocked.eq(blocked | p.beyond), is_open.eq(~ends), more.eq(more + 1)]
            with m.If(~is_open | p.jumps):
                m.d.sync += [address.eq(p.address), more.eq(0), tag.eq(p.tag)]
        return m
