"""The cycle model's rates for published models, from their sizes.

python -m benchmarks.estimates
"""

from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import twinmac
from tests.published import PUBLISHED, write_config
from twinmac.spec.config import Clocks, Hardware


def figures(name: str, mhz: int = 300, **options: int) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        path = write_config(Path(folder), name)
        return twinmac.estimate(path, Hardware(clocks=Clocks(mhz)), **options)


def price_of_rows(name: str, mhz: int, position: int, rows: int) -> str:
    """Of a pass, as a multiple of a plain one."""
    try:
        plain, checking = (
            figures(name, mhz, prompt_tokens=position, new_tokens=1, guesses=it)["decode"]["cycles"]
            for it in (0, rows - 1)
        )
    except twinmac.TwinmacError:  # So many rows do not fit L2.
        return ""
    return f"{checking / plain:.2f}"


def rate_of_streams(name: str, mhz: int, streams: int) -> str:
    try:
        found = figures(name, mhz, prompt_tokens=256, new_tokens=1, streams=streams)
    except twinmac.TwinmacError:
        return ""
    return f"{found['decode']['tokens_per_s']:,.0f}" if found["fits"] else ""


def print_row(name: str, label: str, mhz: int) -> None:
    short, long = (figures(name, mhz, prompt_tokens=it, new_tokens=1) for it in (256, 2048))
    cells = [
        f"{short['memory']['total_bytes'] / 1e6:,.0f}" + " (too large)" * (not short["fits"]),
        f"{short['first_token_s']:.2f}",
        *(f"{each['prefill']['tokens_per_s']:,.0f}" for each in (short, long)),
        f"{short['decode']['tokens_per_s']:.1f}",
        f"{short['decode']['roofline']['share']:.0%}",
        *(price_of_rows(name, mhz, 200, rows) for rows in (16, 32)),
        *(rate_of_streams(name, mhz, streams) for streams in (16, 32)),
    ]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    print(
        "| | DDR, MB | First token, s | Prefill of 256 | of 2,048 | Decode | Of the roofline",
        end="",
    )
    print(" | 16 rows | 32 | 16 streams | 32 |\n|---" + "|--:" * 10 + "|")
    for name in PUBLISHED:
        print_row(name, name, 300)
    for name, mhz in product(("SmolLM2-135M", "Llama 3.2 1B"), (250, 400)):
        print_row(name, f"{name} at {mhz} MHz", mhz)


if __name__ == "__main__":
    main()
