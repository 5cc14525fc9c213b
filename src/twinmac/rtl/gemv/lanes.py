"""Products without multipliers: each activation gives a table, and the weight selects from it."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value, signed
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.choice import local_copy
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.engine.tile_buffer import ACTIVATION, WEIGHT_BITS

PRODUCT = signed(ACTIVATION.width + WEIGHT_BITS)
_ENTRY = signed(ACTIVATION.width + 2)


def _look_up(m: Module, name: str, build: Value, entries: list[Value], digit: Value) -> Value:
    """0, or entry `digit` from 1 of a table in registers, which takes `entries` on `build`."""
    table = [Signal(_ENTRY, name=f"{name}_{at + 1}", reset_less=True) for at in range(len(entries))]
    with m.If(build):
        m.d.sync += Cat(table).eq(Cat(entries))
    return Mux(digit[1], Mux(digit[0], table[2], table[1]), Mux(digit[0], table[0], 0))


def _product(m: Module, lane: int, build: Value, activation: Value, weight: Value) -> Value:
    """The table of 16 products is kept as two of four, one for each 2-bit digit of the weight."""
    once, twice, thrice, minus_once, minus_twice = (
        Signal(_ENTRY, name=f"{name}_{lane}")
        for name in ("once", "twice", "thrice", "minus_once", "minus_twice")
    )
    m.d.comb += [
        once.eq(activation),
        twice.eq(once.shift_left(1)),
        thrice.eq(once + twice),
        minus_once.eq(-activation),
        minus_twice.eq(minus_once.shift_left(1)),
    ]
    low = _look_up(m, f"low_table_{lane}", build, [once, twice, thrice], weight[:2])
    high = _look_up(m, f"high_table_{lane}", build, [once, minus_twice, minus_once], weight[2:])
    return (low + high.shift_left(2))[: PRODUCT.width]


class Lanes(Component):
    """`products[i] = activations[i] · weights[i]`, a clock after `weights`.

    The clock after `load` builds the tables of `activations`, for the weights of the clocks that
    follow. `load` has a register here, because it reaches every bit of every table.
    """

    latency = 1

    def __init__(self, count: int) -> None:
        super().__init__(
            {
                "load": In(1),
                "activations": In(count * ACTIVATION.width),
                "weights": In(count * WEIGHT_BITS),
                "products": Out(PRODUCT).array(count),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        build = local_copy(m, self.load)
        for lane, port in enumerate(self.products):
            activation = self.activations.word_select(lane, ACTIVATION.width).as_signed()
            product = _product(
                m, lane, build, activation, self.weights.word_select(lane, WEIGHT_BITS)
            )
            m.d.comb += port.eq(delay(m, product, name=f"product_{lane}"))
        return m
