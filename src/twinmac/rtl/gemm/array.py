"""The weight-stationary systolic array.

It has two halves: the even columns and the odd ones. Activations enter between them, skewed by
row, and move one PE outward each clock. Sums fall down each column's P cascade. Each half has its
own row buses, along which new weights come one column a clock under the same skew. A diagonal
wavefront loads each PE just as the first new activation reaches it, so one set of weights follows
another without a gap.
"""

import operator
from collections.abc import Sequence
from typing import Any

from amaranth import Cat, Module, Signal, signed
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.dual_mac import Accumulation, Packing, ProcessingElement
from twinmac.rtl.blocks.pipeline import Pipeline
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.engine.tile_buffer import ACTIVATION, WEIGHT_BITS
from twinmac.rtl.primitives.dsp import P_BITS
from twinmac.spec.config import HALVES, GemmConfig
from twinmac.spec.latencies import column_skew, row_skew

PACKING = Packing(WEIGHT_BITS, ACTIVATION.width)


def _hop(column: int) -> int:
    """Clocks from the column before it in its half."""
    return column_skew(column) - column_skew(column - HALVES)


def along_buses(m: Module, values: Sequence[Any], columns: int) -> list[Any]:
    """A value for each half, as each column sees it."""
    taps = list(values)
    for column in range(HALVES, columns):
        taps.append(delay(m, taps[column - HALVES], _hop(column) - 1))
    return taps


class Column(Component):
    """`height` PEs that add their products to `correction`. Each row's ports are skewed."""

    def __init__(self, config: GemmConfig, packing: Packing) -> None:
        self.config, self.packing = config, packing
        activation = signed(packing.activation_bits)
        super().__init__(
            {
                "activations": In(activation).array(config.height),
                "weights": In(2 * packing.weight_bits).array(config.height),
                "load": In(1),
                "correction": In(packing.sum_shape(config.height)),
                "activations_out": Out(activation).array(config.height),
                "p": Out(P_BITS),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        height, cascade = self.config.height, self.config.cascade
        later = Signal(row_skew(height - 1, cascade), name="load_line", reset_less=True)
        wavefront = Cat(self.load, later)
        m.d.sync += later.eq(wavefront)

        above: Any = None
        for row in range(height):
            if row % cascade:
                accumulation, addend = Accumulation.CASCADE, above.cascade_out
            else:
                accumulation = Accumulation.CASCADE_HEAD
                addend = above.p if row else self.correction
            m.submodules[f"pe_{row}"] = above = ProcessingElement(
                self.packing, accumulation, addend.shape()
            )
            m.d.comb += [
                above.weights.eq(self.weights[row]),
                above.load.eq(wavefront[row_skew(row, cascade)]),
                above.activation.eq(self.activations[row]),
                above.addend.eq(addend),
                self.activations_out[row].eq(above.activation_out),
            ]
        m.d.comb += self.p.eq(above.p)
        return m


class SystolicArray(Component):
    """`height` activations a clock, times `width` columns of weight pairs.

    `load` comes with the first activations that are to meet new weights. Column `c`'s weights,
    as `Packing.store` gives them, come on `weights[c % 2]` `weight_lag + c // 2` clocks after it.
    Its packed pair of sums is in `p[c]` `latency + column_skew(c)` clocks after the activations.
    Nothing stalls.
    """

    def __init__(self, config: GemmConfig, weight_lag: int = 0, packing: Packing = PACKING) -> None:
        self.config, self.weight_lag, self.packing = config, weight_lag, packing
        activation = signed(packing.activation_bits)
        # The first row waits for its weights, and for the correction on its C port.
        correction_latency = exact_log2(config.height) + 1
        self._entry = max(weight_lag, correction_latency - ProcessingElement.addend_delay)
        last_row = row_skew(config.height - 1, config.cascade)
        self.latency = self._entry + last_row + ProcessingElement.latency
        super().__init__(
            {
                "activations": In(activation).array(config.height),
                "load": In(1),
                "weights": In(2 * packing.weight_bits).array(HALVES, config.height),
                "p": Out(P_BITS).array(config.width),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config, packing = self.config, self.packing
        skews = [self._entry + row_skew(row, config.cascade) for row in range(config.height)]
        activations = [delay(m, a, skew) for a, skew in zip(self.activations, skews, strict=True)]
        buses = [
            along_buses(m, [delay(m, pair, skew - self.weight_lag) for pair in pairs], config.width)
            for *pairs, skew in zip(*self.weights, skews, strict=True)
        ]
        load = delay(m, self.load, self._entry)
        tree = Pipeline(m)
        tree.reduce("total", self.activations, operator.add)
        bits = packing.sum_shape(config.height).width
        tree.clock(correction=packing.correction(tree.total)[:bits].as_signed())
        tree.wait(self._entry + ProcessingElement.addend_delay - tree.clocks)

        for half in range(HALVES):
            passing, passing_load, correction = activations, load, tree.correction
            for index in range(half, config.width, HALVES):
                if index >= HALVES:
                    passing = [
                        delay(m, a, _hop(index) - 1, name=f"column_{index}_activation_{row}")
                        for row, a in enumerate(passing)
                    ]
                    passing_load = delay(m, passing_load, _hop(index), name=f"column_{index}_load")
                    correction = delay(
                        m, correction, _hop(index), name=f"column_{index}_correction"
                    )
                m.submodules[f"column_{index}"] = column = Column(config, packing)
                m.d.comb += [
                    Cat(column.activations).eq(Cat(passing)),
                    Cat(column.weights).eq(Cat(bus[index] for bus in buses)),
                    column.load.eq(passing_load),
                    column.correction.eq(correction),
                    self.p[index].eq(column.p),
                ]
                passing = column.activations_out
        return m
