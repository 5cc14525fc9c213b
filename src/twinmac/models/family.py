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

_MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "mistral",
    "lfm2_vl": "lfm2",
    "lfm3_vl": "lfm3",
}
"""Those whose text model runs as it stands, each with the default type of its `text_config`."""
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "enable_moe_block")
_RECURRENT_KEYS = {
    "a Gated DeltaNet": ("linear_num_value_heads", "linear_conv_kernel_dim"),
    "a Mamba state space": ("mamba_d_state", "mamba_d_conv", "ssm_state_size", "state_size"),
}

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
    fused: tuple[str, ...] = ()
    """The graph's modules whose outputs it holds one after another, this one among them."""
    offset: float = 0.0
    """Added to its weight."""
    scale: Callable[[Settings, Graph], float] | None = None
    """Multiplies its weight and its bias."""
    formerly: str | None = None
    """Another name that it may have."""
    is_bare: bool = False
    """A tensor by itself, whose name has no `.weight`."""
    is_filter: bool = False
    """Stored `[channels, 1, taps]`, where the graph has one tap after another."""


def fused(module: str, *names: str, transposed: bool = False) -> dict[str, Stored]:
    return dict.fromkeys(names, Stored(module, transposed, names))


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]
    """The values of `model_type` in config.json that it serves."""
    graph: Callable[[Settings], Graph]
    modules: Mapping[str, Stored]
    """For those outside the layers, such as `embed`, `final_norm` and `head`."""
    layer_prefix: str
    """What comes before a layer's number."""
    layer_modules: Mapping[str, Stored]
    wrappers: tuple[str, ...] = ("model", "language_model")
    """Leading parts of a tensor's name that depend on which class saved it."""
    tied: bool = False
    """The default of `tie_word_embeddings`."""
    varies_by_layer: bool = False
    """Whether `graph` reads `per_layer_config`."""


def find_family(config: Settings) -> tuple[Family, Settings]:
    """The family, among the `FAMILY` of each module in `families`, and its part of the config."""
    known: dict[str, Family] = {}
    for module in pkgutil.iter_modules(families.__path__, f"{families.__name__}."):
        family: Family = importlib.import_module(module.name).FAMILY
        known |= dict.fromkeys(family.model_types, family)

    name = config.get("model_type", str)
    text = config.section("text_config") if config.has("text_config") else config
    if name not in known and name not in _MULTIMODAL:
        refuse_experts(text)
        for layer, keys in _RECURRENT_KEYS.items():
            if any(map(text.has, keys)):
                config.refuse("model_type", f"twinmac cannot run {layer}")
        config.choice("model_type", known | dict.fromkeys(_MULTIMODAL))
    if name not in _MULTIMODAL:
        text = config
    elif config.has("text_config"):
        text = text.with_defaults(model_type=_MULTIMODAL[name])
        if config.flag("tie_word_embeddings", True):
            text = text.with_values(tie_word_embeddings=True)
    else:
        text = config.with_values(model_type=_MULTIMODAL[name])
    if text.get("model_type", str) not in known:
        refuse_experts(text)
    family = text.choice("model_type", known)
    for part in (config, text):
        if not family.varies_by_layer:
            part.require_off("per_layer_config")
        if not part.flag("is_causal", True):
            part.refuse("is_causal", "twinmac runs causal decoders only")
    return family, text


def refuse_experts(config: Settings) -> None:
    for key in filter(config.values.get, _EXPERT_KEYS):
        config.refuse(key, "twinmac cannot run a mixture of experts")
