"""Cuts a GEMM job into passes, and each pass into steps.

A *pass* takes every row of the job past one set of weights: `height` values of the group (a
*part*) for `width` pairs of channels (a *stripe*). A *step* is one row for each array.
"""

from typing import Any

from amaranth import Cat, Module, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.streams import fire
from twinmac.rtl.blocks.walker import Walker
from twinmac.rtl.engine.sequencing import sequencer_ports
from twinmac.rtl.engine.tile_buffer import WEIGHT_LINES
from twinmac.spec.config import ROWS_PER_ARRAY, GemmConfig
from twinmac.spec.layout import BLOCK, GROUP

PAIRS = BLOCK // 2
TILE_PLACES = 4


def step_layout(config: GemmConfig) -> data.StructLayout:
    return data.StructLayout(
        {
            "valid": 1,
            "load": 1,  # the first step of a pass
            "first": 1,  # its sums start from zero
            "last": 1,  # its sums are finished, and go to `slot`
            "fills": 1,  # and with them, all of that slot
            "part": range(GROUP // config.height),
            "stripe": range(PAIRS // config.width),
            "index": range(ROWS_PER_ARRAY),
            "slot": range(ROWS_PER_ARRAY),
            "last_array": range(config.arrays),
        }
    )


def fetch_layout(config: GemmConfig) -> data.StructLayout:
    parts = GROUP // config.height
    return data.StructLayout(
        {"place": range(TILE_PLACES), "line": range(WEIGHT_LINES), "part": range(parts)}
    )


class Sequencer(Component):
    """Starts a step in each clock that has its activations, and a pass every `load_clocks`.

    `take` and `present` are the activation ports' handshake. A clock after each transfer `step`
    describes it. From a pass's first step on, `fetch` names the lines of its weights, one a clock.
    No accumulator is visited twice within `revisit_clocks`.
    """

    def __init__(self, config: GemmConfig, job: data.Layout, revisit_clocks: int) -> None:
        self.config, self.revisit_clocks = config, revisit_clocks
        super().__init__(
            {
                **sequencer_ports(job, TILE_PLACES, config.arrays),
                "step": Out(step_layout(config)),
                "fetch": Out(fetch_layout(config)),
            }
        )

    def _passes(self, m: Module, idle: Value) -> Any:
        """A registered stream of the passes whose tiles have arrived."""
        config, job = self.config, self.job.payload
        parts, stripes = GROUP // config.height, PAIRS // config.width
        counts = (job.blocks, job.tiles, parts, stripes)
        bits = (len(job.blocks), len(job.tiles), parts.bit_length(), stripes.bit_length())
        m.submodules.walker = walker = Walker(bits, bits[2:])
        _, last_tile, last_part, last_stripe = walker.last
        m.d.comb += walker.describe(counts, (0, (0, 0, 1, 0)), (0, (0, 0, 0, 1)))
        m.d.comb += [walker.job.valid.eq(self.job.valid), self.job.ready.eq(walker.job.ready)]
        last_row = Signal(range(config.max_rows), reset_less=True)
        with m.If(self.job.ready):
            m.d.sync += last_row.eq(job.rows - 1)
        array_bits = exact_log2(config.arrays)
        last_index = last_row[array_bits:]

        fields = {"place": range(TILE_PLACES), "last_index": len(last_index)}
        flags = dict.fromkeys(("reserves", "releases", "short"), 1)
        layout = data.StructLayout({"step": step_layout(config), **fields, **flags})
        passes: Any = stream.Signature(layout).create()
        m.d.comb += [
            walker.step.ready.eq(self.tile.valid & ~passes.valid),
            self.tile.ready.eq(walker.step.valid & ~passes.valid & last_part & last_stripe),
        ]
        first = Signal(init=1)
        first_stripe = Signal(init=1)
        last = last_tile & last_part
        with m.If(fire(walker.step)):
            m.d.sync += [passes.valid.eq(1), first_stripe.eq(last_stripe)]
            with m.If(last_stripe):
                m.d.sync += first.eq(last)
        with m.Elif(passes.ready):
            m.d.sync += passes.valid.eq(0)
        with m.If(~passes.valid):
            new = passes.payload
            m.d.sync += [
                new.step.first.eq(first),
                new.step.last.eq(last),
                new.step.fills.eq(last & last_stripe),
                new.step.part.eq(walker.address(0)),
                new.step.stripe.eq(walker.address(1)),
                new.step.last_array.eq(last_row[:array_bits]),
                new.place.eq(self.tile.payload),
                new.last_index.eq(last_index),
                new.reserves.eq(last & first_stripe),
                new.releases.eq(last_part & last_stripe),
                new.short.eq(last_index + 1 < self.revisit_clocks),
            ]
        m.d.sync += self.starved.eq(walker.step.valid & ~self.tile.valid & ~passes.valid & idle)
        return passes

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config = self.config
        running = Signal()
        fetching = Signal()
        passes = self._passes(m, idle=~running & ~fetching)

        # The steps of the present pass.
        now: Any = Signal.like(passes.payload, reset_less=True)
        index = Signal.like(now.last_index, reset_less=True)
        left = Signal.like(now.last_index, reset_less=True)
        opens = Signal()
        closes = Signal(reset_less=True)
        may_fetch = Signal(init=1)
        cooling = Signal(self.revisit_clocks - 2)
        needed = Cat(~closes | (array <= now.step.last_array) for array in range(config.arrays))
        allowed = Signal()
        issue = Signal()
        start = Signal()
        m.d.comb += [
            allowed.eq(running & (may_fetch | ~opens) & (self.room | ~now.reserves)),
            issue.eq(allowed & (self.present | ~needed).all()),
            self.reserve.eq(issue & now.reserves),
            passes.ready.eq(~running & ~cooling.any() | issue & closes & ~now.short),
            start.eq(fire(passes)),
        ]
        for array in range(config.arrays):
            others = (self.present | ~needed | 1 << array).all()
            m.d.comb += self.take[array].eq(allowed & needed[array] & others)
        m.d.sync += cooling.eq(Cat(issue & now.short, cooling))
        with m.If(start):
            last_index = passes.payload.last_index
            m.d.sync += [now.eq(passes.payload), running.eq(1), opens.eq(1)]
            m.d.sync += [index.eq(0), left.eq(last_index), closes.eq(last_index == 0)]
        with m.Elif(issue):
            m.d.sync += [running.eq(~closes), opens.eq(0)]
            m.d.sync += [index.eq(index + 1), left.eq(left - 1), closes.eq(left == 1)]

        first_slot = Signal.like(self.step.slot)
        with m.If(issue & closes & now.step.fills):
            m.d.sync += first_slot.eq(first_slot + index + 1)
        m.d.sync += [
            self.step.eq(now.step),
            self.step.valid.eq(issue),
            self.step.load.eq(issue & opens),
            self.step.index.eq(index),
            self.step.slot.eq(first_slot + index),
        ]
        with m.If(~closes):
            m.d.sync += self.step.last_array.eq(config.arrays - 1)

        # The weights follow a pass's first step, whatever holds up its others.
        lines = config.load_clocks
        line = self.fetch.line[: exact_log2(lines)]
        releases = Signal(reset_less=True)
        m.d.comb += self.release.eq(fetching & may_fetch & releases)
        with m.If(may_fetch):
            m.d.sync += [
                fetching.eq(issue & opens),
                may_fetch.eq(~(issue & opens) | (lines == 1)),
                releases.eq(now.releases),
                self.fetch.place.eq(now.place),
                self.fetch.line.eq(now.step.stripe.shift_left(exact_log2(lines))),
                self.fetch.part.eq(now.step.part),
            ]
        with m.Else():
            m.d.sync += [line.eq(line + 1), may_fetch.eq(line == max(lines - 2, 0))]
        return m
