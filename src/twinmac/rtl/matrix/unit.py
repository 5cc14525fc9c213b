"""The matrix unit: `GEMM`, `GEMV` and `LOAD`, as one in-order pipeline."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.choice import local_copy
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import Fifo, Level
from twinmac.rtl.blocks.streams import delay, fire
from twinmac.rtl.gemm.core import GemmCore
from twinmac.rtl.gemv.cores import GemvCores
from twinmac.rtl.interfaces import (
    INDEX_BITS,
    LINE_BITS,
    WORD_BITS,
    L2Read,
    L2Write,
    instruction_layout,
    of_weights,
)
from twinmac.rtl.matrix.activations import ActivationReader
from twinmac.rtl.matrix.feed import Target
from twinmac.rtl.matrix.loader import Loader
from twinmac.rtl.post.unit import PostUnit
from twinmac.rtl.primitives.clock_gate import add_gated_clock, add_idling
from twinmac.spec.config import Hardware
from twinmac.spec.isa import HEAD_PARALLEL, LOAD, MATMUL, Opcode

IN_FLIGHT = 4

MatrixInstruction = data.UnionLayout(
    {"matmul": instruction_layout(MATMUL), "load": instruction_layout(LOAD)}
)
"""Both begin with the opcode."""


class MatrixUnit(Component):
    """Up to `IN_FLIGHT` matmuls overlap, on one engine or both, and finish in order.

    A matmul's activations come from L2 and its tiles from the feed. Its sums go through the shared
    post-process. A `LOAD` runs alone, which keeps the unit's writes to L2 in order.

    `reads` are the GEMM core's ports, then the GEMV cores' and the post-process's; `read_index`
    names each one's instruction. `writes` are the post-process's and the loader's, and belong to
    `oldest`, the instruction that will finish next.
    """

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        read_ports = hardware.gemm.arrays + 2
        super().__init__(
            {
                "instruction": In(stream.Signature(MatrixInstruction)),
                "lines": In(stream.Signature(LINE_BITS)).array(len(Target)),
                "reads": Out(L2Read).array(read_ports),
                "read_index": Out(INDEX_BITS).array(read_ports),
                "writes": Out(L2Write).array(2),
                "direct": Out(stream.Signature(WORD_BITS)),
                "done": Out(1),
                "active": Out(1),
                "oldest": Out(INDEX_BITS),
                "working": Out(2),
                "both_engines": Out(1),
                "starved": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        hardware, arrays = self.hardware, self.hardware.gemm.arrays
        m.submodules.under_way = under_way = Level(IN_FLIGHT)
        m.submodules.loader = loader = Loader()
        wiring.connect(m, wiring.flipped(self.lines[Target.L2]), loader.lines)
        wiring.connect(m, loader.write, wiring.flipped(self.writes[1]))

        # Issue. The instruction has been steady for some clocks when it is taken.
        matmul, load = self.instruction.payload.matmul, self.instruction.payload.load
        is_load, is_gemv = (
            delay(m, matmul.opcode == op, name=f"is_{op.name.lower()}")
            for op in (Opcode.LOAD, Opcode.GEMV)
        )
        loading = Signal()
        issues = self.instruction.ready
        may_issue = Mux(is_load, ~under_way.any, under_way.room & ~loading)
        m.d.sync += issues.eq(self.instruction.valid & may_issue & ~issues)
        m.d.comb += [
            under_way.push.eq(issues),
            under_way.pop.eq(self.done),
            self.active.eq(under_way.any),
            loader.instruction.payload.eq(load),
            loader.instruction.valid.eq(issues & is_load),
        ]
        with m.If(issues & is_load):
            m.d.sync += [loading.eq(1), self.oldest.eq(load.index)]
        with m.Elif(loader.done):
            m.d.sync += loading.eq(0)

        post = PostUnit(hardware.gemm.max_rows)
        add_idling(m, platform, "post", post, under_way.any & ~loading)
        m.submodules.post_jobs = post_jobs = Fifo(matmul.shape(), IN_FLIGHT)
        wiring.connect(m, post_jobs.o, post.instruction)
        wiring.connect(m, post.read, wiring.flipped(self.reads[-1]))
        wiring.connect(m, post.write, wiring.flipped(self.writes[0]))
        wiring.connect(m, post.direct, wiring.flipped(self.direct))
        draining_gemv = Signal()
        takes = fire(post_jobs.o)
        drains_gemv_next = Mux(takes, post_jobs.o.payload.opcode == Opcode.GEMV, draining_gemv)
        m.d.sync += draining_gemv.eq(drains_gemv_next)
        with m.If(takes):
            m.d.sync += self.oldest.eq(post_jobs.o.payload.index)
        m.d.sync += self.done.eq(post.done | loader.done)
        m.d.comb += [
            post_jobs.i.payload.eq(matmul),
            post_jobs.i.valid.eq(issues & ~is_load),
            self.read_index[-1].eq(self.oldest),
        ]

        gemm, gemv = GemmCore(hardware.gemm, "arrays"), GemvCores(hardware.gemv)
        engines = (
            (Target.GEMM, gemm, range(arrays), hardware.gemm.passes_per_tile),
            (Target.GEMV, gemv, [arrays], 1),
        )
        pending, starved = [], loader.starved
        for target, engine, ports, passes in engines:
            start = issues & ~is_load & (is_gemv == target)
            draining = draining_gemv == target
            pending.append(self._engine(m, platform, target, engine, start, post.done & draining))
            self._activations(m, engine, start, ports, passes)
            m.d.comb += engine.sums.ready.eq(post.sums.ready & draining)
            m.d.sync += self.working[target].eq(engine.working)
            starved |= engine.starved
        m.d.comb += post.sums.valid.eq(Mux(draining_gemv, gemv.sums.valid, gemm.sums.valid))
        for lane, total in enumerate(post.sums.payload):
            from_gemv = local_copy(m, drains_gemv_next, "from_gemv")
            m.d.comb += total.eq(Mux(from_gemv, gemv.sums.payload[lane], gemm.sums.payload[lane]))
        m.d.sync += [self.both_engines.eq(Cat(pending).all()), self.starved.eq(starved)]
        return m

    def _engine(
        self, m: Module, platform: Any, target: Target, engine: Any, start: Value, done: Value
    ) -> Value:
        """Add an engine with its jobs and weights. Returns whether it has a matmul under way."""
        name, matmul = target.name.lower(), self.instruction.payload.matmul
        m.submodules[f"{name}_pending"] = pending = Level(IN_FLIGHT)
        m.submodules[f"{name}_jobs"] = jobs = Fifo(engine.job.payload.shape(), IN_FLIGHT)
        lines, job = self.lines[target], jobs.i.payload
        add_idling(m, platform, name, engine, pending.any | lines.valid)
        wiring.connect(m, wiring.flipped(lines), engine.weights)
        awake: Any = 1
        if target == Target.GEMM:  # The wait hides under that for the first activations.
            awake = add_gated_clock(m, "arrays", pending.any, self.hardware.gemm.gated)
        m.d.comb += [
            engine.job.payload.eq(jobs.o.payload),
            engine.job.valid.eq(jobs.o.valid & awake),
            jobs.o.ready.eq(engine.job.ready & awake),
            pending.push.eq(start),
            pending.pop.eq(done),
            jobs.i.valid.eq(start),
            job.rows.eq(matmul.rows),
            job.blocks.eq(matmul.blocks),
            job.tiles.eq(of_weights(matmul, lambda form: matmul.groups << exact_log2(form.tiles))),
        ]
        if target == Target.GEMV:
            m.d.comb += [
                job.cores.eq(matmul.parallel_lane),
                job.head_parallel.eq((matmul.parallel_lane & HEAD_PARALLEL).any()),
            ]
        return pending.any

    def _activations(self, m: Module, engine: Any, start: Value, ports: Any, passes: int) -> None:
        for number, port in enumerate(ports):
            reader = ActivationReader(passes, number, len(ports), IN_FLIGHT)
            m.submodules[f"activations_{port}"] = reader
            read = self.reads[port]
            wiring.connect(m, reader.address, wiring.flipped(read.address))
            wiring.connect(m, wiring.flipped(read.word), engine.activations[number])
            m.d.comb += [
                reader.matmul.eq(self.instruction.payload.matmul),
                reader.start.eq(start),
                self.read_index[port].eq(reader.index),
            ]
