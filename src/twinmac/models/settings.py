"""The JSON files of a checkpoint, read with their types checked."""

import json
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from twinmac.errors import TwinmacError
from twinmac.host.text_files import read_text

T = TypeVar("T")

MAX_SIZE = 1 << 24
_DERIVED_IF_NULL = {
    *("num_key_value_heads", "head_dim", "n_inner", "layer_types", "sliding_window"),
    *("factor", "attention_factor", "beta_fast", "beta_slow", "partial_rotary_factor"),
    *("no_rope_layers", "full_attn_idxs"),
}
"""transformers works these out from other keys. Any other null means "off", or nothing at all."""


def read_file(path: Path) -> str:
    text = read_text(path)
    refuse_lfs_pointer(path, text)
    return text


def refuse_lfs_pointer(path: Path, start: str) -> None:
    if start.startswith("version https://git-lfs"):
        raise TwinmacError(f"{path} is a Git LFS pointer, not the file: run `git lfs pull`")


@dataclass(frozen=True)
class Settings:
    """One JSON object. An absent key takes its default, and without one is an error."""

    values: Mapping[str, Any]
    source: str

    @classmethod
    def read(cls, path: Path, optional: bool = False) -> "Settings":
        if optional and not path.exists():
            return cls({}, str(path))
        try:
            values = json.loads(read_file(path))
        except (ValueError, RecursionError) as error:
            raise TwinmacError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise TwinmacError(f"{path} must hold a JSON object")
        return cls(values, str(path))

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, **defaults: Any) -> "Settings":
        """The same, with values for the keys that are absent. A null stays null."""
        return Settings({**defaults, **self.values}, self.source)

    def with_values(self, **values: Any) -> "Settings":
        return Settings({**self.values, **values}, self.source)

    def refuse(self, key: str, reason: str) -> NoReturn:
        value = json.dumps(self.values.get(key))[:80]
        raise TwinmacError(f"{self.source}: {key} is {value}, but {reason}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.values[key] if self.has(key) else default
        if value is None:
            raise TwinmacError(f"{self.source} has no {key}")
        if default and key in self.values and not self.has(key) and key not in _DERIVED_IF_NULL:
            self.refuse(key, "it needs a value")
        if kind is float and type(value) is int and abs(value) <= sys.float_info.max:
            value = float(value)
        if type(value) is not kind:
            self.refuse(key, f"it must be of type {kind.__name__}")
        return value  # pyright: ignore[reportReturnType]

    def flag(self, key: str, default: bool = False) -> bool:
        return self.get(key, bool, default)

    def size(self, key: str, default: int | None = None, most: int = MAX_SIZE) -> int:
        value = self.get(key, int, default)
        if not 0 < value <= most:
            self.refuse(key, f"it must be from 1 to {most:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, float, default)
        if not 0 < value < math.inf:
            self.refuse(key, "it must be positive and finite")
        return value

    def size_or_none(self, key: str) -> int | None:
        return self.size(key) if self.has(key) else None

    def number_or_none(self, key: str) -> float | None:
        return self.number(key) if self.has(key) else None

    def choice(self, key: str, options: Mapping[str, T], default: str | None = None) -> T:
        name = self.get(key, str, default)
        if name not in options:
            self.refuse(key, f"twinmac supports only {', '.join(options)}")
        return options[name]

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, dict, {}), self.source)

    def require_off(self, *keys: str) -> None:
        """Refuse the features that these keys turn on."""
        for key in keys:
            if self.values.get(key):
                self.refuse(key, "twinmac does not support that")
