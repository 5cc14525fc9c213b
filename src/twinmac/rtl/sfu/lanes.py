"""The SFU's arithmetic on each value: add, function, multiply."""

from typing import Any

from amaranth import Module, Mux
from amaranth.lib import data
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks import bf16
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.pipeline import Pipeline
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.sfu.function import FunctionRomPort, FunctionUnit, function_rom
from twinmac.spec.functions import Function
from twinmac.spec.numbers import BF16_ONE


def values(lanes: int) -> data.ArrayLayout:
    """A word of BF16."""
    return data.ArrayLayout(bf16.BITS, lanes)


Path = data.StructLayout(
    {
        "from_engine": 1,
        "swap_pairs": 1,
        "b_in_l2": 1,
        "b_is_matrix": 1,
        "b_adds": 1,
        "shifts": 1,
        "b_multiplies": 1,
        "squares": 1,
        "function": Function,
        "immediate": bf16.BITS,
        "addend": bf16.BITS,
    }
)
"""Which way an instruction takes through the lanes."""

_OPERAND_LATENCY = 1 + bf16.Clean.latency
_FACTOR_LATENCY = _OPERAND_LATENCY + 1 + bf16.Add.latency + FunctionUnit.latency


class _ArithmeticLane(Component):
    """One value's `y = rn(f(rn(a + p)) · q)`, `latency` clocks on.

    `p` comes `_OPERAND_LATENCY` after `a` and `b`, and `q` and `live` `_FACTOR_LATENCY`.
    """

    latency = _FACTOR_LATENCY + 1 + bf16.Multiply.latency

    def __init__(self) -> None:
        sources = ("a", "a_partner", "direct", "direct_partner", "b", "p", "q")
        super().__init__(
            {
                "path": In(Path),
                **dict.fromkeys(sources, In(bf16.BITS)),
                "live": In(1),
                **FunctionRomPort,
                "y": Out(bf16.BITS),
                "u": Out(bf16.BITS),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m, path = Module(), self.path
        from_engine = delay(m, path.from_engine, name="from_engine")
        swap_pairs = delay(m, path.swap_pairs, name="swap_pairs")
        adds_b = delay(m, path.b_is_matrix & path.b_adds, name="adds_b")
        multiplies_b = delay(m, path.b_is_matrix & path.b_multiplies, name="multiplies_b")
        squares = delay(m, path.squares, name="squares")

        p = Pipeline(m)
        from_l2 = Mux(swap_pairs, self.a_partner, self.a)
        direct = Mux(swap_pairs, self.direct_partner, self.direct)
        p.clock(a=Mux(from_engine, direct, from_l2), b=self.b)
        p.beside(bf16.Clean(), "clean_a", i=p.a)
        p.through(bf16.Clean(), "clean_b", i=p.b)
        p.clock(addend=Mux(adds_b, p.clean_b, self.p))
        p.through(bf16.Add(), "sum", a=p.clean_a, b=p.addend)

        m.submodules.function_unit = function = FunctionUnit()
        m.d.comb += [
            function.function.eq(path.function),
            function.x.eq(p.sum),
            self.rom_address.eq(function.rom_address),
            function.rom_word.eq(self.rom_word),
        ]
        p.wait(function.latency, u=function.o)
        p.clock(factor=Mux(self.live, Mux(squares, p.u, Mux(multiplies_b, p.clean_b, self.q)), 0))
        m.d.comb += self.u.eq(delay(m, Mux(self.live, function.o, 0), name="live_u"))
        p.through(bf16.Multiply(), "y", a=p.u, b=p.factor)
        p.finish(self.latency, (self.y, p.y))
        return m


class Lanes(Component):
    """`y = rn(f(rn(a + p)) · q)` for a word a clock, and 0 in each lane that is not live.

    `live` comes `live_latency` after its word. `u`, the function's value, leaves `u_lead` before
    `y`. With `y` leaves `reference`, a `b` that is no matrix. `path` is held from a clock before
    the first word.
    """

    latency = _ArithmeticLane.latency
    live_latency = _FACTOR_LATENCY
    u_lead = bf16.Multiply.latency

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(
            {
                "path": In(Path),
                **dict.fromkeys(("a", "b", "direct"), In(values(lanes))),
                "shift": In(bf16.BITS),
                "live": In(lanes),
                "y": Out(values(lanes)),
                "u": Out(values(lanes)),
                "reference": Out(bf16.BITS),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m, path = Module(), self.path
        p = Pipeline(m)
        scalar = Mux(path.b_in_l2, self.b[0], path.immediate)
        own = Mux(path.shifts, self.shift, path.addend)
        p.clock(scalar=scalar, addend=Mux(path.b_adds, scalar, own))
        p.beside(bf16.Clean(), "clean_addend", i=p.addend)
        p.through(bf16.Clean(), "clean_scalar", i=p.scalar)
        addend = p.clean_addend
        p.wait(_FACTOR_LATENCY - 1 - p.clocks)
        p.put(reference=p.clean_scalar)
        p.clock(factor=Mux(path.b_multiplies, p.clean_scalar, BF16_ONE))

        roms = [function_rom() for _ in range(self.lanes // 2)]
        for index, rom in enumerate(roms):
            m.submodules[f"rom_{index}"] = rom
        for index in range(self.lanes):
            m.submodules[f"lane_{index}"] = lane = _ArithmeticLane()
            rom = roms[index // 2]
            m.d.comb += [
                lane.path.eq(path),
                lane.a.eq(self.a[index]),
                lane.a_partner.eq(self.a[index ^ 1]),
                lane.direct.eq(self.direct[index]),
                lane.direct_partner.eq(self.direct[index ^ 1]),
                lane.b.eq(self.b[index]),
                lane.p.eq(addend),
                lane.q.eq(p.factor),
                lane.live.eq(self.live[index]),
                rom.address[index % 2].eq(lane.rom_address),
                lane.rom_word.eq(rom.data[index % 2]),
                self.y[index].eq(lane.y),
                self.u[index].eq(lane.u),
            ]
        p.wait(self.latency - p.clocks)
        m.d.comb += self.reference.eq(p.reference)
        return m
