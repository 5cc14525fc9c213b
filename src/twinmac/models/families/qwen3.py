"""Qwen3: Qwen2 with a norm on each query and key in place of the biases."""

from dataclasses import replace

from twinmac.models.families import qwen2
from twinmac.models.family import Stored
from twinmac.models.graph import Graph
from twinmac.models.settings import Settings


def _graph(config: Settings) -> Graph:
    return qwen2.stack(config.with_defaults(head_dim=128), qk_norm=True)


FAMILY = replace(
    qwen2.FAMILY,
    model_types=("qwen3",),
    graph=_graph,
    layer_modules={
        **qwen2.FAMILY.layer_modules,
        "q_norm": Stored("self_attn.q_norm"),
        "k_norm": Stored("self_attn.k_norm"),
    },
)
