import re
from collections import Counter

import numpy as np
import pytest
from amaranth.sim import Simulator

from tests.icarus import Design
from twinmac.export.bundles.engine import engine_test
from twinmac.export.bundles.matmul import Matmul
from twinmac.rtl.gemv.lanes import Lanes
from twinmac.rtl.primitives.dsp import Mode
from twinmac.rtl.standalone import AxiStreamEngine
from twinmac.spec.config import GemvConfig

FULL = GemvConfig()


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return Design(AxiStreamEngine(FULL), tmp_path_factory.mktemp("full"))


def clocks_a_tile(design, rows, **sharing):
    """How much later the results come for one more tile, with nothing stalled."""
    one, two = (
        design.run(engine_test(FULL, [Matmul.random(0, rows, 1, groups, **sharing)]), stalls=0)
        for groups in (1, 2)
    )
    return two["results"].first - one["results"].first


def test_v1_four_cores_of_32_lanes_do_128_macs_in_every_clock(full):
    assert 2 * 64 * 32 / clocks_a_tile(full, rows=2) == 128


def test_v1_one_row_keeps_up_with_a_line_of_weights_in_every_clock(full):
    streams = full.run(engine_test(FULL, [Matmul.random(0, 1, 2, 6)]), stalls=0)
    assert streams["weights"].clocks == streams["weights"].count


def test_v2_each_activation_gives_a_table_of_its_16_products():
    lanes = Lanes(1)

    async def bench(ctx):
        for activation in range(-128, 128):
            ctx.set(lanes.load, 1)
            await ctx.tick()
            ctx.set(lanes.load, 0)
            ctx.set(lanes.activations, activation & 0xFF)
            await ctx.tick()
            ctx.set(lanes.activations, 0)
            for weight in range(-8, 8):
                ctx.set(lanes.weights, weight & 0xF)
                await ctx.tick()
                assert ctx.get(lanes.products[0]) == activation * weight

    simulator = Simulator(lanes)
    simulator.add_clock(1e-6)
    simulator.add_testbench(bench)
    simulator.run()


def test_v2_and_correction_4_the_lanes_have_no_multiplier(full):
    lanes = re.sub("//.*", "", full.module("dut_lanes"))
    assert "DSP48E2" not in lanes and " * " not in lanes and "low_table_7_3" in lanes


def test_v3_each_tree_begins_with_16_dsps_that_only_add(full):
    kinds = Counter((dsp["OPMODE"], dsp["USE_MULT"]) for dsp in full.primitives("DSP48E2"))
    adders, scalers = (f"9'd{mode.value}" for mode in (Mode.AB_PLUS_C, Mode.M_PLUS_C))
    assert kinds == {(adders, '"NONE"'): 4 * 16, (scalers, '"MULTIPLY"'): 4}


def test_v3_the_tree_holds_the_largest_sums(full):
    matmul = Matmul.random(0, 2, 1, 2)
    matmul.activations[:] = np.array([-128, 127]).reshape(2, 1, 1)
    matmul.weights[:] = np.resize([-8, 7, -8], (64, 1, 1))
    matmul.sub_scales[:] = np.resize([-128, 127], (64, 1))
    matmul.exponents[:] = 7
    full.run(engine_test(FULL, [matmul]))


def test_v5_activations_wait_in_l1_before_their_weights_come(full):
    streams = full.run(engine_test(FULL, [Matmul.random(0, 2, 1, 4)]), stalls=0)
    assert streams["activations0"].last < 17


@pytest.mark.parametrize(
    ("rows", "cores", "head_parallel", "clocks"),
    [(1, 1, False, 64), (1, 2, False, 32), (1, 3, False, 32), (3, 2, True, 128), (4, 4, True, 64)],
)
def test_v7_each_mode_takes_its_stated_clocks_a_tile(full, rows, cores, head_parallel, clocks):
    assert clocks_a_tile(full, rows, cores=cores, head_parallel=head_parallel) == clocks


def test_v7_both_modes_with_1_to_4_cores_give_the_same_sums(full):
    matmuls = [
        Matmul.random(cores, rows, 1, 2, cores=cores, head_parallel=head_parallel)
        for cores in (1, 2, 3, 4)
        for head_parallel, rows in ((False, 1), (True, cores + 1))
    ]
    full.run(engine_test(FULL, matmuls), stalls=50)


@pytest.mark.parametrize("config", [GemvConfig(1, 16), GemvConfig(3, 2)], ids=str)
def test_fewer_cores_and_lanes_take_more_steps_to_the_same_sums(tmp_path, config):
    matmuls = [Matmul.random(0, 1, 1, 2, cores=4), Matmul.random(1, 4, 1, 1, head_parallel=True)]
    Design(AxiStreamEngine(config), tmp_path).run(engine_test(config, matmuls))
