import numpy as np
import pytest
from scipy.special import log_softmax

from tests.compiler.conftest import VARIANTS
from tests.compiler.harness import Harness, batch, check_run, segment_bytes
from tests.compiler.shapes import gemma_4b, llama_3b, shape, smollm2_135m
from tests.quantize.dequantized import dequantized
from twinmac.compiler.memory import ddr
from twinmac.compiler.model import MAX_CONTEXT, CompiledModel
from twinmac.errors import TwinmacError
from twinmac.spec.config import PRESETS, GemmConfig, Hardware

KV260, TINY = PRESETS["kv260"], PRESETS["tiny"]
IDS = np.random.default_rng(0).integers(0, 300, 300)


@pytest.mark.parametrize("name", VARIANTS)
def test_every_position_follows_the_float_model_with_the_same_weights(converted, name):
    reference = dequantized(converted(name))
    expected = log_softmax(reference.logits(reference.forward(IDS[None]))[0], axis=-1)
    found = log_softmax(Harness(converted(name), KV260, 300).logits(IDS), axis=-1)
    divergence = (np.exp(expected) * (expected - found)).sum(axis=-1)
    assert divergence.mean() < 0.002 * len(reference.graph.layers)
    assert divergence.max() < 0.05


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_depend_on_neither_batches_engine_hardware_nor_noise(converted, name):
    model = converted(name)
    expected = Harness(model, KV260, 300).logits(IDS)
    for seed, (hardware, context, sizes, engine) in enumerate(
        [
            (KV260, 512, [3, 1, 21, 22, 32, 33, 52, 53, 2], "gemm"),
            (KV260, 301, [127, 65, 64], "gemm"),
            (TINY, 512, [7, 40], "gemm"),
            (Hardware(gemm=GemmConfig(arrays=2)), 300, [33, 200], "gemm"),
            (TINY, 300, [], "gemv"),
        ]
    ):
        found = Harness(model, hardware, context, seed + 1).logits(IDS, sizes, engine)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", ["gemma3", "gpt2", "blocks", "lfm2", "gemma4"])
@pytest.mark.parametrize("size", [1, 9, 40, 101])
def test_batches_without_logits_and_with_the_last_agree_with_all(converted, name, size):
    expected = Harness(converted(name), KV260, 300).logits(IDS[: 2 * size])
    harness = Harness(converted(name), KV260, 300, seed=1)
    harness.run(IDS[:size], 0, logits="none")
    found = harness.run(IDS[size : 2 * size], size, logits="last")
    np.testing.assert_array_equal(found, expected[-1:])


def test_a_rejected_guess_leaves_nothing_behind(converted):
    expected = Harness(converted("gemma3"), KV260, 300).logits(IDS[:90])
    harness = Harness(converted("gemma3"), KV260, 300, seed=1)
    harness.run(IDS[:60], 0)
    harness.run(IDS[200:232], 60)
    np.testing.assert_array_equal(harness.run(IDS[60:61], 60, "gemv"), expected[60:61])
    np.testing.assert_array_equal(harness.run(IDS[61:90], 61), expected[61:])


def test_a_model_cut_into_many_segments_gives_the_same_logits(converted, monkeypatch):
    expected = Harness(converted("blocks"), KV260, 512).logits(IDS[:140])
    monkeypatch.setattr(ddr, "SEGMENT_BYTES", 200_000)
    harness = Harness(converted("blocks"), KV260, 512)
    names = [segment.name for segment in harness.model.ddr.segments]
    assert names.count("weights") >= 7
    assert names.count("KV cache") >= 3
    np.testing.assert_array_equal(harness.logits(IDS[:140]), expected)


def test_one_routine_decodes_at_every_position_and_one_checks_up_to_15_guesses():
    model = CompiledModel(smollm2_135m(), KV260, 4096)
    assert model.max_tokens(None) == 32
    assert len({model.prepare(batch("gemv", 1, at, "last"))[0] for at in range(0, 4096, 65)}) == 1
    checks = {
        model.prepare(batch("gemm", n, at, "all"))[0] for n in (1, 2, 16) for at in (0, 999, 4080)
    }
    assert len(checks) == 1


@pytest.mark.parametrize("graph", [shape(64, 960, 2560, 15, 5, 64, 2), llama_3b(2, 64)])
def test_every_batch_up_to_the_largest_has_a_routine(graph):
    """Longer contexts leave room for fewer rows, though not steadily so."""
    model = CompiledModel(graph, KV260, 8192)
    for position in (0, 230, 1000, 2040, 3000, 6000):
        for tokens in {17, model.max_tokens(None), 33, model.max_tokens(position)}:
            if tokens <= model.max_tokens(position):
                run = model.prepare(batch("gemm", tokens, position, "last"))
                check_run(*run, KV260, segment_bytes(model))


@pytest.mark.parametrize(
    ("graph", "hardware", "context"),
    [
        (llama_3b(), KV260, 4096),
        (gemma_4b(), KV260, 4096),
        (smollm2_135m(), KV260, MAX_CONTEXT),
        (smollm2_135m(), TINY, 4096),
    ],
)
def test_large_shapes_and_long_contexts_compile(graph, hardware, context):
    model = CompiledModel(graph, hardware, context)
    sizes = segment_bytes(model)
    assert len(sizes) <= 16
    assert max(sizes.values()) <= 256 * 2**20
    weights = [segment.size_bytes for segment in model.ddr.segments if segment.name == "weights"]
    assert sum(weights) == sum(graph.sections.values())

    late = context * 3 // 4
    for engine, tokens, position, logits in [
        ("gemv", 1, context - 1, "last"),
        ("gemm", model.max_tokens(0), 0, "last"),
        ("gemm", model.max_tokens(late), late, "all"),
    ]:
        program, arguments = model.prepare(batch(engine, tokens, position, logits))
        check_run(program, arguments, hardware, sizes)
        layers = {label.layer for label in program.labels}
        assert len(program.labels) == len(program)
        assert layers == {None, *range(len(graph.graph.layers))}


@pytest.mark.parametrize("context", [1, 2, 33, 65, 257, 700])
def test_every_batch_that_is_offered_has_a_routine(context):
    model = CompiledModel(shape(64, 128, 512, 4, 2, 64, 1, window=40), TINY, context)
    for position in range(context):
        most = model.max_tokens(position)
        assert 1 <= most <= min(context - position, model.max_tokens(0))
        for tokens in {1, (most + 1) // 2, most}:
            model.prepare(batch("gemm", tokens, position, "all"))


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: CompiledModel(smollm2_135m(), KV260, 0), "use 1 to 32768"),
        (lambda: CompiledModel(smollm2_135m(), KV260, 32_769), "use 1 to 32768"),
        (lambda: CompiledModel(gemma_4b(), TINY, 32_768), "256 KiB of L2"),
        (lambda: CompiledModel(llama_3b(layers=700), KV260, 64), r"needs 35\.\d GiB for weights"),
        (lambda: prepare("gemv", 1, 200, "last"), "do not fit the context of 200"),
        (lambda: prepare("gemv", 2, 0, "last"), "1 to 1 tokens, not 2"),
        (lambda: prepare("gemm", 129, 0, "last"), "1 to 128 tokens, not 129"),
        (lambda: prepare("cpu", 1, 0, "last"), "no engine 'cpu'"),
        (lambda: prepare("gemm", 4, 197, "all"), "at position 200"),
    ],
)
def test_what_cannot_work_is_refused(attempt, cause):
    with pytest.raises(TwinmacError, match=cause):
        attempt()


def prepare(*shape):
    return CompiledModel(smollm2_135m(layers=1), KV260, 200).prepare(batch(*shape))
