"""The cycle model beside the RTL, on two layers of some models.

python benchmarks/cycle_model.py
"""

from contextlib import closing

from estimates import config_file

from twinmac.compiler.batches import checking_batch
from twinmac.devices.simulator import Simulator
from twinmac.runtime.source import compile_shape

PASSES = {
    "SmolLM2-135M": [(128, 900), (128, 1900)],
    "Llama 3.2 1B": [(1, 200), (16, 200), (32, 200), (48, 1500)],
    "Llama 3.2 3B": [(1, 600), (16, 200)],
}
"""Rows, and the first one's position."""


def main() -> None:
    print("| Two layers of | Rows | RTL | Cycle model | Error |")
    print("|---|---|--:|--:|--:|")
    for name, passes in PASSES.items():
        with config_file(name, num_hidden_layers=2, vocab_size=4096) as path:
            compiled = compile_shape(path, "kv260", None)
        with closing(Simulator(compiled.hardware)) as device:
            for segment in compiled.ddr.segments:  # Cycles do not depend on the weights' values.
                device.allocate(segment.number, segment.size_bytes)
            for tokens, position in passes:
                batch = checking_batch(position, tokens)
                _, predicted = compiled.predict(batch)
                counted = device.run(*compiled.prepare(batch)).cycles
                what = f"{tokens} at position {position:,}"
                figures = (
                    f"{counted:,} | {predicted.cycles:,} | {predicted.cycles / counted - 1:+.1%}"
                )
                print(f"| {name} | {what} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
