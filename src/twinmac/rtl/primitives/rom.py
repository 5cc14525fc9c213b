"""Block RAM as 4K × 9, with its output registers on: a ROM, and a memory between two clocks."""

from collections.abc import Sequence
from typing import Any

from amaranth import Cat, ClockSignal, Const, Instance, Module, Signal, Value
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.primitives.ram import RAMB36_TIE_OFFS, inputs_low
from twinmac.spec.layout import ceil_div

DEPTH = 4096
_WIDTH = 9
_INIT_BITS = 256


def _init_parameters(name: str, values: Sequence[int], bits: int) -> dict[str, Const]:
    """The primitive's contents: the values end to end from bit 0, cut into numbered parameters."""
    each = _INIT_BITS // bits
    return {
        f"p_{name}_{start // each:02X}": Const(
            sum(value << bits * i for i, value in enumerate(values[start : start + each])),
            _INIT_BITS,
        )
        for start in range(0, DEPTH, each)
    }


class BlockRom(Component):
    """`DEPTH` words of `width` bits in 4K × 9 primitives. `data` is `latency` after `address`."""

    latency = 2

    def __init__(self, width: int, words: Sequence[int]) -> None:
        assert len(words) == DEPTH
        self.width, self.words = width, words
        super().__init__({"address": In(range(DEPTH)).array(2), "data": Out(width).array(2)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        columns = []
        for column in range(ceil_div(self.width, _WIDTH)):
            words = [word >> _WIDTH * column for word in self.words]
            data = [Signal(32, name="data") for _ in self.data]
            parity = [Signal(4, name="parity") for _ in self.data]
            m.submodules[f"rom_{column}"] = Instance(
                "RAMB36E2",
                p_CLOCK_DOMAINS="COMMON",
                p_READ_WIDTH_A=_WIDTH,
                p_READ_WIDTH_B=_WIDTH,
                i_CLKARDCLK=ClockSignal(),
                i_CLKBWRCLK=ClockSignal(),
                i_ENARDEN=Const(1),
                i_ENBWREN=Const(1),
                i_ADDRARDADDR=Cat(Const(0, 3), self.address[0]),
                i_ADDRBWRADDR=Cat(Const(0, 3), self.address[1]),
                o_DOUTADOUT=data[0],
                o_DOUTBDOUT=data[1],
                o_DOUTPADOUTP=parity[0],
                o_DOUTPBDOUTP=parity[1],
                **inputs_low(WEBWE=8, DINADIN=32, DINBDIN=32, DINPADINP=4, DINPBDINP=4),
                **RAMB36_TIE_OFFS,
                **_init_parameters("INIT", [word & 0xFF for word in words], 8),
                **_init_parameters("INITP", [word >> 8 & 1 for word in words], 1),
            )
            columns.append([Cat(d[:8], p[0]) for d, p in zip(data, parity, strict=True)])
        for port, parts in zip(self.data, zip(*columns, strict=True), strict=True):
            m.d.comb += port.eq(Cat(parts))
        return m


def crossing_ram(
    m: Module, write_domain: str, enable: Value, address: Value, data: Value, read_address: Value
) -> Value:
    """`DEPTH` words that one clock writes while the other does not look.

    Returns the word at `read_address`, `BlockRom.latency` clocks of `sync` later.
    """
    parts = []
    for column in range(ceil_div(len(data), 8)):
        parts.append(Signal(32, name="part"))
        m.submodules[f"ram_{column}"] = Instance(
            "RAMB36E2",
            p_READ_WIDTH_A=_WIDTH,
            p_WRITE_WIDTH_B=_WIDTH,
            i_CLKARDCLK=ClockSignal(),
            i_CLKBWRCLK=ClockSignal(write_domain),
            i_ENARDEN=Const(1),
            i_ENBWREN=enable,
            i_WEBWE=Const(0x0F, 8),
            i_ADDRARDADDR=Cat(Const(0, 3), read_address),
            i_ADDRBWRADDR=Cat(Const(0, 3), address),
            i_DINBDIN=Cat(data.word_select(column, 8), Const(0, 24)),
            o_DOUTADOUT=parts[-1],
            o_DOUTBDOUT=Signal(32, name="unused"),
            o_DOUTPADOUTP=Signal(4, name="unused"),
            o_DOUTPBDOUTP=Signal(4, name="unused"),
            **inputs_low(DINADIN=32, DINPADINP=4, DINPBDINP=4),
            **RAMB36_TIE_OFFS,
        )
    return Cat(part[:8] for part in parts)
