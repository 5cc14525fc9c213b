"""A matmul's job, and the sending of its results: what the engines and the post-process share."""

from typing import Any

from amaranth import Array, Cat, Module, Signal, Value
from amaranth.lib import data, stream

from twinmac.rtl.blocks import bf16
from twinmac.rtl.blocks.streams import delay, fire
from twinmac.rtl.blocks.walker import Walker
from twinmac.rtl.post.process import PostProcess, Settings, constants_layout
from twinmac.rtl.standalone.axi_stream import AxiStreamBlock, Streams, let_through
from twinmac.spec.isa import BLOCK_WORDS, MATMUL, Output
from twinmac.spec.layout import BLOCK, LANES

SUM_LANE_BITS = 64
_SHAPE = {"rows": 16, "blocks": 16, "tiles": 16, "cores": 8, "head_parallel": 8}
_SETTLING_CLOCKS = 2
"""How long the post-process must have its settings before a matmul's first sums."""


def job_layout(post_process: bool) -> data.StructLayout:
    """The post-process's settings are as wide as in a matmul instruction."""
    widths = {field.name: 8 * field.size_bytes for field in MATMUL.offsets}
    settings = {name: widths[name] for name, _ in Settings if post_process}
    return data.StructLayout(_SHAPE | settings)


def post_process_streams(lanes: int) -> Streams:
    return {
        "s_axis_constants": {"tdata": constants_layout(lanes).size},
        "m_axis_results": {"tdata": lanes * bf16.BITS, "tlast": 1},
        "m_axis_largest": {"tdata": bf16.BITS},
    }


def send_sums(m: Module, block: AxiStreamBlock, jobs: Any, sums: Any) -> None:
    """Give each job's `sums` as 64-bit integers."""
    words = Cat(Cat(s, s[-1].replicate(SUM_LANE_BITS - len(s))) for s in sums.payload)
    _send(m, block, jobs, sums, words, BLOCK // LANES)


def send_post_processed(m: Module, block: AxiStreamBlock, jobs: Any, sums: Any) -> None:
    """Take each job's `sums` through the post-process, once the last job's results have left."""
    lanes = len(sums.payload)
    m.submodules.post = post = PostProcess(lanes)
    block.expose(m, "s_axis_constants", post.constants)
    block.expose(m, "m_axis_largest", post.largest)
    held: Any = Signal.like(jobs.payload)
    with m.If(fire(jobs)):
        m.d.sync += held.eq(jobs.payload)
    m.submodules.beats = beats = _walk_rows(m, held, BLOCK // lanes)
    m.d.comb += [
        *(post.settings[name].eq(held[name]) for name, _ in Settings),
        beats.job.valid.eq(delay(m, fire(jobs), _SETTLING_CLOCKS, name="settled", reset=True)),
        beats.step.ready.eq(let_through(m, sums, post.sums, beats.step.valid)),
        post.sums.payload.eq(sums.payload),
    ]
    row_words = Array(BLOCK_WORDS[it] * LANES // lanes for it in Output)[jobs.payload.output[:2]]
    _send(m, block, jobs, post.results, post.results.payload, row_words)


def _send(
    m: Module, block: AxiStreamBlock, jobs: Any, source: Any, words: Value, row_words: Any
) -> None:
    """`row_words` for each row of each block of a job, with `tlast` on the last."""
    m.submodules.results = walker = _walk_rows(m, jobs.payload, row_words)
    out: Any = stream.Signature(len(words) + 1).create()
    block.expose(m, "m_axis_results", out)
    m.d.comb += [
        walker.job.valid.eq(jobs.valid),
        jobs.ready.eq(walker.job.ready),
        walker.step.ready.eq(let_through(m, source, out, walker.step.valid)),
        out.payload.eq(Cat(words, walker.last.all())),
    ]


def _walk_rows(m: Module, job: Any, row_steps: Any) -> Walker:
    walker = Walker([len(job.blocks), len(job.rows), len(Value.cast(row_steps))])
    m.d.comb += walker.describe([job.blocks, job.rows, row_steps])
    return walker
