"""The SFU's work across lanes: maxima, sums, INT8 words and row results."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value, signed
from amaranth.lib import data
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks import bf16
from twinmac.rtl.blocks.choice import local_copy
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import lut_memory
from twinmac.rtl.blocks.pipeline import Pipeline, WithReset
from twinmac.rtl.blocks.rounding import clamp, round_half_even
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.sfu.lanes import Lanes, values
from twinmac.spec.isa import SUMS, RowResult
from twinmac.spec.numbers import (
    ACTIVATION_LIMIT,
    ALIGN_FRACTION_BITS,
    KV_LIMIT,
    MAX_GROUP_EXPONENT,
    SUM_BITS,
)

Reduction = data.StructLayout(
    {
        "int8": 1,
        "quantises": 1,
        "squares": 1,
        "exponentials": 1,
        "has_floor": 1,
        "has_row_result": 1,
        "row_result": RowResult,
        "row_factor": bf16.BITS,
    }
)
"""What an instruction asks of the reducer."""

_INT8_FRACTION_BITS = ALIGN_FRACTION_BITS + 1 - 7
_INTEGER_EXPONENT = bf16.BIAS + ALIGN_FRACTION_BITS - _INT8_FRACTION_BITS
"""The reference under which an INT8 is the value itself."""
_TOKEN_SCALE_SHIFT = _INTEGER_EXPONENT - bf16.BIAS + MAX_GROUP_EXPONENT


class _AligningLane(Component):
    """Gives `y` as a key for the maximum. Later it aligns `waited`, and rounds that to INT8.

    `waited` stays in a register that `takes` loads, until `e` is known.
    """

    byte_latency = 2

    def __init__(self) -> None:
        self._align = bf16.Align()
        super().__init__(
            {
                **dict.fromkeys(("by_value", "quantises", "live", "takes"), In(1)),
                "y": In(bf16.BITS),
                "waited": In(bf16.BITS),
                "e": In(8),
                "key": Out(bf16.BITS),
                "aligned": Out(self._align.o.shape()),
                "byte": Out(8),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        by_value = delay(m, self.by_value)
        quantises = delay(m, self.quantises)
        low, high = (Mux(quantises, s * ACTIVATION_LIMIT, s * KV_LIMIT) for s in (-1, 1))
        key = Mux(by_value & ~self.live, bf16.LEAST, bf16.signed_if(by_value, self.y))
        m.d.comb += self.key.eq(delay(m, key, name="ranked"))

        held = Signal(bf16.BITS, reset_less=True)
        with m.If(delay(m, self.takes)):
            m.d.sync += held.eq(self.waited)

        p = Pipeline(m)
        p.through(self._align, "aligned", x=held, e=self.e)
        m.d.comb += self.aligned.eq(p.aligned)
        p.clock(rounded=round_half_even(p.aligned, _INT8_FRACTION_BITS))
        p.clock(byte=clamp(p.rounded, low, high)[:8])
        p.finish(bf16.Align.latency + self.byte_latency, (self.byte, p.byte))
        return m


class Reducer(Component):
    """Takes a word of `y` a clock, and gives INT8 words and row results. It cannot be stalled.

    A clock without a word must follow each row that has a row result. `int8_next` is high a clock
    before each `int8` word. `reduction` is held from ten clocks before the first word.
    """

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self._maximum_latency = 1 + exact_log2(lanes) + 2
        self._reference_latency = self._maximum_latency + 1
        super().__init__(
            {
                "reduction": In(Reduction),
                "valid": In(1),
                "ends_row": In(1),
                "y": In(values(lanes)),
                "u": In(values(lanes)),
                "live": In(lanes),
                "reference": In(bf16.BITS),
                "int8_next": Out(1),
                "int8": Out(lanes * bf16.BITS),
                "group_exponent": Out(range(MAX_GROUP_EXPONENT + 1)),
                "row_valid": Out(1),
                "row": Out(2 * bf16.BITS),
            }
        )

    def _wait(self, m: Module) -> Any:
        """What is to be aligned, `_reference_latency` after `y`: that, or its `u`.

        A ring of LUT memory gives either delay, in fewer LUTs than one line of shift registers.
        """
        sums_u = self.reduction.row_result == RowResult.PEAK_AND_SUM
        write, read = lut_memory(m, "ring", values(self.lanes), 32)
        clocks = Mux(delay(m, sums_u, name="longer"), Lanes.u_lead, 0) + self._reference_latency - 2
        entering = Cat(
            Mux(local_copy(m, sums_u, "sums_u"), *it) for it in zip(self.u, self.y, strict=True)
        )
        newest = Signal.like(write.addr)
        m.d.sync += newest.eq(newest + 1)
        m.d.comb += [
            write.addr.eq(newest),
            write.en.eq(1),
            write.data.eq(delay(m, entering, name="entered")),
            read.addr.eq(delay(m, newest - delay(m, clocks - 1, name="lag"), name="oldest")),
        ]
        return values(self.lanes)(delay(m, read.data.as_value(), name="waited"))

    def _maximum(self, p: Pipeline, lanes: list[_AligningLane]) -> None:
        """`p.maximum` is the largest key so far of the group, if quantising, or else of the row."""
        m = p.m
        p.clock(floor=Mux(self.reduction.has_floor, self.reference, bf16.LEAST))
        p.reduce("word_maximum", [lane.key for lane in lanes], bf16.larger)
        p.clock(word_maximum=bf16.larger(p.word_maximum, p.floor))
        maximum = Signal(bf16.BITS, reset_less=True)
        restarts = Signal(name="maximum_restarts", init=1)
        with m.If(p.valid):
            m.d.sync += restarts.eq(Mux(self.reduction.quantises, p.ends_group, p.ends_row))
            with m.If(restarts | bf16.exceeds(p.word_maximum, maximum)):
                m.d.sync += maximum.eq(p.word_maximum)
        p.wait(1, maximum=maximum)

    def _bounds(self, m: Module) -> dict[str, Value]:
        """The least and greatest reference exponent for a word, beside its maximum."""
        how, p = self.reduction, Pipeline(m, "bound", reference=bf16.exponent(self.reference))
        p.clock(doubled=p.reference.shift_left(1) - (bf16.BIAS - 1))
        p.clock(doubled=clamp(p.doubled, 0, bf16.MAX_EXPONENT)[:8])
        fixed = Mux(how.exponentials, bf16.BIAS, _INTEGER_EXPONENT)
        is_fixed = how.exponentials | how.int8 & ~how.quantises
        p.clock(highest=Mux(is_fixed, fixed, Mux(how.squares, p.doubled, p.reference)))
        p.clock(lowest=p.highest - Mux(how.quantises, MAX_GROUP_EXPONENT, 0))
        p.wait(self._maximum_latency - p.clocks)
        return {"lowest": p.lowest, "highest": p.highest}

    def _align(self, p: Pipeline, lanes: list[_AligningLane]) -> None:
        """Give the lanes their reference `p.e`, and move on to what they align under it.

        A word is aligned the clock after it is held, but the first of a group waits for the second.
        So `e` serves for two clocks, which the gap between rows leaves it.
        """
        m = p.m
        e = Signal(8, reset_less=True)
        with m.If(p.valid & p.ends_group):
            m.d.sync += e.eq(clamp(bf16.exponent(p.maximum), p.lowest, p.highest))
        for lane in lanes:
            m.d.comb += [lane.takes.eq(p.valid), lane.e.eq(e)]
        p.wait(1, e=e)
        assert p.clocks == self._reference_latency
        p.clock(group_exponent=(p.e - p.lowest)[: len(self.group_exponent)])
        p.wait(bf16.Align.latency)

    def _int8(self, p: Pipeline, lanes: list[_AligningLane]) -> None:
        """The second word of a group follows the first without a gap, and they leave together."""
        m = p.m
        p.wait(_AligningLane.byte_latency - 1)
        m.d.comb += self.int8_next.eq(p.valid)
        p.wait(1)
        second = Cat(lane.byte for lane in lanes)
        m.d.comb += [
            self.int8.eq(Cat(delay(m, second, name="first"), second)),
            self.group_exponent.eq(p.group_exponent),
        ]

    def _sum(self, p: Pipeline, lanes: list[_AligningLane]) -> None:
        """`p.total` is the row's sum so far."""
        m = p.m
        p.reduce("word_sum", [lane.aligned for lane in lanes], lambda a, b: a + b)
        total = Signal(signed(SUM_BITS), reset_less=True)
        restarts = Signal(name="total_restarts", init=1)
        with m.If(p.valid):
            m.d.sync += [restarts.eq(p.ends_row), total.eq(Mux(restarts, 0, total) + p.word_sum)]
        p.wait(1, total=total)

    def _row_result(self, m: Module, maxima: Pipeline, sums: Pipeline, sums_rows: Value) -> None:
        """Every row result is `rescale(n, s, row_factor)`, but for a peak that goes with a sum."""
        how = self.reduction
        kind, one = how.row_result, 1 << ALIGN_FRACTION_BITS
        n = Signal(signed(SUM_BITS))
        s = Signal(bf16.BITS)
        with m.Switch(kind):
            with m.Case(RowResult.ABSMAX, RowResult.MAX):
                m.d.comb += [n.eq(one), s.eq(maxima.maximum)]
            with m.Case(*SUMS):
                m.d.comb += [n.eq(sums.total), bf16.exponent(s).eq(sums.e)]
            with m.Case(RowResult.TOKEN_SCALE):
                m.d.comb += [n.eq(one >> _TOKEN_SCALE_SHIFT), bf16.exponent(s).eq(maxima.highest)]
        ends = Mux(sums_rows, sums.valid & sums.ends_row, maxima.ends)
        m.submodules.row_factor = factor = bf16.Clean()
        m.d.comb += factor.i.eq(how.row_factor)
        p = Pipeline(m, "row")
        p.clock(valid=WithReset(ends & how.has_row_result), n=n, s=s, peak=sums.peak)
        p.through(bf16.Rescale(ALIGN_FRACTION_BITS), "result", n=p.n, s=p.s, t=factor.o)
        both = delay(m, kind == RowResult.PEAK_AND_SUM, name="both")
        m.d.comb += [
            self.row_valid.eq(p.valid),
            self.row.eq(Mux(both, Cat(p.peak, p.result), p.result)),
        ]

    def elaborate(self, platform: Any) -> Module:
        m, how = Module(), self.reduction
        lanes, waited = [_AligningLane() for _ in range(self.lanes)], self._wait(m)
        for index, lane in enumerate(lanes):
            m.submodules[f"lane_{index}"] = lane
            m.d.comb += [
                lane.by_value.eq(how.row_result == RowResult.MAX),
                lane.quantises.eq(how.quantises),
                lane.y.eq(self.y[index]),
                lane.waited.eq(waited[index]),
                lane.live.eq(self.live[index]),
            ]

        # A flag enters only the paths that this instruction waits for, so none is left behind.
        sums_rows = delay(m, how.has_row_result & how.row_result.matches(*SUMS), name="sums_rows")
        valid = self.valid & (how.int8 | how.has_row_result)
        second = Signal()
        with m.If(valid & how.int8):
            m.d.sync += second.eq(~second)
        p = Pipeline(
            m, valid=WithReset(valid), ends_row=self.ends_row, ends_group=second | ~how.int8
        )
        self._maximum(p, lanes)
        p.put(**self._bounds(m))
        maxima = Pipeline(
            m, "maxima", ends=p.valid & p.ends_row, maximum=p.maximum, highest=p.highest
        )

        p.put(
            valid_group=WithReset(p.valid & p.ends_group & how.int8),
            valid_sum=WithReset(p.valid & sums_rows),
        )
        self._align(p, lanes)
        self._int8(
            Pipeline(m, "int8", valid=WithReset(p.valid_group), group_exponent=p.group_exponent),
            lanes,
        )
        sums = Pipeline(
            m, "sums", valid=WithReset(p.valid_sum), ends_row=p.ends_row, e=p.e, peak=p.maximum
        )
        self._sum(sums, lanes)
        self._row_result(m, maxima, sums, sums_rows)
        return m
