"""The SFU on its own."""

from typing import Any

from amaranth import Cat, Module
from amaranth.lib import data, stream

from twinmac.rtl.blocks import bf16
from twinmac.rtl.blocks.fifo import Fifo, Level
from twinmac.rtl.blocks.streams import fire
from twinmac.rtl.interfaces import L2_WRITE_SLACK, Word, require_lanes
from twinmac.rtl.sfu.unit import Sfu
from twinmac.rtl.standalone.axi_stream import AxiStreamBlock, Streams, let_through
from twinmac.spec.isa import VectorFlags
from twinmac.spec.layout import LANES

_MODES = ("opcode", "flags", "operand")
_NUMBERS = ("tokens", "heads", "length", "visible", "window", "immediate", "addend", "row_factor")
Job = data.StructLayout({**dict.fromkeys((*_MODES, "reserved"), 8), **dict.fromkeys(_NUMBERS, 16)})
"""The fields of a vector instruction that are not addresses."""

_FLAGS = VectorFlags.row_result | VectorFlags.causal | VectorFlags.swap_pairs
"""The others need the rest of the NPU."""
_FIFO_WORDS = 64


def sfu_streams(lanes: int) -> Streams:
    require_lanes(lanes)
    word = {"tdata": lanes * bf16.BITS}
    return {
        "s_axis_job": {"tdata": Job.size},
        "s_axis_a": word,
        "s_axis_b": word,
        "s_axis_shifts": {"tdata": bf16.BITS},
        "m_axis_results": {**word, "tuser": Word["exponent"].width, "tlast": 1},
        "m_axis_rows": {"tdata": 2 * bf16.BITS, "tlast": 1},
    }


class AxiStreamSfu(AxiStreamBlock):
    """Softmax, norms, activations and quantisation, on `lanes` BF16 values a clock.

    A job is a vector instruction without its addresses: the operands come row by row on streams,
    and it takes only those that it uses. Its words and its row results leave on a stream each, with
    `tlast` on the last. One job runs at a time. Any stream may stall.
    """

    def __init__(self, lanes: int = LANES) -> None:
        self.lanes = lanes
        super().__init__(sfu_streams(lanes))

    def _answer(self, m: Module, name: str, port: Any) -> None:
        """Stand in for L2: give a read port the stream's next word for each address."""
        m.submodules[f"{name}_asked"] = asked = Level(2)
        words: Any = stream.Signature(self.streams[f"s_axis_{name}"]["tdata"]).create()
        self.expose(m, f"s_axis_{name}", words)
        let_through(m, words, port.word, asked.any)
        m.d.comb += [
            port.address.ready.eq(asked.room),
            asked.push.eq(fire(port.address)),
            asked.pop.eq(fire(port.word)),
            port.word.payload.data.eq(words.payload),
        ]

    def elaborate(self, platform: Any) -> Module:
        m = self.clocked_module()
        m.submodules.unit = unit = Sfu(self.lanes)
        job: Any = stream.Signature(Job).create()
        self.expose(m, "s_axis_job", job)
        let_through(m, job, unit.instruction, 1)
        op = unit.instruction.payload
        m.d.comb += [op[name].eq(job.payload[name]) for name in (*_MODES, *_NUMBERS)]
        m.d.comb += op.flags.eq(job.payload.flags & _FLAGS.value)
        for name, port in (("a", unit.a), ("b", unit.b), ("shifts", unit.shift)):
            self._answer(m, name, port)

        word, is_row, is_last = unit.write.word, unit.written.is_row_result, unit.written.is_last
        outputs = {
            "results": (~is_row, Cat(word.data[: self.lanes * bf16.BITS], word.exponent, is_last)),
            "rows": (is_row, Cat(word.data[: 2 * bf16.BITS], is_last)),
        }
        rooms = []
        for name, (is_its, payload) in outputs.items():
            m.submodules[name] = fifo = Fifo(len(payload), _FIFO_WORDS, L2_WRITE_SLACK)
            m.d.comb += [fifo.i.valid.eq(unit.write.valid & is_its), fifo.i.payload.eq(payload)]
            self.expose(m, f"m_axis_{name}", fifo.o)
            rooms.append(fifo.has_slack)
        m.d.comb += [unit.write.room.eq(Cat(rooms).all()), unit.write.idle.eq(1)]
        return m
