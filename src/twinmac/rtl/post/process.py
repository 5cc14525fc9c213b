"""The post-process: from a matmul's sums to words of results."""

from typing import Any

from amaranth import Array, Cat, Module, Mux, Signal, Value, signed
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks import bf16
from twinmac.rtl.blocks.choice import choose
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import Fifo, Level
from twinmac.rtl.blocks.pipeline import Pipeline, WithReset
from twinmac.rtl.blocks.streams import delay, fire
from twinmac.rtl.interfaces import flag, instruction_layout, require_lanes
from twinmac.rtl.post.requantiser import Requantiser
from twinmac.spec.isa import MATMUL, MatmulFlags, Output
from twinmac.spec.layout import LANES
from twinmac.spec.numbers import BF16_ONE, SUM_BITS

Settings = data.StructLayout(
    {
        name: instruction_layout(MATMUL).members[name]
        for name in ("flags", "output", "requant_shift", "requant_s", "requant_r")
    }
)
"""The fields of a matmul instruction that the post-process obeys."""


def constants_layout(lanes: int) -> data.StructLayout:
    """The BF16 values that go with one beat of sums."""
    values = data.ArrayLayout(bf16.BITS, lanes)
    return data.StructLayout({"channel_scales": values, "biases": values, "token_scale": bf16.BITS})


Constants = constants_layout(LANES)

_RAW_BITS = 64
_RAW_STEPS = _RAW_BITS // bf16.BITS
_FIFO_WORDS = 32


class _PostLane(Component):
    """`o = rn(rescale(sum, channel_scale, token_scale) + bias)`, and `raw` is `sum` a clock on.

    `token_scale` comes clean, and so two clocks late.
    """

    latency = 1 + bf16.Clean.latency + bf16.Rescale.latency + bf16.Add.latency

    def __init__(self) -> None:
        constants = dict.fromkeys(("channel_scale", "token_scale", "bias"), In(bf16.BITS))
        super().__init__(
            {
                "use_scale": In(1),
                "use_bias": In(1),
                "sum": In(signed(SUM_BITS)),
                **constants,
                "raw": Out(signed(SUM_BITS)),
                "o": Out(bf16.BITS),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        p = Pipeline(m)
        p.clock(
            sum=self.sum,
            scale=Mux(delay(m, self.use_scale), self.channel_scale, BF16_ONE),
            bias=Mux(delay(m, self.use_bias), self.bias, 0),
        )
        m.d.comb += self.raw.eq(p.sum)
        p.beside(bf16.Clean(), "clean_bias", i=p.bias)
        p.through(bf16.Clean(), "clean_scale", i=p.scale)
        p.through(bf16.Rescale(), "scaled", n=p.sum, s=p.clean_scale, t=self.token_scale)
        p.through(bf16.Add(), "y", a=p.scaled, b=p.clean_bias)
        p.finish(self.latency, (self.o, p.y))
        return m


class PostProcess(Component):
    """Scales, biases and rounds `lanes` sums at a time, as the matmul instruction describes.

    Each beat of `sums` is taken together with one of `constants`, whose parts are ignored where
    `settings.flags` says so. Hold `settings` from two clocks before a matmul's first beat until its
    last result has left.

    | `settings.output` | Clocks a beat | Words on `results` |
    |---|---|---|
    | `BF16` | 1 | one a beat |
    | `RAW` | 4 | four a beat |
    | `INT8` | `lanes`, through one Scaler | one for two beats |

    The pipeline never stalls: a beat enters only when the FIFO before `results` has a place for it.
    With `flags.findemax`, `largest` gives the largest `|y|` of each beat, and cannot be stalled.
    With `flags.settled` too, it gives the largest `y`.
    """

    def __init__(self, lanes: int = LANES) -> None:
        require_lanes(lanes)
        self.lanes, self._word_bytes = lanes, lanes * bf16.BITS // 8
        super().__init__(
            {
                "settings": In(Settings),
                "sums": In(stream.Signature(data.ArrayLayout(signed(SUM_BITS), lanes))),
                "constants": In(stream.Signature(constants_layout(lanes))),
                "results": Out(stream.Signature(lanes * bf16.BITS)),
                "largest": Out(stream.Signature(bf16.BITS, always_ready=True)),
            }
        )

    def _admit(self, m: Module, places: Level) -> Pipeline:
        """Let each beat enter once for each of its clocks. `step` goes round once for a word."""
        output = self.settings.output
        step = Signal(range(self._word_bytes))
        stride = Mux(output == Output.RAW, self._word_bytes // _RAW_STEPS, output == Output.INT8)
        stride = delay(m, stride, name="stride")
        # `sums.valid` comes from far away, so it joins each condition last.
        enters = self.sums.valid & (self.constants.valid & places.room)
        ends_beat = Signal()
        ends_word = Signal()

        def flags(ahead: int) -> list[Any]:
            """For so many steps on. They do not wait for the adder."""
            last_raw = (output == Output.RAW) & (step[-2:] == _RAW_STEPS - 1 - ahead)
            last_int8 = (output == Output.INT8) & (step[:-1] == self.lanes - 1 - ahead)
            return [
                ends_beat.eq((output == Output.BF16) | last_raw | last_int8),
                ends_word.eq((output != Output.INT8) | (step == self._word_bytes - 1 - ahead)),
            ]

        with m.If(enters):
            m.d.sync += [step.eq(step + stride), *flags(1)]
        with m.Else():
            m.d.sync += flags(0)
        can_end_beat = places.room & ends_beat
        m.d.comb += [
            self.sums.ready.eq(self.constants.valid & can_end_beat),
            self.constants.ready.eq(self.sums.valid & can_end_beat),
            places.push.eq(enters & ends_word),
        ]
        # A flag enters only the paths that this matmul waits for, so none is left behind.
        return Pipeline(
            m,
            step=step,
            valid_raw=WithReset(enters & (output == Output.RAW)),
            valid_bf16=WithReset(enters & (output == Output.BF16)),
            valid_int8=WithReset(enters & (output == Output.INT8)),
            valid_largest=WithReset(enters & ends_beat & flag(self.settings, MatmulFlags.findemax)),
        )

    def _lanes(self, m: Module) -> list[_PostLane]:
        constants, settings = self.constants.payload, self.settings
        token = Pipeline(m, "token")
        token.clock(scale=Mux(flag(settings, MatmulFlags.a_scale), constants.token_scale, BF16_ONE))
        token.through(bf16.Clean(), "token_scale", i=token.scale)
        lanes = [_PostLane() for _ in range(self.lanes)]
        for index, lane in enumerate(lanes):
            m.submodules[f"lane_{index}"] = lane
            m.d.comb += [
                lane.use_scale.eq(flag(settings, MatmulFlags.w_scale)),
                lane.use_bias.eq(flag(settings, MatmulFlags.bias)),
                lane.sum.eq(self.sums.payload[index]),
                lane.channel_scale.eq(constants.channel_scales[index]),
                lane.token_scale.eq(token.token_scale),
                lane.bias.eq(constants.biases[index]),
            ]
        return lanes

    def _raw(self, m: Module, lanes: list[_PostLane], step: Any) -> Value:
        """A word of the sums, two clocks after its step."""
        wide = [Cat(lane.raw, lane.raw[-1].replicate(_RAW_BITS - SUM_BITS)) for lane in lanes]
        each = self.lanes // _RAW_STEPS
        words = [Cat(wide[first : first + each]) for first in range(0, self.lanes, each)]
        return choose(m, "raw", step[-exact_log2(_RAW_STEPS) :], words)

    def _int8(self, p: Pipeline, y: list[Any]) -> tuple[Value, Value]:
        """A word of INT8, and when it is whole."""
        m = p.m
        p.clock(y=Array(y)[p.step[:-1]].as_value())
        settings = self.settings
        scales = {"shift": settings.requant_shift, "s": settings.requant_s, "r": settings.requant_r}
        p.through(Requantiser(), "byte", y=p.y, **scales)
        word = [
            Signal(8, name=f"int8_{index}", reset_less=True) for index in range(self._word_bytes)
        ]
        for index, byte in enumerate(word):
            with m.If(p.valid_int8 & (p.step == index)):
                m.d.sync += byte.eq(p.byte)
        p.clock(valid_word=WithReset(p.valid_int8 & p.step.all()))
        return Cat(word), p.valid_word

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.places = places = Level(_FIFO_WORDS)
        m.submodules.fifo = fifo = Fifo(len(self.results.payload), _FIFO_WORDS)
        wiring.connect(m, fifo.o, wiring.flipped(self.results))
        m.d.sync += places.pop.eq(fire(fifo.o))

        p = self._admit(m, places)
        lanes = self._lanes(m)
        y = [lane.o for lane in lanes]
        words = {Output.BF16: Cat(y), Output.RAW: self._raw(m, lanes, p.step)}
        p.wait(2)
        valid = p.valid_raw
        p.wait(_PostLane.latency - p.clocks)
        valid |= p.valid_bf16

        largest = Pipeline(m, "largest", valid=WithReset(p.valid_largest))
        settled = delay(m, flag(self.settings, MatmulFlags.settled), name="settled")
        largest.reduce("y", [bf16.signed_if(settled, it) for it in y], bf16.larger)
        m.d.comb += [self.largest.valid.eq(largest.valid), self.largest.payload.eq(largest.y)]

        words[Output.INT8], valid_int8 = self._int8(p, y)
        word = choose(m, "word", self.settings.output, [words[output] for output in Output])
        m.d.comb += [
            fifo.i.valid.eq(delay(m, valid | valid_int8, name="valid_word", reset=True)),
            fifo.i.payload.eq(word),
        ]
        return m
