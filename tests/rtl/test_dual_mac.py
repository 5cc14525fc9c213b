import itertools
from pathlib import Path

import numpy as np
import pytest

from tests.icarus import Design
from twinmac.errors import TwinmacError
from twinmac.export.bundles.dual_mac import Inputs, dual_mac_test, repeated
from twinmac.host.tools import run_tool
from twinmac.rtl.blocks.dual_mac import DualMac, DualMacConfig

W4A8 = DualMacConfig()
WEIGHTS = range(-8, 8)


@pytest.fixture(scope="module")
def mac(tmp_path_factory):
    return Design(DualMac(), tmp_path_factory.mktemp("dual_mac"))


def test_d1_one_dsp_holds_both_weights_a_guard_of_19_zeros_apart(mac):
    (dsp,) = mac.primitives("DSP48E2")
    assert ", 19'd0, " in dsp["A"]


def test_d1_and_correction_1_all_65536_operand_triples_are_exact_at_one_a_clock(mac):
    triples = itertools.product(WEIGHTS, WEIGHTS, range(-128, 128))
    streams = mac.run(dual_mac_test(W4A8, (Inputs(*t, accumulate_done=1) for t in triples)))
    assert streams["sums"].count == streams["sums"].clocks == 65_536


def test_d2_a_negative_lower_sum_gives_back_what_it_borrowed_and_no_clock_is_lost(mac):
    clocks = [*repeated(3, -8, 127, 5), *repeated(0, 1, -1, 1), *repeated(-8, 7, -128, 9)]
    streams = mac.run(dual_mac_test(W4A8, clocks))
    assert streams["inputs"].clocks == 15
    assert streams["sums"].last - streams["inputs"].last == DualMac.latency == 4


def test_d2_every_weight_pair_is_exact_at_full_depth(mac):
    bench = Path(__file__).with_name("full_depth.v")
    sources = [bench, *mac.folder.glob("rtl/*.v"), *mac.folder.glob("primitives/*.v")]
    flags = ["--binary", "-Wno-lint", "-MAKEFLAGS", "OPT_FAST=-O0 OPT_GLOBAL=-O0"]
    run_tool("verilator", [*flags, "--top-module", "full_depth", *sources], mac.folder)
    printed = run_tool(str(mac.folder / "obj_dir" / "Vfull_depth"), [])
    sums = [line.split()[1:] for line in printed.splitlines() if line.startswith("sums")]
    cases = np.array(list(itertools.product((-128, -1, 127), WEIGHTS, WEIGHTS)))
    assert np.array_equal(np.array(sums, int), 4095 * cases[:, :1] * cases[:, 1:])


def test_correction_2_the_4096th_largest_product_overflows(mac):
    assert W4A8.max_depth == 4095
    mac.run(dual_mac_test(W4A8, repeated(-8, -8, -128, 4095)))
    with pytest.raises(TwinmacError, match=r"FAIL: sums\[0\]"):
        mac.run(dual_mac_test(W4A8, repeated(-8, -8, -128, 4096)))


@pytest.mark.parametrize(
    ("weight_bits", "activation_bits", "depth"), [(5, 8, 1023), (8, 8, 15), (9, 9, 1), (2, 18, 15)]
)
def test_d3_the_depth_follows_from_the_widths(tmp_path, weight_bits, activation_bits, depth):
    config = DualMacConfig(weight_bits, activation_bits)
    assert config.max_depth == depth
    weight, activation = -(2 ** (weight_bits - 1)), -(2 ** (activation_bits - 1))
    clocks = repeated(weight, weight, activation, depth) + repeated(
        ~weight, weight, ~activation, depth
    )
    Design(DualMac(config), tmp_path).run(dual_mac_test(config, clocks))


@pytest.mark.parametrize(
    ("parameters", "nearest"),
    [
        ({"weight_bits": 8, "depth": 4095}, 15),
        ({"depth": 4096}, 4095),
        ({"depth": 0}, 1),
        ({"weight_bits": 10}, 9),
        ({"activation_bits": 19}, 18),
    ],
)
def test_d3_what_cannot_work_is_refused_with_the_nearest_that_would(parameters, nearest):
    with pytest.raises(TwinmacError, match=rf"nearest: {nearest}\)"):
        DualMacConfig(**parameters)


def test_m5_and_correction_3_a_local_sum_obeys_enable_flush_and_accumulate_done(mac):
    operand, absent = Inputs(2, -3, 5), Inputs(7, 7, 99, enable=0)
    done = operand._replace(accumulate_done=1)
    sequences = {
        (20, -30): [operand, absent, absent, done],
        (10, -15): [operand, operand, absent._replace(flush=1), done],
        (30, -45): [operand, operand._replace(flush=1), operand, done],
        (40, -60): [operand] * 4 + [absent._replace(accumulate_done=1)],
        (0, 0): [operand, absent._replace(flush=1, accumulate_done=1)],
    }
    test = dual_mac_test(W4A8, itertools.chain(*sequences.values()))
    assert test.sinks[0].values == list(sequences)
    mac.run(test)
