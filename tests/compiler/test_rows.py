"""Rows of many sequences and of trees share a pass, and each gets the logits of its own text."""

from itertools import zip_longest

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import rel_entr, softmax

from tests.compiler.harness import Harness, check_run, run_rows, segment_bytes
from tests.compiler.shapes import llama_1b, shape, smollm2_135m
from tests.quantize.dequantized import dequantized
from twinmac.compiler.batches import Batch
from twinmac.compiler.model import CompiledModel
from twinmac.devices.backends import ModelledDevice
from twinmac.errors import TwinmacError
from twinmac.models.blocks.attention import Attention
from twinmac.models.blocks.convolution import Convolution
from twinmac.models.device_graph import DeviceGraph
from twinmac.models.graph import Graph
from twinmac.models.rows import Row, text_rows, tree_rows
from twinmac.runtime.runner import FloatRunner
from twinmac.spec.config import PRESETS

KV260, TINY = PRESETS["kv260"], PRESETS["tiny"]
TEXTS = np.random.default_rng(0).integers(0, 300, (5, 170)).tolist()
TABLES = np.random.default_rng(1).permutation(20)[:15].reshape(5, 3).tolist()
NAMES = ["qwen2", "gemma3", "gpt2", "lfm3", "gemma4"]


def kl(expected, found):
    return rel_entr(softmax(expected, axis=-1), softmax(found, axis=-1)).sum(axis=-1).mean()


def interleaved(seed):
    """All the texts' rows, in stretches of any length, and each row's text and position."""
    rng, pieces = np.random.default_rng(seed), []
    for number, text in enumerate(TEXTS):
        rows = [(it, number) for it in text_rows(text, 0, "all", TABLES[number])]
        cuts = np.cumsum(rng.choice([1, 1, 1, 2, 5, 30, 70], len(text))).tolist()
        pieces.append([rows[a:b] for a, b in zip([0, *cuts], cuts, strict=False)])
    turns = zip_longest(*pieces)
    rows, numbers = zip(*(it for turn in turns for piece in turn for it in piece), strict=True)
    return rows, (list(numbers), [row.position for row in rows])


@pytest.mark.parametrize("hardware", [KV260, TINY], ids=["kv260", "tiny"])
@pytest.mark.parametrize("name", NAMES)
def test_sequences_in_scattered_pages_get_the_logits_that_they_would_alone(
    converted, name, hardware
):
    alone = np.array([Harness(converted(name), KV260, 200).logits(text) for text in TEXTS])
    rows, places = interleaved(len(name))
    found = run_rows(Harness(converted(name), hardware, 200, seed=1, pages=20).runner, rows)
    np.testing.assert_array_equal(found, alone[places])


def test_the_float_model_takes_the_same_rows(converted):
    model = dequantized(converted("gemma3"))
    alone = np.array([model.logits(model.forward([text]))[0] for text in TEXTS])
    rows, places = interleaved(0)
    found = run_rows(FloatRunner(model, 20 * 64), rows)
    np.testing.assert_allclose(found, alone[places], atol=1e-4 * np.ptp(alone))


def test_two_sequences_can_share_the_pages_of_their_beginning(converted):
    text = TEXTS[0][:128] + TEXTS[1][128:]
    expected = Harness(converted("qwen2"), KV260, 200).logits(text)[128:]
    runner = Harness(converted("qwen2"), KV260, 200, seed=1, pages=5).runner
    run_rows(runner, text_rows(TEXTS[0], 0, "none", [4, 1, 2]))
    found = run_rows(runner, text_rows(text[128:], 128, "all", [4, 1, 0]))
    np.testing.assert_array_equal(found, expected)


@st.composite
def trees(draw):
    """A root's position, and each later node's parent. Only the last group of 32 may branch."""
    root, size = draw(st.integers(1, 130)), draw(st.integers(2, 32))
    first = max((root + size - 1) // 32 * 32 - root - 1, 0)
    # No node is so deep that a window of 20 would end within the tree.
    parents, depths = [], [0]
    for node in range(1, size):
        choices = [it for it in range(first, node) if depths[it] < max(19, first + 1)]
        parents.append(node - 1 if node <= first else draw(st.sampled_from(choices)))
        depths.append(depths[parents[-1]] + 1)
    return root, parents


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=12)
@given(trees())
def test_each_guess_of_a_tree_gets_the_logits_of_its_own_branch(converted, name, tree):
    root, parents = tree
    tokens, before = TEXTS[1][: len(parents) + 1], text_rows(TEXTS[0][:root], 0, "none", TABLES[0])
    rows = tree_rows(tokens, parents, root, TABLES[0])
    runner = Harness(converted(name), KV260, 200, pages=20).runner
    floats = FloatRunner(dequantized(converted(name)), 20 * 64)
    branches = [tokens[:1]]
    for token, parent in zip(tokens[1:], parents, strict=True):
        branches.append([*branches[parent], token])
    for each, tolerance in ((runner, 0), (floats, 1e-3)):
        found = run_rows(each, before + rows)
        expected = [run_rows(each, text_rows(it, root, "last", TABLES[0]))[0] for it in branches]
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("count", [1, 8, 70])
def test_a_position_apart_from_its_slot_means_what_it_does_in_float(converted, name, count):
    before, plain = text_rows(TEXTS[0][:30], 0, "none"), text_rows(TEXTS[1][:count], 30, "all")
    moved = [row._replace(position=row.position + 200) for row in plain]
    floats = FloatRunner(dequantized(converted(name)), 320)
    expected, unmoved = (run_rows(floats, before + rows) for rows in (moved, plain))
    found = run_rows(Harness(converted(name), KV260, 320).runner, before + moved)
    assert kl(expected, found) < kl(expected, unmoved) / 4


def test_only_the_rows_that_want_logits_give_them(converted):
    harness = Harness(converted("llama"), KV260, 200)
    expected, wanted = harness.logits(TEXTS[0]), [0, 1, 2, 40, 100, 101]
    rows = [it._replace(wants_logits=it.slot in wanted) for it in text_rows(TEXTS[0], 0, "none")]
    np.testing.assert_array_equal(run_rows(harness.runner, rows), expected[wanted])


@pytest.mark.parametrize(
    "graph",
    [smollm2_135m(2), llama_1b(2), shape(64, 256, 512, 40, 40, 64, 1, window=512)],
    ids=["135M", "1B", "40 heads"],
)
def test_three_programs_at_most_serve_up_to_32_rows_of_any_streams_without_a_race(graph):
    model, programs = CompiledModel(graph, KV260, 4096, pages=1023), set()
    rng = np.random.default_rng(0)
    for streams, tokens in [(1, 2), (2, 1), (16, 1), (3, 5), (2, 16), (32, 1), (1, 32)]:
        rows = []
        for pages in rng.permutation(1023)[: 31 * streams].reshape(streams, -1).tolist():
            rows += text_rows([0] * tokens, int(rng.integers(1900)), "all", pages)
        program, arguments = model.prepare(Batch.of(rows))
        check_run(program, arguments, KV260, segment_bytes(model))
        programs.add(program)
    assert len(programs) <= 3


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([Row(0, 5, 5, hidden=1 << 5)], "can hide only earlier slots"),
        ([Row(0, 5, 128)], "do not fit the context"),
        ([Row(0, -1, 5)], "do not fit the context"),
        ([Row(0, 5, 5, pages=[2])], "none of the pool's 2 pages"),
        ([Row(0, 70, 70, pages=[0])], "none of the pool's 2 pages"),
        ([Row(0, 70, 70, pages=[2, 0])], "outside its segment"),
        ([Row(0, 5, 5, pages=[1]), Row(0, 69, 69)], "the same place"),
    ],
)
def test_a_row_that_has_no_place_is_refused(converted, rows, cause):
    with pytest.raises(TwinmacError, match=cause):
        run_rows(Harness(converted("llama"), KV260, 128).runner, rows)


@pytest.mark.parametrize("hardware", [KV260, TINY], ids=["kv260", "tiny"])
def test_a_page_of_wide_convolution_state_is_copied_whole(hardware):
    """On `tiny`, it is larger than L2."""
    graph = Graph(64, 64, 128, ((Convolution(2560, 3), Attention(2, 2, 64, 1.0)),), 1e-5)
    model, device = CompiledModel(DeviceGraph(graph), hardware, 128, 3), ModelledDevice(hardware)
    number, size = model.ddr.symbols["layers.0.conv.state"].segment, 3 * 64 * 5120
    before = np.random.default_rng(0).integers(0, 256, segment_bytes(model)[number], np.uint8)
    device.allocate(number, len(before))
    device.write(number, 0, before)
    device.run(*model.page_copy(2, 0))
    pages = device.read(number, 0, size).reshape(3, -1)
    np.testing.assert_array_equal(pages, before[:size].reshape(3, -1)[[2, 1, 2]])
