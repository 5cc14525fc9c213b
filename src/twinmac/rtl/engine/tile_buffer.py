"""The tiles that an engine is working on."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal, signed
from amaranth.lib import stream
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.choice import local_copy
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import Level
from twinmac.rtl.blocks.streams import delay, fire
from twinmac.rtl.interfaces import LINE_BITS
from twinmac.rtl.primitives.ram import BlockRam
from twinmac.spec.layout import BLOCK, GROUP
from twinmac.spec.weights import INT4

WEIGHT_BITS = 4
ACTIVATION = signed(8)
SUB_SCALE = signed(8)
WEIGHT_LINES = INT4.lines - 1
LINE_CHANNELS = BLOCK // WEIGHT_LINES
CHANNEL_BITS = GROUP * WEIGHT_BITS


class _Channel(Component):
    """One of a line's four channels, with its own copies of the controls to keep them near."""

    def __init__(self, depth: int) -> None:
        self.words = depth * WEIGHT_LINES
        super().__init__(
            {
                "sub_scales_next": In(1, init=1),
                "write_enable": In(1),
                "write_address": In(range(self.words)),
                "read_address": In(range(self.words)),
                "new_weights": In(CHANNEL_BITS),
                "new_sub_scales": In(WEIGHT_LINES * SUB_SCALE.width),
                "weights": Out(CHANNEL_BITS),
                "sub_scale": Out(SUB_SCALE.width),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        # The line of sub-scales waits here, and each line of weights is stored with its own.
        sub_scales = Signal.like(self.new_sub_scales, reset_less=True)
        with m.If(local_copy(m, self.sub_scales_next)):
            m.d.sync += sub_scales.eq(self.new_sub_scales)
        line = self.write_address[: exact_log2(WEIGHT_LINES)]
        word = Cat(self.new_weights, sub_scales.word_select(line, SUB_SCALE.width))
        m.submodules.ram = ram = BlockRam(len(word), self.words)
        m.d.comb += [
            ram.write_enable.eq(local_copy(m, self.write_enable)),
            ram.write_address.eq(local_copy(m, self.write_address)),
            ram.write_data.eq(delay(m, word, name="arrived")),
            ram.read_enable.eq(1),
            ram.read_address.eq(self.read_address),
            Cat(self.weights, self.sub_scale).eq(ram.read_data),
        ]
        return m


class TileBuffer(Component):
    """Takes tiles a line a clock, and keeps `depth` of them in block RAM to be read in any order.

    `tile` offers the place of each whole tile in turn. The tile stays there until `release` is
    high, with its last read or after it. `latency` clocks after `read_place` and `read_line`,
    `weights` and `sub_scales` hold the four channels of that line.
    """

    latency = BlockRam.primitive_latency

    def __init__(self, depth: int) -> None:
        self.depth = depth
        super().__init__(
            {
                "lines": In(stream.Signature(LINE_BITS)),
                "tile": Out(stream.Signature(range(depth))),
                "release": In(1),
                "read_place": In(range(depth)),
                "read_line": In(range(WEIGHT_LINES)),
                "weights": Out(LINE_BITS),
                "sub_scales": Out(LINE_CHANNELS * SUB_SCALE.width),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.held = held = Level(self.depth)
        m.submodules.offered = offered = Level(self.depth)
        place = Signal.like(self.read_place)
        line = Signal.like(self.read_line)
        at_sub_scales = Signal(init=1)
        at_last_line = Signal()
        arrives = fire(self.lines)
        m.d.comb += [
            self.lines.ready.eq(held.room),
            held.push.eq(self.lines.valid & at_last_line),  # a tile that has begun has room
            held.pop.eq(self.release),
            offered.push.eq(held.push),
            offered.pop.eq(fire(self.tile)),
            self.tile.valid.eq(offered.any),
        ]
        with m.If(arrives):
            m.d.sync += [at_sub_scales.eq(at_last_line), at_last_line.eq(line == WEIGHT_LINES - 2)]
            m.d.sync += [line.eq(line + ~at_sub_scales), place.eq(place + at_last_line)]
        with m.If(fire(self.tile)):
            m.d.sync += self.tile.payload.eq(self.tile.payload + 1)

        payload = self.lines.payload
        sub_scales = [payload.word_select(i, SUB_SCALE.width) for i in range(BLOCK)]
        for index in range(LINE_CHANNELS):
            m.submodules[f"channel_{index}"] = channel = _Channel(self.depth)
            m.d.comb += [
                channel.sub_scales_next.eq(Mux(arrives, at_last_line, at_sub_scales)),
                channel.write_enable.eq(arrives & ~at_sub_scales),
                channel.write_address.eq(Cat(line, place)),
                channel.read_address.eq(Cat(self.read_line, self.read_place)),
                channel.new_weights.eq(payload.word_select(index, CHANNEL_BITS)),
                channel.new_sub_scales.eq(Cat(sub_scales[index::LINE_CHANNELS])),
                self.weights.word_select(index, CHANNEL_BITS).eq(channel.weights),
                self.sub_scales.word_select(index, SUB_SCALE.width).eq(channel.sub_scale),
            ]
        return m
