"""An engine on its own."""

from typing import Any

from amaranth import Module

from twinmac.rtl.blocks.fifo import Fifo
from twinmac.rtl.blocks.streams import fire
from twinmac.rtl.gemm.core import GemmCore
from twinmac.rtl.gemv.cores import GemvCores
from twinmac.rtl.interfaces import LINE_BITS, WORD_BITS, Word
from twinmac.rtl.standalone.axi_stream import AxiStreamBlock, Streams
from twinmac.rtl.standalone.matmul_jobs import (
    SUM_LANE_BITS,
    job_layout,
    post_process_streams,
    send_post_processed,
    send_sums,
)
from twinmac.spec.config import GemmConfig, GemvConfig
from twinmac.spec.layout import LANES

_JOBS_IN_FLIGHT = 8


def engine_streams(config: GemmConfig | GemvConfig, post_process: bool) -> Streams:
    streams = {
        "s_axis_job": {"tdata": job_layout(post_process).size},
        "s_axis_weights": {"tdata": LINE_BITS},
    }
    for port in range(config.arrays if isinstance(config, GemmConfig) else 1):
        streams[f"s_axis_activations{port}"] = {"tdata": WORD_BITS, "tuser": Word["exponent"].width}
    if post_process:
        return streams | post_process_streams(LANES)
    return streams | {"m_axis_results": {"tdata": LANES * SUM_LANE_BITS, "tlast": 1}}


class AxiStreamEngine(AxiStreamBlock):
    """Whole INT8 × INT4 matmuls on the GEMM core or the GEMV cores, behind AXI4-Stream ports.

    A job gives a matmul's shape. Its tiles of weights and its activations follow, and its results
    leave by block, then row, then channel, with `tlast` on the last. Any stream may stall.
    Jobs overlap in the engine, and pass the post-process, if there is one, one at a time.
    """

    def __init__(self, config: GemmConfig | GemvConfig, post_process: bool = False) -> None:
        self.config, self.post_process = config, post_process
        super().__init__(engine_streams(config, post_process))

    def elaborate(self, platform: Any) -> Module:
        m = self.clocked_module()
        config, layout = self.config, job_layout(self.post_process)
        engine = GemmCore(config) if isinstance(config, GemmConfig) else GemvCores(config)
        m.submodules.engine = engine
        self.expose(m, "s_axis_weights", engine.weights)
        for port, activations in enumerate(engine.activations):
            self.expose(m, f"s_axis_activations{port}", activations)

        m.submodules.waiting = waiting = Fifo(layout, 2)
        m.submodules.started = started = Fifo(layout, _JOBS_IN_FLIGHT)
        self.expose(m, "s_axis_job", waiting.i)
        job = waiting.o
        m.d.comb += [
            *(
                engine.job.payload[name].eq(job.payload[name])
                for name, _ in engine.job.payload.shape()
            ),
            engine.job.valid.eq(job.valid & started.i.ready),
            job.ready.eq(engine.job.ready & started.i.ready),
            started.i.valid.eq(fire(job)),
            started.i.payload.eq(job.payload),
        ]
        send = send_post_processed if self.post_process else send_sums
        send(m, self, started.o, engine.sums)
        return m
