"""The SFU's unary functions, looked up in slices of `spec.functions.table`."""

from functools import cache
from itertools import product
from typing import Any

from amaranth import Array, Cat, Module, Mux, Signal, Value
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks import bf16
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.pipeline import Pipeline
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.primitives.rom import DEPTH, BlockRom
from twinmac.spec.functions import TABLED_EXPONENTS, Function, table
from twinmac.spec.numbers import BF16_MAX, BF16_ONE

_COLUMNS = (Function.EXP,), (Function.GELU, Function.TANH), (Function.SILU,)
"""Of the ROM. Each has 32 rows, and a row the results for one exponent."""
_ENTRY_BITS = bf16.BITS - 1
"""The ROM holds magnitudes: a result's sign follows from its input's."""
_ROM_BITS = len(_COLUMNS) * _ENTRY_BITS
_ONE_EXPONENT = 1 << bf16.FRACTION_BITS
_HALF = BF16_ONE - _ONE_EXPONENT
_ROWS = DEPTH // _ONE_EXPONENT


@cache
def _rom() -> tuple[tuple[int, ...], dict[tuple[Function, int], int]]:
    """Its words, and by function and sign what to add to an exponent to find its row."""
    words, offsets = [0] * DEPTH, {}
    for column, functions in enumerate(_COLUMNS):
        starts: dict[tuple[int, ...], int] = {}  # An odd function has the same for both signs.
        for function, negative in product(functions, (0, 1)):
            exponents = TABLED_EXPONENTS[function][negative]
            by_exponent = table(function).reshape(2, -1, _ONE_EXPONENT)[negative] & 0x7FFF
            results = tuple(by_exponent[exponents].ravel().tolist())
            start = starts.setdefault(results, sum(map(len, starts)))
            for address, result in enumerate(results, start):
                words[address] |= result << column * _ENTRY_BITS
            offsets[function, negative] = (start // _ONE_EXPONENT - exponents.start) % _ROWS
    return tuple(words), offsets


def function_rom() -> BlockRom:
    """The ROM that two lanes share."""
    return BlockRom(_ROM_BITS, _rom()[0])


FunctionRomPort = {"rom_address": Out(range(DEPTH)), "rom_word": In(_ROM_BITS)}


def _near_one(m: Module, function: Function, first: int, index: Value) -> Value:
    """The fraction of the function, for the input `first + index`."""
    entries = [int(y) % _ONE_EXPONENT for y in table(function)[first : first + (1 << len(index))]]
    memory = Memory(shape=bf16.FRACTION_BITS, depth=len(entries), init=entries)
    m.submodules[function.name.lower()] = memory
    port: Any = memory.read_port(domain="comb")
    port.addr.name, port.data.name = (f"{function.name.lower()}_{it}" for it in ("index", "entry"))
    m.d.comb += port.addr.eq(index)
    return port.data


class FunctionUnit(Component):
    """`o = function(x)` for a clean `x`, one a clock. Any `o` whose exponent is 0 means zero.

    `function` is held from a clock before the first value. The ROM is outside, to be shared.
    """

    latency = BlockRom.latency + 1

    def __init__(self) -> None:
        super().__init__(
            {"function": In(Function), "x": In(bf16.BITS), **FunctionRomPort, "o": Out(bf16.BITS)}
        )

    def _inverses(self, m: Module, is_root: Value) -> dict[str, Value]:
        """The `fraction` and the `exponent` of 1 / x or 1 / √x.

        1 / x repeats with each exponent, so its table covers 1…2. The root's covers ½…2.
        Both give results from ½ to below 2.
        """
        x, half = self.x, bf16.BIAS - 1
        recip = _near_one(m, Function.RECIP, BF16_ONE, bf16.fraction(x))
        rsqrt = _near_one(m, Function.RSQRT, _HALF, x[: bf16.FRACTION_BITS + 1])
        period = Mux(is_root, bf16.exponent(x) >> 1, bf16.exponent(x))
        is_one_or_more = (bf16.fraction(x) == 0) | is_root & ~bf16.exponent(x)[0]
        tops = (Mux(is_one_or_more, half + it + 1, half + it) for it in (half >> 1, bf16.BIAS))
        return {"fraction": Mux(is_root, rsqrt, recip), "exponent": Mux(is_root, *tops) - period}

    def _without_rom(self, p: Pipeline, function: Any) -> dict[str, Value]:
        """The result's sign, and its magnitude unless `way` names an entry of the ROM, from 1."""
        m, x, negative = p.m, Cat(bf16.fraction(p.x), p.own_exponent), bf16.sign(p.x)
        magnitude = Signal(_ENTRY_BITS)
        with m.Switch(function):
            with m.Case(Function.EXP):
                m.d.comb += magnitude.eq(Mux(p.small, BF16_ONE, Mux(negative, 0, BF16_MAX)))
            with m.Case(Function.GELU, Function.SILU):
                m.d.comb += magnitude.eq(Mux(p.zero | ~p.small & negative, 0, x))
            with m.Case(Function.TANH):
                m.d.comb += magnitude.eq(Mux(p.small, x, BF16_ONE))
            with m.Case(Function.RECIP, Function.RSQRT):
                inverse = Mux(p.exponent[-1], 0, Cat(p.fraction, p.exponent))
                m.d.comb += magnitude.eq(Mux(p.zero, BF16_MAX, inverse))
            with m.Default():
                m.d.comb += magnitude.eq(x)

        way = Signal(range(len(_COLUMNS) + 1))
        for index, functions in enumerate(_COLUMNS):
            with m.If(function.matches(*functions) & p.is_tabled):
                m.d.comb += way.eq(index + 1)
        keeps_sign = (function != Function.EXP) & (function != Function.RSQRT)
        return {"magnitude": magnitude, "way": way, "negative": negative & keeps_sign}

    def elaborate(self, platform: Any) -> Module:
        m, x = Module(), self.x
        function = delay(m, self.function)
        exponent = bf16.exponent(x)
        offset = Signal(range(_ROWS))
        is_tabled = Signal()
        with m.Switch(Cat(bf16.sign(x), function)):
            for (tabled, negative), rows in _rom()[1].items():
                exponents = TABLED_EXPONENTS[tabled][negative]
                with m.Case(2 * tabled + negative):
                    m.d.comb += [offset.eq(rows), is_tabled.eq(exponent.matches(*exponents))]
        m.d.comb += self.rom_address.eq(Cat(bf16.fraction(x), exponent + offset))
        # Every table reaches from below 1 to 2 or more, so one bit says which side of it `x` is on.
        small = ~exponent[-1]
        halves = delay(m, self.function.matches(Function.GELU, Function.SILU), name="halves")
        p = Pipeline(m, x=x)
        p.clock(
            zero=bf16.exponent(x) == 0,
            small=small,
            own_exponent=(exponent - (halves & small))[: len(exponent)],
            is_tabled=is_tabled,
            **self._inverses(m, delay(m, self.function == Function.RSQRT, name="is_root")),
        )
        p.clock(**self._without_rom(p, function))
        p.wait(BlockRom.latency - p.clocks)
        entries = (self.rom_word.word_select(i, _ENTRY_BITS) for i in range(len(_COLUMNS)))
        p.clock(result=Cat(Array([p.magnitude, *entries])[p.way], p.negative))
        p.finish(self.latency, (self.o, p.result))
        return m
