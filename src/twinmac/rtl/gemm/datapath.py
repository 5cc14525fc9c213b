"""The part of the GEMM core that never stalls, and so can have a clock of its own."""

from typing import Any

from amaranth import Cat, Module, Value
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.choice import local_copy
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.engine.scaled_sum import EXPONENT
from twinmac.rtl.engine.tile_buffer import ACTIVATION, SUB_SCALE, WEIGHT_BITS
from twinmac.rtl.gemm.accumulator import ROW_WORDS, ResultAccumulator
from twinmac.rtl.gemm.array import SystolicArray
from twinmac.rtl.gemm.sequencer import step_layout
from twinmac.rtl.interfaces import Sums
from twinmac.spec.config import HALVES, ROWS_PER_ARRAY, GemmConfig


class Datapath(Component):
    """One array and its accumulator. Each input goes straight into a register, and `sums` is one.

    `weights` and `sub_scales` come `weight_lag` after the `step` that loads them, a column of each
    half a clock. A step's sums are stored `latency` clocks on, and `sums` is `read_latency` behind
    `read_slot` and `read_word`.
    """

    read_latency = 1 + ResultAccumulator.read_latency

    def __init__(self, config: GemmConfig, weight_lag: int) -> None:
        self._array, self._accumulator = (
            SystolicArray(config, weight_lag),
            ResultAccumulator(config),
        )
        self.latency = 1 + self._array.latency + self._accumulator.latency
        super().__init__(
            {
                "step": In(step_layout(config)),
                "activations": In(config.height * ACTIVATION.width),
                "exponent": In(EXPONENT),
                "weights": In(HALVES * config.height * 2 * WEIGHT_BITS),
                "sub_scales": In(HALVES * 2 * SUB_SCALE.width),
                "read_slot": In(range(ROWS_PER_ARRAY)),
                "read_word": In(range(ROW_WORDS)),
                "sums": Out(Sums),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.array = array = self._array
        m.submodules.accumulator = accumulator = self._accumulator

        def taken(name: str, later: int = 0) -> Any:
            copy = local_copy(m, Value.cast(getattr(self, name)))
            return delay(m, copy, later, name=f"{name}_d{1 + later}")

        step = self.step.shape()(taken("step"))
        m.d.comb += [
            Cat(array.activations).eq(taken("activations")),
            array.load.eq(step.load),
            Cat(array.weights).eq(taken("weights")),
            *(port.eq(p) for port, p in zip(accumulator.p, array.p, strict=True)),
            accumulator.step.eq(delay(m, step, array.latency, name=f"step_d{1 + array.latency}")),
            accumulator.exponent.eq(taken("exponent", array.latency)),
            Cat(accumulator.sub_scales).eq(taken("sub_scales", array.latency - array.weight_lag)),
            accumulator.read_slot.eq(taken("read_slot")),
            accumulator.read_word.eq(taken("read_word")),
            self.sums.eq(accumulator.sums),
        ]
        return m
