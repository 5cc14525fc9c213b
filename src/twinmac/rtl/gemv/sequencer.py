"""Shares a GEMV job among the cores.

A *pass* takes one tile past the rows that the cores hold: one row in all of them (row-parallel),
or a row each (head-parallel). It covers the group in *parts* of `lanes` values, and each part a
line at a time. A *step* is one clock of that: row-parallel cores take neighbouring channels of
the line, and head-parallel cores the same one.
"""

from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import Out

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.streams import fire
from twinmac.rtl.blocks.walker import Walker
from twinmac.rtl.engine.sequencing import sequencer_ports
from twinmac.rtl.engine.tile_buffer import LINE_CHANNELS, WEIGHT_LINES
from twinmac.spec.config import GEMV_MAX_ROWS, GemvConfig
from twinmac.spec.layout import GROUP

TILE_PLACES = 4
"""With two, a tile could not arrive in the 16 clocks that the one before it takes."""

Sharing = data.StructLayout({"head_parallel": 1, "last_core": range(LINE_CHANNELS)})
"""How the cores share a pass. Those after `last_core` rest."""


def step_layout(config: GemvConfig) -> data.StructLayout:
    return data.StructLayout(
        {
            "valid": 1,
            "load": 1,  # the first step of a part
            "first": 1,  # its sums start from zero
            "last": 1,  # its sums are finished, and go to `slot`
            "part": range(GROUP // config.lanes),
            "channel": range(LINE_CHANNELS),
            "line": range(WEIGHT_LINES),
            "index": range(GEMV_MAX_ROWS),  # of the pass, within its tile
            "slot": range(GEMV_MAX_ROWS),
        }
    )


class Sequencer(Component):
    """Gives one `step` a clock, with no gap between passes.

    While a pass runs, the words of the next are taken from L1 (`take` and `present`): bit `i` of
    `stage` is high with the word for core `i`. The cores must have read their last part
    `hold_clocks` after its first step. `fills` marks the step that finishes a slot of results.
    """

    def __init__(self, config: GemvConfig, job: data.Layout, hold_clocks: int) -> None:
        self.config, self.hold_clocks = config, hold_clocks
        super().__init__(
            {
                **sequencer_ports(job, TILE_PLACES, 1),
                "stage": Out(config.cores),
                "step": Out(step_layout(config)),
                "place": Out(range(TILE_PLACES)),
                "sharing": Out(Sharing),
                "fills": Out(1),
            }
        )

    def _passes(self, m: Module, unstage: Value) -> Any:
        """A registered stream of the passes whose tile and activations have arrived."""
        cores, job = self.config.cores, self.job.payload
        counts = (job.blocks, job.tiles, job.rows)
        m.submodules.walker = walker = Walker([len(count) for count in counts])
        _, last_tile, last_row = walker.last
        m.d.comb += walker.describe(counts)
        m.d.comb += [walker.job.valid.eq(self.job.valid), self.job.ready.eq(walker.job.ready)]
        sharing: Any = Signal(Sharing, reset_less=True)
        with m.If(self.job.ready):
            exist = (job.cores != 0) & (job.cores <= cores)
            m.d.sync += sharing.last_core.eq(Mux(exist, job.cores - 1, cores - 1))
            m.d.sync += sharing.head_parallel.eq(job.head_parallel)

        flags = dict.fromkeys(("first", "last", "releases"), 1)
        fields = {"place": range(TILE_PLACES), "index": range(GEMV_MAX_ROWS), "sharing": Sharing}
        passes: Any = stream.Signature(data.StructLayout(flags | fields)).create()
        staged = Signal()
        first = Signal(init=1)
        core = Signal.like(sharing.last_core)
        index = Signal(range(GEMV_MAX_ROWS))
        allowed = ~staged & self.tile.valid & (self.room | ~last_tile)
        moves = Signal()
        closes = Signal()
        m.d.comb += [
            walker.step.ready.eq(allowed & self.present),
            self.take.eq(allowed & walker.step.valid),
            moves.eq(fire(walker.step)),
            closes.eq(~sharing.head_parallel | (core == sharing.last_core) | last_row),
            self.tile.ready.eq(moves & last_row),
            self.reserve.eq(moves & closes & last_tile),
        ]
        wanted = Cat(~sharing.head_parallel | (core == other) for other in range(cores))
        m.d.comb += self.stage.eq(Mux(moves, wanted, 0))
        with m.If(passes.ready):
            m.d.sync += passes.valid.eq(0)
        with m.If(unstage):
            m.d.sync += staged.eq(0)
        with m.If(moves):
            m.d.sync += core.eq(Mux(closes, 0, core + 1))
            with m.If(closes):
                m.d.sync += [
                    staged.eq(1),
                    passes.valid.eq(1),
                    index.eq(Mux(last_row, 0, index + 1)),
                ]
            with m.If(last_row):
                m.d.sync += first.eq(last_tile)
        with m.If(~staged):
            new = passes.payload
            m.d.sync += [
                new.first.eq(first),
                new.last.eq(last_tile),
                new.releases.eq(last_row),
                new.place.eq(self.tile.payload),
                new.index.eq(index),
                new.sharing.head_parallel.eq(sharing.head_parallel),
                new.sharing.last_core.eq(Mux(sharing.head_parallel, core, sharing.last_core)),
            ]
        m.d.sync += self.starved.eq(
            walker.step.valid & ~self.tile.valid & ~staged & ~self.step.valid
        )
        return passes

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        step = self.step
        unstage = Signal()
        passes = self._passes(m, unstage)
        new = passes.payload

        last = Signal(reset_less=True)
        releases = Signal(reset_less=True)
        stride = Signal(range(LINE_CHANNELS + 1), reset_less=True)
        last_line = Signal()
        last_part = step.part.all()
        ends_line = Signal()
        ends_pass = Signal()
        m.d.comb += [
            ends_line.eq(step.channel + stride >= LINE_CHANNELS),
            ends_pass.eq(ends_line & last_line & last_part),
            passes.ready.eq(~step.valid | ends_pass),
        ]
        m.d.sync += [self.release.eq(ends_pass & releases), step.load.eq(0)]
        m.d.comb += self.fills.eq(ends_pass & last)
        holding = Signal(self.hold_clocks)
        m.d.sync += holding.eq(Cat(step.load & last_part, holding))
        m.d.comb += unstage.eq(holding[-1])

        with m.If(step.valid):
            m.d.sync += step.channel.eq(Mux(ends_line, 0, step.channel + stride))
            with m.If(ends_line):
                m.d.sync += [
                    step.line.eq(step.line + 1),
                    last_line.eq(step.line == WEIGHT_LINES - 2),
                ]
            with m.If(ends_line & last_line):
                next_part = (step.part + 1)[: len(step.part)]
                m.d.sync += [step.part.eq(next_part), step.load.eq(1), step.first.eq(0)]
                m.d.sync += step.last.eq(last & next_part.all())
        with m.If(self.fills):
            m.d.sync += step.slot.eq(step.slot + 1)
        with m.If(passes.ready):
            m.d.sync += [
                step.valid.eq(passes.valid),
                step.load.eq(passes.valid),
                step.first.eq(new.first),
                step.last.eq(new.last & (len(step.part) == 0)),
                step.index.eq(new.index),
                self.place.eq(new.place),
                self.sharing.eq(new.sharing),
                last.eq(new.last),
                releases.eq(new.releases),
                stride.eq(Mux(new.sharing.head_parallel, 1, new.sharing.last_core + 1)),
            ]
        return m
