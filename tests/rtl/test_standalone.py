"""The bare array, the SFU and the post-process as blocks. Their bundles' tests cover the values."""

import numpy as np
import pytest

from tests.icarus import Design, run_testbench
from twinmac.export.bundles.array import array_test
from twinmac.export.bundles.matmul import REQUANT, Matmul
from twinmac.export.bundles.post_process import post_process_test
from twinmac.export.bundles.sfu import VectorJob, sfu_test
from twinmac.rtl.standalone import ArrayConfig, AxiStreamPostProcess, AxiStreamSfu, BareArray
from twinmac.spec.isa import Opcode, Operand, Output, VectorFlags


@pytest.mark.parametrize(("weight_bits", "height"), [(2, 4), (7, 32), (9, 2)])
def test_the_array_takes_a_row_in_every_clock_whatever_its_weights(tmp_path, weight_bits, height):
    config = ArrayConfig(weight_bits, width=4, height=height, cascade=min(height, 16))
    rng, limit = np.random.default_rng(0), 1 << weight_bits - 1
    passes = [(np.full((8, height), -limit), np.full((2, height), -128))]
    for _ in range(3):
        passes.append(
            (rng.integers(-limit, limit, (8, height)), rng.integers(-128, 128, (2, height)))
        )
    block = BareArray(config)
    streams = Design(block, tmp_path).run(array_test(config, passes))
    assert streams["sums"].count == streams["sums"].clocks == 8
    assert streams["sums"].first - streams["inputs"].first == block.latency


@pytest.fixture(scope="module")
def sfu(tmp_path_factory):
    return Design(AxiStreamSfu(8), tmp_path_factory.mktemp("sfu"))


def test_the_sfu_takes_and_gives_a_word_a_clock(sfu):
    job = VectorJob.random(0, Opcode.CVO_GELU, length=100 * 8, operand=Operand.MATRIX)
    streams = sfu.run(sfu_test(8, [job]), stalls=0)
    assert [streams[name].clocks for name in ("a", "b", "results")] == [100] * 3


@pytest.mark.parametrize("stream", ["results", "rows"])
def test_the_sfu_loses_nothing_while_an_output_is_blocked(sfu, stream):
    """The job gives more of each than its FIFO holds."""
    job = VectorJob.random(0, Opcode.CVO_EXP, tokens=80, length=8, flags=VectorFlags.row_result)
    sfu_test(8, [job]).write("dut", sfu.folder / "tb")
    bench = sfu.folder / "tb" / "dut_tb.v"
    ready = f"{stream}_ready <= "
    bench.write_text(bench.read_text().replace(f"{ready}unstalled(0)", f"{ready}clock > 300"))
    assert run_testbench(sfu.folder, "+stalls=0")[stream].first > 300


def test_the_post_process_takes_the_clocks_that_its_data_sheet_gives(tmp_path):
    lanes, rows = 8, 3
    design = Design(AxiStreamPostProcess(lanes), tmp_path)
    for output, clocks in {Output.BF16: 1, Output.RAW: 4, Output.INT8: lanes}.items():
        matmul = Matmul.random(0, rows, 1, 1, flags=7, output=output, **REQUANT)
        sums = design.run(post_process_test(lanes, [matmul]), stalls=0)["sums"]
        assert sums.last - sums.first == (rows * 64 // lanes - 1) * clocks
