"""A PEFT LoRA, merged into its base model's tensors as they are read: `W + scale · B·A`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from twinmac.errors import TwinmacError
from twinmac.models.blocks.block import Floats
from twinmac.models.checkpoint.files import ADAPTER, ADAPTER_WEIGHTS, no_weights
from twinmac.models.checkpoint.tensor_files import StoredTensor, Tensor, read_header
from twinmac.models.settings import Settings

_PREFIX = "base_model.model."
_PART = re.compile(r"(.*)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.weight)?")
_VARIANTS = (
    *("lora_bias", "trainable_token_indices", "layer_replication", "target_parameters"),
    *("alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""Other ways to start training also change the base model's weights."""


class Adapter:
    """Its config is judged when it is made, and its weights by `merge`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._config = folder, (config := Settings.read(folder / ADAPTER))
        if config.get("peft_type", str) != "LORA":
            config.refuse("peft_type", "twinmac merges only a LoRA adapter")
        config.require_off(*_VARIANTS)
        if config.values.get("init_lora_weights", True) not in _PLAIN_STARTS:
            config.refuse("init_lora_weights", "that adapter needs a changed base model: merge it")

    @property
    def base(self) -> str:
        """A folder, which may be named from the adapter's own, or a Hugging Face id."""
        self._config.require_off("revision")
        name = self._config.get("base_model_name_or_path", str)
        return str(self._folder / name) if (self._folder / name).is_dir() else name

    def merge(
        self,
        tensors: dict[str, Tensor],
        key: Callable[[str], str],
        is_transposed: Callable[[str], bool],
    ) -> dict[str, Tensor]:
        """`tensors` are by the `key` of their names. An adapter may also replace some whole."""
        if not (self._folder / ADAPTER_WEIGHTS).exists():
            raise no_weights(
                self._folder, [it.name for it in self._folder.iterdir()], ADAPTER_WEIGHTS
            )
        merged, modules = dict(tensors), dict[str, dict[str, StoredTensor]]()
        for tensor in read_header(self._folder / ADAPTER_WEIGHTS):
            name = tensor.name.removeprefix(_PREFIX).replace(".base_layer.", ".")
            if part := _PART.fullmatch(name):
                modules.setdefault(part[1], {})[part[2]] = tensor
                name = f"{part[1]}.weight"
            else:
                merged[key(name)] = tensor
            if key(name) not in tensors:
                raise TwinmacError(f"{tensor.path}: the base model has no place for {tensor.name}")
        for module, parts in modules.items():
            name = key(f"{module}.weight")
            merged[name] = self._merged(module, merged[name], parts, is_transposed(name))
        return merged

    def _merged(
        self, module: str, base: Tensor, parts: dict[str, StoredTensor], transposed: bool
    ) -> Tensor:
        config, kind = self._config, "lora_embedding" if "lora_embedding_A" in parts else "lora"
        transposed |= kind == "lora_embedding"
        names = {f"{kind}_A", f"{kind}_B", *["lora_magnitude_vector"] * config.flag("use_dora")}
        if parts.keys() != names or len(base.stored.shape) != 2:
            raise TwinmacError(f"{self._folder}: {module} must be a matrix with {sorted(names)}")
        rank = self._setting("rank_pattern", module).size("value", config.size("r", 8))
        alpha = self._setting("alpha_pattern", module).number(
            "value", config.number("lora_alpha", 8.0)
        )
        outputs, inputs = base.stored.shape[:: -1 if transposed else 1]

        def whole(name: str, *shape: int) -> Floats:
            parts[name].require_shape(shape, "its base model")
            return parts[name].read(np.arange(shape[0])).astype(np.float32)

        up, down = whole(f"{kind}_B", outputs, rank), whole(f"{kind}_A", rank, inputs)
        up *= alpha / (rank**0.5 if config.flag("use_rslora") else rank)
        merged = _Merged(base, *((down.T, up.T) if transposed else (up, down)))
        if config.flag("use_dora"):  # Each output's weights then get a length of their own.
            if transposed:
                config.refuse("use_dora", f"twinmac cannot merge that into {module}")
            merged.lengths = whole("lora_magnitude_vector", outputs)
        return merged

    def _setting(self, key: str, module: str) -> Settings:
        """The `value` of the first pattern that ends the module's name, if any does."""
        patterns = self._config.section(key)
        try:
            found = [it for it in patterns.values if re.fullmatch(rf"(.*\.)?({it})", module)]
        except re.error:
            self._config.refuse(key, "its keys must be regular expressions")
        values = {"value": patterns.values[found[0]]} if found else {}
        return Settings(values, f"{patterns.source}, {key}")


@dataclass
class _Merged:
    base: Tensor
    left: Floats
    right: Floats
    lengths: Floats | None = None

    @property
    def stored(self) -> StoredTensor:
        return self.base.stored

    def read(self, rows: NDArray[np.intp]) -> Floats:
        # In float64, so that a weight is the same whichever rows are read with it.
        values = self.left[rows].astype(float) @ self.right + self.base.read(rows).astype(float)
        if self.lengths is not None:
            values *= (self.lengths[rows] / np.linalg.norm(values, axis=1))[:, None]
        return values.astype(np.float32)
