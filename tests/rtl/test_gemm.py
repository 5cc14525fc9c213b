from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from amaranth.sim import Simulator

from tests.icarus import Design
from twinmac.export.bundles.engine import engine_test
from twinmac.export.bundles.matmul import Matmul
from twinmac.rtl.gemm.sequencer import Sequencer
from twinmac.rtl.interfaces import engine_signature
from twinmac.rtl.primitives.dsp import Mode
from twinmac.rtl.standalone import AxiStreamEngine
from twinmac.spec.config import GemmConfig

FULL = GemmConfig()
SMALL = GemmConfig(width=4, height=32, cascade=12)


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return Design(AxiStreamEngine(FULL), tmp_path_factory.mktemp("full"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return Design(AxiStreamEngine(SMALL), tmp_path_factory.mktemp("small"))


def test_m1_the_full_array_does_2048_macs_in_every_clock_across_tiles(full):
    rows, groups = 32, 3
    streams = full.run(engine_test(FULL, [Matmul.random(0, rows, 1, groups)]), stalls=0)
    assert rows * 64 * groups * 32 / streams["activations0"].clocks == 2048
    assert streams["results"].clocks == streams["results"].count


def test_m3_sixteen_rows_take_tiles_as_fast_as_their_lines_arrive(full):
    streams = full.run(engine_test(FULL, [Matmul.random(0, 16, 2, 4)]), stalls=0)
    assert streams["weights"].clocks == streams["weights"].count == 8 * 17


def test_m2_and_correction_3_each_column_is_two_cascades_of_16(full):
    pes = [dsp for dsp in full.primitives("DSP48E2") if dsp["CEA2"] == "load"]
    modes = [Mode(int(dsp["OPMODE"].split("d")[1])) for dsp in pes]
    assert Counter(modes) == {Mode.M_PLUS_C: 32 * 2, Mode.M_PLUS_PCIN: 32 * 2 * 15}


def test_m5_every_dsp_has_its_m_register(full):
    assert [dsp["MREG"] for dsp in full.primitives("DSP48E2")] == ["1"] * (1024 + 64)


def test_m3_passes_follow_every_max_of_rows_and_half_the_width_clocks(tmp_path):
    config = GemmConfig(width=8, height=8, cascade=4)
    design, passes = Design(AxiStreamEngine(config), tmp_path), 3 * config.passes_per_tile
    for rows in (1, 2, 3, 4, 9):
        streams = design.run(engine_test(config, [Matmul.random(rows, rows, 1, 3)]), stalls=0)
        assert streams["activations0"].clocks == (passes - 1) * max(rows, 4) + rows


def test_m3_and_m4_a_tile_stays_while_its_activations_and_results_stall(small):
    shapes = [(1, 2, 2), (2, 1, 2), (5, 1, 2)]
    small.run(engine_test(SMALL, [Matmul.random(1, *shape) for shape in shapes]), stalls=70)


def test_m6_both_channels_keep_their_signs_at_every_extreme(small):
    pairs = np.array([(high, low) for high in range(-8, 8) for low in (-8, -1, 0, 7)], np.int8)
    matmul = Matmul.random(0, 3, 2, 1)
    matmul.weights[:] = pairs[:, ::-1].reshape(-1, 1, 1)
    matmul.activations[:] = np.array([-128, -1, 127]).reshape(-1, 1, 1)
    small.run(engine_test(SMALL, [matmul]))


def test_d4_a_reduction_beyond_the_dual_macs_depth_stays_exact(small):
    matmul = Matmul.random(0, 1, 1, 4096 // 32 + 1)
    for array, value in ((matmul.activations, -128), (matmul.weights, -8), (matmul.exponents, 7)):
        array[:] = value
    signs = np.resize(np.array([-128, 127, 127], np.int8), (64, 1))
    matmul = replace(matmul, sub_scales=np.broadcast_to(signs, matmul.sub_scales.shape).copy())
    assert matmul.sums().min() == -4128 * 2**24
    small.run(engine_test(SMALL, [matmul]), stalls=0)


@pytest.mark.parametrize(
    ("config", "shapes"),
    [
        (GemmConfig(2, 2, 1, 1), [(2, 1, 1)]),
        (GemmConfig(2, 8, 5, 4), [(1, 1, 1), (10, 1, 1)]),
        (GemmConfig(16, 2, 2, 2), [(3, 1, 1)]),
    ],
    ids=["2x2", "2x8, 4 arrays", "16x2, 2 arrays"],
)
def test_m8_other_widths_heights_cascades_and_numbers_of_arrays(tmp_path, config, shapes):
    matmuls = [Matmul.random(seed, *shape) for seed, shape in enumerate(shapes)]
    Design(AxiStreamEngine(config), tmp_path).run(engine_test(config, matmuls), stalls=40)


def test_m6_a_full_result_memory_holds_back_the_next_block_and_loses_no_row(small):
    """The second block would overwrite rows of the first that have not yet left."""
    test = engine_test(SMALL, [Matmul.random(0, 60, 2, 1)])
    streams = small.run(test, stalls=0)
    assert streams["activations0"].clocks > streams["activations0"].count


def test_m6_a_late_row_does_not_meet_its_own_sum_before_that_is_stored():
    """Row 1 of a tile comes late, and both rows of the next tile straight after it."""
    job = engine_signature(FULL.max_rows, 1)["job"].signature.members["payload"].shape
    sequencer, visits = Sequencer(FULL, job, revisit_clocks=3), []

    async def bench(ctx):
        ctx.set(sequencer.job.payload, {"rows": 2, "blocks": 1, "tiles": 2})
        ctx.set(sequencer.tile.valid, 1)
        ctx.set(sequencer.room, 1)
        for clock in range(70):
            ctx.set(sequencer.job.valid, clock == 0)
            if ctx.get(sequencer.step.valid):
                visits.append(clock)
            ctx.set(sequencer.present, not visits or clock > 50)
            await ctx.tick()

    simulator = Simulator(sequencer)
    simulator.add_clock(1e-6)
    simulator.add_testbench(bench)
    simulator.run()
    _, late, _, again = visits
    assert again - late >= 3
