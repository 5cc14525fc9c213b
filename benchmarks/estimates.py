"""The cycle model's rates for larger models, from their published sizes.

python benchmarks/estimates.py
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import twinmac
from twinmac.spec.config import Clocks, Hardware

KEYS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
MODELS = {
    "SmolLM2-135M": ("llama", 30, 576, 1536, 9, 3, 64, 49_152),
    "SmolLM2-360M": ("llama", 32, 960, 2560, 15, 5, 64, 49_152),
    "Qwen2.5-0.5B": ("qwen2", 24, 896, 4864, 14, 2, 64, 151_936),
    "Gemma 3 1B": ("gemma3_text", 26, 1152, 6912, 4, 1, 256, 262_144),
    "Llama 3.2 1B": ("llama", 16, 2048, 8192, 32, 8, 64, 128_256),
    "Llama 3.2 3B": ("llama", 28, 3072, 8192, 24, 8, 128, 128_256),
}
WINDOWS = {"Gemma 3 1B": {"sliding_window": 512}}


@contextmanager
def config_file(name: str, **changes: int) -> Iterator[Path]:
    config = dict(zip(KEYS, MODELS[name], strict=True)) | WINDOWS.get(name, {}) | changes
    with TemporaryDirectory() as folder:
        path = Path(folder) / "config.json"
        path.write_text(json.dumps(config | {"max_position_embeddings": 4096}))
        yield path


def figures(name: str, mhz: int = 300, **options: int) -> dict[str, Any]:
    with config_file(name) as path:
        return twinmac.estimate(path, Hardware(clocks=Clocks(mhz)), **options)


def price_of_rows(name: str, mhz: int, position: int, rows: int) -> str:
    """Of a pass, as a multiple of a plain one."""
    plain, checking = (
        figures(name, mhz, prompt_tokens=position, new_tokens=1, guesses=it)["decode"]["cycles"]
        for it in (0, rows - 1)
    )
    return f"{checking / plain:.2f}"


def rate_of_streams(name: str, mhz: int, streams: int) -> str:
    try:
        decode = figures(name, mhz, prompt_tokens=256, new_tokens=1, streams=streams)["decode"]
    except twinmac.TwinmacError:  # So many rows do not fit L2.
        return ""
    return f"{decode['tokens_per_s']:,.0f}"


def print_row(name: str, label: str, mhz: int) -> None:
    short, long = (figures(name, mhz, prompt_tokens=it) for it in (256, 2048))
    cells = [
        f"{short['memory']['total_bytes'] / 1e6:,.0f}",
        *(f"{each['prefill']['tokens_per_s']:,.0f}" for each in (short, long)),
        f"{short['decode']['tokens_per_s']:.1f}",
        *(price_of_rows(name, mhz, 200, rows) for rows in (16, 32)),
        *(rate_of_streams(name, mhz, streams) for streams in (16, 32)),
    ]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    print("| | DDR, MB | Prefill of 256 | of 2,048 | Decode | 16 rows | 32 | 16 streams | 32 |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for name in MODELS:
        print_row(name, name, 300)
    for name, mhz in product(("SmolLM2-135M", "Llama 3.2 1B"), (250, 400)):
        print_row(name, f"{name} at {mhz} MHz", mhz)


if __name__ == "__main__":
    main()
