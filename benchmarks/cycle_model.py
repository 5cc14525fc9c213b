"""The cycle model beside the RTL, on two layers at the widths of the 1B and 3B models.

python benchmarks/cycle_model.py
"""

from contextlib import closing

from estimates import config_file

from twinmac.compiler.batches import Batch
from twinmac.devices.simulator import Simulator
from twinmac.models.rows import text_rows
from twinmac.runtime.source import compile_shape


def main() -> None:
    print("| Two layers of | Pass | RTL | Cycle model | Error |")
    print("|---|---|--:|--:|--:|")
    for name in ("Llama 3.2 1B", "Llama 3.2 3B"):
        with config_file(name, num_hidden_layers=2, vocab_size=4096) as path:
            compiled = compile_shape(path, "kv260", None)
        with closing(Simulator(compiled.hardware)) as device:
            for segment in compiled.ddr.segments:  # Cycles do not depend on the weights' values.
                device.allocate(segment.number, segment.size_bytes)
            for engine, tokens, position in (("gemv", 1, 600), ("gemm", 40, 200)):
                batch = Batch(engine, text_rows([0] * tokens, position, "last"))
                _, predicted = compiled.predict(batch)
                counted = device.run(*compiled.prepare(batch)).cycles
                what = f"{tokens} at position {position}, {engine.upper()}"
                figures = (
                    f"{counted:,} | {predicted.cycles:,} | {predicted.cycles / counted - 1:+.1%}"
                )
                print(f"| {name} | {what} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
