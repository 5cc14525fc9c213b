"""Turns weights of 3, 6 and 8 bits into tiles."""

import enum
from typing import Any

from amaranth import Cat, Const, Module, Signal, Value

from twinmac.rtl.blocks.choice import capture, choose
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.interfaces import LINE_BITS
from twinmac.rtl.matrix.unpacker import unpacker_signature
from twinmac.spec.weights import INT3, INT4, INT6, INT8


class _Way(enum.IntEnum):
    """To make a line of a tile. Those from `LOWER` on leave the unit's line where it is."""

    SAME = 0
    EVEN = 1
    UPPER = 2
    LOWER = 3
    LENT = 4
    QUARTER = 5
    SIXTEENTH = 6


_FIRST_TILE = [_Way.SAME] * INT4.lines
_STEPS = {
    INT3: [_Way.SAME, *[_Way.EVEN, _Way.EVEN, _Way.EVEN, _Way.LENT] * 4],
    INT6: [*_FIRST_TILE, _Way.QUARTER, *[_Way.LOWER, _Way.UPPER] * 8],
    INT8: [*_FIRST_TILE, _Way.SIXTEENTH, *_FIRST_TILE[1:]],
}


def _parts(line: Value, bits: int) -> list[Value]:
    return [line.word_select(index, bits) for index in range(LINE_BITS // bits)]


def _shifted(value: Value, by: int) -> Value:
    return Cat(value[by:], value[-1].replicate(by))


class Widener(Component):
    """A line of a tile each clock, `LATENCY` clocks after a clock with `room`."""

    FORMATS = tuple(_STEPS)
    LATENCY = 2

    def __init__(self) -> None:
        super().__init__(unpacker_signature())

    def elaborate(self, platform: Any) -> Module:
        m, units = Module(), self.units
        step = Signal(range(2 * INT4.lines))
        way = Signal(range(len(_Way)))
        begins = Signal(init=1)
        takes = Signal(init=1)
        needs = Signal(init=1)
        goes = self.room & (units.valid | ~needs)
        m.d.comb += units.ready.eq(self.room & takes)
        # The next step is known beforehand, so that `goes` is only the registers' enable.
        state = step, way, begins, takes, needs
        following = [Signal(len(it), name=f"next_{it.name}") for it in state]
        for form, steps in _STEPS.items():
            with m.If(self.format[form.code]), m.Switch(step):
                for number in range(len(steps)):
                    its_way = steps[after := (number + 1) % len(steps)]
                    values = after, its_way, after == 0, its_way < _Way.LOWER, its_way <= _Way.LOWER
                    with m.Case(number):
                        m.d.comb += [it.eq(new) for it, new in zip(following, values, strict=True)]
        with m.If(goes):
            m.d.sync += Cat(state).eq(Cat(following))

        line = delay(m, units.payload, name="line")
        scales = Signal(LINE_BITS, reset_less=True)
        capture(m, "begins", begins, scales, line)
        nibbles = _parts(line, 4)
        lent = Signal(LINE_BITS, reset_less=True)
        moved = (
            Cat(Const(0), old[2:], new[0])
            for old, new in zip(_parts(lent, 4), nibbles, strict=True)
        )
        capture(m, "goes", goes, lent, Cat(moved))
        lines = {
            _Way.SAME: line,
            _Way.EVEN: Cat(it & 0b1110 for it in nibbles),
            _Way.UPPER: Cat(_shifted(it, 2) for it in nibbles),
            _Way.LOWER: Cat(Cat(it[:2], it[1].replicate(2)) for it in nibbles),
            _Way.LENT: lent,
            _Way.QUARTER: Cat(_shifted(it, 2) for it in _parts(scales, 8)),
            _Way.SIXTEENTH: Cat(_shifted(it, 4) for it in _parts(scales, 8)),
        }
        went = delay(m, goes, name="went", reset=True)
        m.d.comb += self.tiles.payload.eq(choose(m, "tile", way, [lines[it] for it in _Way]))
        m.d.sync += [self.tiles.valid.eq(went), self.idle.eq(~units.valid & begins & ~went)]
        return m
