"""A core's lanes and their adder tree."""

import operator
from typing import Any

from amaranth import Cat, Module, Signal, signed
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.pipeline import Pipeline
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.engine.tile_buffer import ACTIVATION, WEIGHT_BITS
from twinmac.rtl.gemv.lanes import PRODUCT, Lanes
from twinmac.rtl.primitives.dsp import ADD_LATENCY, P_BITS, Mode, dsp

_GROUP_LANES = 8
"""Lanes that share a copy of `load`."""


class DotProduct(Component):
    """`dot = Σ activations[i] · weights[i]`, one a clock, `latency` clocks after `weights`.

    `load` and `activations` are as in `Lanes`. The first stage of the adder tree is in DSPs, one
    for two lanes, or with the same latency in the fabric. The others are always there.
    """

    def __init__(self, lanes: int, in_dsps: bool = True) -> None:
        self.lanes, self.in_dsps = lanes, in_dsps
        self.latency = Lanes.latency + ADD_LATENCY + exact_log2(lanes // 2)
        super().__init__(
            {
                "activations": In(lanes * ACTIVATION.width),
                "load": In(1),
                "weights": In(lanes * WEIGHT_BITS),
                "dot": Out(signed(PRODUCT.width + exact_log2(lanes))),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        products, each = [], min(self.lanes, _GROUP_LANES)
        for index in range(self.lanes // each):
            m.submodules[f"lanes_{index}"] = lanes = Lanes(each)
            m.d.comb += [
                lanes.load.eq(self.load),
                lanes.activations.eq(self.activations.word_select(index, len(lanes.activations))),
                lanes.weights.eq(self.weights.word_select(index, len(lanes.weights))),
            ]
            products += [Cat(product, product[-1]) for product in lanes.products]

        pairs = []
        for index, (left, right) in enumerate(zip(products[0::2], products[1::2], strict=True)):
            if self.in_dsps:
                total = Signal(P_BITS)
                m.submodules[f"dsp_{index}"] = dsp(Mode.AB_PLUS_C, a=0, b=left, c=right, p=total)
            else:
                total = delay(m, (left + right)[: len(left)], ADD_LATENCY, name=f"pair_{index}")
            pairs.append(total[: len(left)].as_signed())
        tree = Pipeline(m)
        tree.wait(Lanes.latency + ADD_LATENCY)
        tree.reduce("dot", pairs, operator.add)
        tree.finish(self.latency, (self.dot, tree.dot))
        return m
