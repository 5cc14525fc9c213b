"""Which values of each word are live."""

from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.pipeline import Pipeline, WithReset
from twinmac.rtl.interfaces import flag, instruction_layout
from twinmac.spec.isa import MAX_COUNT, VECTOR, VectorFlags

_PARTS = 6


def _ones(bits: Value) -> Value:
    """How many of up to six bits are set, as a table: one level of logic."""
    counts = [number.bit_count() for number in range(1 << len(bits))]
    planes = (sum((it >> bit & 1) << at for at, it in enumerate(counts)) for bit in range(3))
    return Cat(Const(plane, len(counts)).bit_select(bits, 1) for plane in planes)


class Mask(Component):
    """Follows an instruction's words from `start`, and gives a bit for each lane of each.

    `hidden` comes with each word: its token's entry, for a tree.
    """

    latency = 8

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(
            {
                "instruction": In(instruction_layout(VECTOR)),
                **dict.fromkeys(("start", "valid", "ends_row", "ends_token"), In(1)),
                "hidden": In(2 * lanes),
                "live": Out(lanes),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m, op, lane_bits = Module(), self.instruction, exact_log2(self.lanes)
        word = Signal(range((MAX_COUNT + 1) // self.lanes), reset_less=True)
        end = Signal(range(2 * MAX_COUNT), name="visible", reset_less=True)
        p = Pipeline(
            m, valid=WithReset(self.valid), ends_row=self.ends_row, ends_token=self.ends_token
        )
        p.clock(hidden=Mux(flag(op, VectorFlags.tree), self.hidden, 0))
        p.clock(**{f"ones_{it}": _ones(p.hidden[it::_PARTS]) for it in range(_PARTS)})
        ones = [getattr(p, f"ones_{it}") for it in range(_PARTS)]
        p.clock(low=sum(ones[: _PARTS // 2]), high=sum(ones[_PARTS // 2 :]))
        with m.If(self.start):
            m.d.sync += [word.eq(0), end.eq(op.visible)]
        with m.Elif(p.valid):
            m.d.sync += [word.eq(Mux(p.ends_row, 0, word + 1)), end.eq(end + p.ends_token)]
        hidden = p.hidden.word_select(word[0], self.lanes)
        p.clock(word=word, end=end, last=end - 1, lanes_hidden=hidden, more=p.low + p.high)
        p.clock(reach=op.window + p.more, is_own=p.word[1:] == p.last[1 + lane_bits :])
        p.clock(first=p.end - p.reach, windowed=op.window != 0)

        def below(bound: Any) -> Any:
            """Whether the word is wholly below `bound`, whether it holds it, and its lane."""
            whole = bound.shift_right(lane_bits)
            return Cat(p.word < whole, p.word == whole, bound[:lane_bits])

        def lanes(place: Any) -> Any:
            return Cat(place[0] | place[1] & (lane < place[2:]) for lane in range(self.lanes))

        p.clock(length=below(op.length), end=below(p.end), first=below(p.first))
        seen = (
            lanes(p.end) & ~Mux(p.windowed, lanes(p.first), 0) & ~Mux(p.is_own, p.lanes_hidden, 0)
        )
        p.clock(
            live=lanes(p.length) & Mux(flag(op, VectorFlags.causal), seen, (1 << self.lanes) - 1)
        )
        p.finish(self.latency, (self.live, p.live))
        return m
