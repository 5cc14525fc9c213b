"""What a model family's description holds, and how a config finds its own."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from twinmac.models import families
from twinmac.models.blocks.ffn import Activation
from twinmac.models.graph import Graph
from twinmac.models.settings import Settings

MAX_LAYERS = 1024
MAX_HEAD_SIZE = 4096

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
}


@dataclass(frozen=True)
class Stored:
    """The module of a checkpoint that holds one module of the graph."""

    module: str
    transposed: bool = False
    """Its weight is stored `[inputs, outputs]`."""
    part: tuple[int, int] = (0, 1)
    """Which of how many equal shares of its outputs."""
    offset: float = 0.0
    """Added to its weight."""
    scale: Callable[[Graph], float] | None = None
    """Multiplies its weight."""


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]
    """The values of `model_type` in config.json that it serves."""
    graph: Callable[[Settings], Graph]
    modules: Mapping[str, Stored]
    """For `embed`, `positions`, `final_norm` and `head`."""
    layer_prefix: str
    """What comes before a layer's number."""
    layer_modules: Mapping[str, Stored]
    wrappers: tuple[str, ...] = ("model",)
    """Leading parts of a tensor's name that depend on which class saved it."""
    tied: bool = False
    """The default of `tie_word_embeddings`."""


def find_family(config: Settings) -> Family:
    """The family for a config, among the `FAMILY` of each module in `families`."""
    known: dict[str, Family] = {}
    for module in pkgutil.iter_modules(families.__path__, f"{families.__name__}."):
        family: Family = importlib.import_module(module.name).FAMILY
        known |= dict.fromkeys(family.model_types, family)
    family = config.choice("model_type", known)
    for part in (config, config.section("text_config")):
        part.require_off("per_layer_config")
        if not part.flag("is_causal", True):
            part.refuse("is_causal", "twinmac runs causal decoders only")
    return family
