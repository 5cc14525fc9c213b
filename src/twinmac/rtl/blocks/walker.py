"""Nested loops in hardware: the address generator of every unit."""

from collections.abc import Sequence
from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.hdl import ValueLike
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.choice import local_copy
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.streams import fire


class Walker(Component):
    """Walks nested loops, outermost first, at one step a clock.

    A job gives each loop's count (at least 1), and for each address a base and a stride for each
    loop. Each step gives the addresses, and for each loop whether this is its last round. All
    outputs are registers. A clock passes between jobs; drive `step.ready` from little logic.
    """

    def __init__(self, count_bits: Sequence[int], address_bits: Sequence[int] = ()) -> None:
        self.loops, self.addresses = len(count_bits), len(address_bits)
        job: dict[str, Any] = {f"count_{loop}": bits for loop, bits in enumerate(count_bits)}
        step: dict[str, Any] = {"last": self.loops}
        for index, bits in enumerate(address_bits):
            job[f"base_{index}"] = step[f"address_{index}"] = bits
            job[f"strides_{index}"] = data.ArrayLayout(bits, self.loops)
        super().__init__(
            {
                "job": In(stream.Signature(data.StructLayout(job))),
                "step": Out(stream.Signature(data.StructLayout(step))),
            }
        )

    def describe(
        self,
        counts: Sequence[ValueLike],
        *addresses: tuple[ValueLike, Sequence[ValueLike]],
        into: Any = None,
    ) -> list[Any]:
        """Statements that fill `job.payload` (or `into`) from counts and `(base, strides)`."""
        job = self.job.payload if into is None else into
        statements = [job[f"count_{loop}"].eq(count) for loop, count in enumerate(counts)]
        for index, (base, strides) in enumerate(addresses):
            statements.append(job[f"base_{index}"].eq(base))
            statements += [job[f"strides_{index}"][loop].eq(s) for loop, s in enumerate(strides)]
        return statements

    def address(self, index: int = 0) -> Value:
        return self.step.payload[f"address_{index}"]

    @property
    def last(self) -> Value:
        """Bit `i` is high in the last round of loop `i`; `last.all()` marks a job's last step."""
        return self.step.payload.last

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        new = self.job.payload
        job: Any = Signal.like(new, reset_less=True)
        lasts = [Signal(name=f"last_{loop}", reset_less=True) for loop in range(self.loops)]
        valid, advance = self.step.valid, fire(self.step)
        idle_next = Signal()
        m.d.comb += [self.job.ready.eq(~valid), self.last.eq(Cat(lasts))]
        m.d.comb += idle_next.eq(Mux(valid, self.step.ready & Cat(lasts).all(), ~self.job.valid))
        m.d.sync += valid.eq(~idle_next)

        # A loop moves when all the loops inside it are in their last round.
        moves = [advance & Cat(lasts[loop + 1 :]).all() for loop in range(self.loops)]
        # While it is idle it keeps loading the job on offer.
        idle = local_copy(m, idle_next, "idle")
        for loop, last in enumerate(lasts):
            count = f"count_{loop}"
            left = Signal.like(job[count], name=f"left_{loop}", reset_less=True)
            with m.If(idle):
                m.d.sync += [
                    job[count].eq(new[count]),
                    left.eq(new[count]),
                    last.eq(new[count] == 1),
                ]
            with m.Elif(moves[loop]):
                with m.If(last):
                    m.d.sync += [left.eq(job[count]), last.eq(job[count] == 1)]
                with m.Else():
                    m.d.sync += [left.eq(left - 1), last.eq(left == 2)]

        for index in range(self.addresses):
            base, strides = new[f"base_{index}"], job[f"strides_{index}"]
            idle = local_copy(m, idle_next, f"idle_{index}")
            with m.If(idle):
                m.d.sync += strides.eq(new[f"strides_{index}"])
            # origins[i] is the address at which the present round of loop i began.
            origins = [
                Signal.like(base, name=f"origin_{index}_{loop}", reset_less=True)
                for loop in range(self.loops)
            ]
            onward = [origin + strides[loop] for loop, origin in enumerate(origins)]
            for loop, origin in enumerate(origins):
                with m.If(idle):
                    m.d.sync += origin.eq(base)
                with m.Elif(moves[loop]):
                    for outer in range(loop + 1):  # the innermost with rounds left wins
                        with m.If(~lasts[outer] if outer else 1):
                            m.d.sync += origin.eq(onward[outer])
            m.d.comb += self.address(index).eq(origins[-1])
        return m
