"""Two multiply-accumulates a clock in one DSP48E2.

Two weights share port A, a guard of zeros apart, and meet one activation on port B:

    A × B = (w_hi · 2²³ + w_lo + 8) · activation

The guard makes the lower weight unsigned, so it is stored with its top bit flipped, as `w_lo + 8`,
and the C port takes `8 · activation` away again. Sums of such products keep their two lanes apart
until the lower one reaches its sign bit.
"""

import enum
from dataclasses import dataclass
from typing import Any

from amaranth import Cat, Const, Module, Mux, Shape, Signal, Value, signed
from amaranth.lib.wiring import In, Out

from twinmac.errors import require_range
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.primitives.dsp import (
    A_BITS,
    ADD_LATENCY,
    B_BITS,
    MULTIPLY_LATENCY,
    P_BITS,
    Mode,
    dsp,
)


@dataclass(frozen=True)
class Packing:
    """Where the two lanes lie in the DSP, for signed operands of these widths."""

    weight_bits: int = 4
    activation_bits: int = 8

    def __post_init__(self) -> None:
        require_range("activation_bits", self.activation_bits, 2, B_BITS)
        # One product must fit below the upper weight.
        require_range("weight_bits", self.weight_bits, 2, (A_BITS - self.activation_bits) // 2)

    @property
    def low_bits(self) -> int:
        """The width of the lower lane, and so the place of the upper weight."""
        return A_BITS - self.weight_bits

    @property
    def high_bits(self) -> int:
        return P_BITS - self.low_bits

    @property
    def largest_product(self) -> int:
        """That of the two most negative operands."""
        return 1 << self.weight_bits - 1 + self.activation_bits - 1

    @property
    def max_depth(self) -> int:
        """The most products that one sum may have."""
        return ((1 << min(self.low_bits, self.high_bits) - 1) - 1) // self.largest_product

    def sum_shape(self, depth: int) -> Shape:
        return signed((depth * self.largest_product).bit_length() + 1)

    def store(self, w_hi: Value, w_lo: Value) -> Value:
        """A pair of weights as a PE takes it."""
        return Cat(w_lo[:-1], ~w_lo[-1], w_hi)

    def port_a(self, stored: Value) -> Value:
        guard = Const(0, self.low_bits - self.weight_bits)
        return Cat(stored[: self.weight_bits], guard, stored[self.weight_bits :])

    def correction(self, activation_sum: Value) -> Value:
        """What undoes the offset of the stored lower weight."""
        return (-activation_sum).shift_left(self.weight_bits - 1)

    def separate(self, p: Value) -> tuple[Value, Value]:
        """The upper and the lower sum. A negative lower one has borrowed 1 from the upper."""
        low = p[: self.low_bits].as_signed()
        return p[self.low_bits :].as_signed() + low[-1], low


class Accumulation(enum.Enum):
    """What a PE adds its product to."""

    LOCAL = enum.auto()
    """Its own sum, unless `first` is high, and `addend`."""
    CASCADE = enum.auto()
    """`addend`, which is the `cascade_out` of the PE above."""
    CASCADE_HEAD = enum.auto()
    """`addend`, from the fabric."""


class ProcessingElement(Component):
    """One DSP, in five stages: weight, activation, M, P and propagate.

    The weights stay until `load` is high again, and serve the activation of that same clock. Its
    product is in `p` `latency` clocks on. `addend` and `first` come `addend_delay` clocks after
    the activation, and a cascade one clock later still. `activation_out` feeds the next PE of a
    row.
    """

    latency = MULTIPLY_LATENCY
    addend_delay = MULTIPLY_LATENCY - ADD_LATENCY

    def __init__(self, packing: Packing, accumulation: Accumulation, addend: Shape) -> None:
        self.packing, self.accumulation = packing, accumulation
        activation = signed(packing.activation_bits)
        ports = {
            "weights": In(2 * packing.weight_bits),
            "load": In(1),
            "activation": In(activation),
            "addend": In(addend),
            "p": Out(P_BITS),
        }
        if accumulation is Accumulation.LOCAL:
            ports |= {"first": In(1)}
        else:
            ports |= {"cascade_out": Out(P_BITS), "activation_out": Out(activation)}
        super().__init__(ports)

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        if self.accumulation is Accumulation.LOCAL:
            mode: Any = Mux(self.first, Mode.M_PLUS_C, Mode.M_PLUS_C_PLUS_P)
            adder: dict[str, Any] = {"c": self.addend}
        else:
            chained = self.accumulation is Accumulation.CASCADE
            mode = Mode.M_PLUS_PCIN if chained else Mode.M_PLUS_C
            adder = {"cascade_in" if chained else "c": self.addend, "cascade_out": self.cascade_out}
            m.d.comb += self.activation_out.eq(delay(m, self.activation))
        a = self.packing.port_a(self.weights)
        m.submodules.dsp = dsp(mode, a=a, load_a=self.load, b=self.activation, p=self.p, **adder)
        return m


@dataclass(frozen=True)
class DualMacConfig(Packing):
    depth: int | None = None
    """The most operands that one sum will have, to be refused if it could overflow."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.depth is not None:
            require_range("depth", self.depth, 1, self.max_depth)


class DualMac(Component):
    """`sum_hi = Σ w_hi · activation` and `sum_lo = Σ w_lo · activation`, in one DSP.

    It takes an operand in each clock with `enable` high. `accumulate_done` comes with a sum's last
    operand, or after it, and the next sum may begin on the next clock. `latency` clocks later
    `valid` is high for one clock, and the sums stay until the next. `flush` drops the sum so far;
    an operand in that clock begins a new one. A sum of more than `max_depth` operands may overflow.
    """

    latency = ProcessingElement.latency + 1

    def __init__(self, config: DualMacConfig | None = None) -> None:
        self.config = config = config or DualMacConfig()
        super().__init__(
            {
                "w_hi": In(signed(config.weight_bits)),
                "w_lo": In(signed(config.weight_bits)),
                "activation": In(signed(config.activation_bits)),
                "enable": In(1),
                "flush": In(1),
                "accumulate_done": In(1),
                "sum_hi": Out(signed(config.high_bits)),
                "sum_lo": Out(signed(config.low_bits)),
                "valid": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        packing = self.config
        correction = Signal(packing.sum_shape(1))
        m.submodules.pe = pe = ProcessingElement(packing, Accumulation.LOCAL, correction.shape())

        # A clock without an operand adds zero.
        fresh = Signal(init=1)
        first = Signal()
        m.d.sync += fresh.eq(self.accumulate_done)
        m.d.comb += [
            pe.weights.eq(packing.store(self.w_hi, self.w_lo)),
            pe.load.eq(self.enable),
            pe.activation.eq(Mux(self.enable, self.activation, 0)),
            first.eq(fresh | self.flush),
            correction.eq(packing.correction(pe.activation)),
            pe.first.eq(delay(m, first, pe.addend_delay)),
            pe.addend.eq(delay(m, correction, pe.addend_delay)),
        ]

        done = delay(m, self.accumulate_done, pe.latency, name="done", reset=True)
        high, low = packing.separate(pe.p)
        m.d.sync += self.valid.eq(done)
        with m.If(done):
            m.d.sync += [self.sum_hi.eq(high), self.sum_lo.eq(low)]
        return m
