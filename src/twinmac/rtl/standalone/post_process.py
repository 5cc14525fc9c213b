"""The post-process on its own."""

from typing import Any

from amaranth import Module, signed
from amaranth.lib import data, stream

from twinmac.rtl.interfaces import require_lanes
from twinmac.rtl.standalone.axi_stream import AxiStreamBlock, Streams, let_through
from twinmac.rtl.standalone.matmul_jobs import (
    SUM_LANE_BITS,
    job_layout,
    post_process_streams,
    send_post_processed,
)
from twinmac.spec.layout import LANES
from twinmac.spec.numbers import SUM_BITS


def standalone_streams(lanes: int) -> Streams:
    require_lanes(lanes)
    return {
        "s_axis_job": {"tdata": job_layout(True).size},
        "s_axis_sums": {"tdata": lanes * SUM_LANE_BITS},
        **post_process_streams(lanes),
    }


class AxiStreamPostProcess(AxiStreamBlock):
    """`y = rn(rescale(sum, channel_scale, token_scale) + bias)`, for `lanes` sums a clock.

    A job gives a matmul's shape and its settings. Each transfer of its sums is taken with one of
    constants. The results leave as BF16, INT8 or integers, with `tlast` on the last, and then the
    next job is taken. Any stream but `m_axis_largest` may stall.
    """

    def __init__(self, lanes: int = LANES) -> None:
        self.lanes = lanes
        super().__init__(standalone_streams(lanes))

    def elaborate(self, platform: Any) -> Module:
        m = self.clocked_module()
        job: Any = stream.Signature(job_layout(True)).create()
        wide: Any = stream.Signature(data.ArrayLayout(SUM_LANE_BITS, self.lanes)).create()
        sums: Any = stream.Signature(data.ArrayLayout(signed(SUM_BITS), self.lanes)).create()
        self.expose(m, "s_axis_job", job)
        self.expose(m, "s_axis_sums", wide)
        let_through(m, wide, sums, 1)
        m.d.comb += [sums.payload[lane].eq(wide.payload[lane]) for lane in range(self.lanes)]
        send_post_processed(m, self, job, sums)
        return m
