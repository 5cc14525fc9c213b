"""Graphs with the sizes of published models. The compiler needs no weights."""

from dataclasses import replace

from twinmac.models.blocks.attention import Attention, Rope
from twinmac.models.blocks.ffn import Ffn
from twinmac.models.device_graph import DeviceGraph
from twinmac.models.graph import Graph


def shape(
    vocab,
    hidden,
    ffn,
    heads,
    kv_heads,
    head_size,
    layers,
    window=None,
    *,
    activation="silu",
    gated=True,
    qk_norm=False,
    post_norm=False,
    biases=(),
    **options,
):
    """With a `window`, five layers in six slide."""
    far = Attention(heads, kv_heads, head_size, head_size**-0.5, Rope((0.5,) * (head_size // 2)))
    far = replace(far, qk_norm=qk_norm, post_norm=post_norm, biases=biases)
    near = replace(far, rope=Rope((0.25,) * (head_size // 2)), window=window) if window else far
    second = Ffn(ffn, activation, gated, post_norm=post_norm)
    blocks = tuple((far if index % 6 == 5 else near, second) for index in range(layers))
    return DeviceGraph(Graph(vocab, hidden, 131_072, blocks, 1e-5, **options))


def smollm2_135m(layers=30, vocab=49_152):
    return shape(vocab, 576, 1536, 9, 3, 64, layers)


def llama_1b(layers=16, vocab=128_256):
    return shape(vocab, 2048, 8192, 32, 8, 64, layers)


def llama_3b(layers=28, vocab=128_256):
    return shape(vocab, 3072, 8192, 24, 8, 128, layers)


def gemma_4b(layers=34, vocab=262_144):
    options = {"activation": "gelu", "qk_norm": True, "post_norm": True}
    return shape(vocab, 2560, 10_240, 8, 4, 256, layers, 1024, **options)
