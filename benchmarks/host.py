"""The host's time from an interrupt to the next doorbell, through the board's driver.

    taskset -c 0 python benchmarks/host.py HuggingFaceTB/SmolLM2-135M-Instruct

The kernel's files are stand-ins: /dev/zero for the registers and the interrupt, a plain file for
the DMA pool and /dev/null for the cache's maintenance. So each system call is made, but no cache
line is invalidated and no access crosses AXI. A pass takes no time, or `--pass-ms` of sleep, and
leaves the logits that the model gave for some prose. They are repeated to fill the vocabulary,
and shuffled, which spreads the best tokens over the most spans.
"""

import argparse
import os
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from twinmac.compiler.model import CompiledModel
from twinmac.devices.board.board import Linux
from twinmac.devices.driver import Driver
from twinmac.models.converted import ConvertedModel, tensor_bytes, write_converted
from twinmac.runtime.generation import Generation
from twinmac.runtime.logits import LogitRows
from twinmac.runtime.model import Model
from twinmac.runtime.runner import DeviceRunner
from twinmac.runtime.sampling import Sampler
from twinmac.runtime.session import Session
from twinmac.spec.board import NAME, POOLS

VOCABULARIES = (49_152, 262_144)
SAMPLERS = {
    "greedy": Sampler(),
    "top-k 64": Sampler(0.8, top_k=64),
    "top-k 64, top-p 0.95": Sampler(0.8, 0.95, top_k=64),
    "top-p 0.95": Sampler(0.8, 0.95),
    "temperature alone": Sampler(0.8),
}
TOKENS = 256


def lay_out_kernel_files(root: Path) -> None:
    uio, pool = root / "sys/class/uio/uio0", root / "sys/class/u-dma-buf" / POOLS[0].name
    for folder in (uio, pool, root / "dev"):
        folder.mkdir(parents=True)
    (uio / "name").write_text(NAME)
    (root / "dev/uio0").symlink_to("/dev/zero")
    (pool / "phys_addr").write_text("0")
    (pool / "size").write_text(str(POOLS[0].size_bytes))
    for name in ("sync_for_cpu", "sync_for_device"):
        (pool / name).symlink_to(os.devnull)
    with (root / "dev" / POOLS[0].name).open("wb") as file:
        file.truncate(POOLS[0].size_bytes)


def with_vocabulary(model: ConvertedModel, size: int, path: Path) -> ConvertedModel:
    """Of the same shape otherwise, and all zeros."""
    graph = replace(model.graph, graph=replace(model.graph.graph, vocab_size=size))
    zeros, text = np.zeros(tensor_bytes(graph), np.uint8), model.read("text").tobytes()
    write_converted(path, graph, model.origin, [zeros], {"text": text})
    return ConvertedModel(path)


def measure(model: Model, vocab_size: int, root: Path, pass_s: float) -> dict[str, float]:
    """Microseconds a pass."""
    prose = (Path(__file__).with_name("texts") / "prose.txt").read_text("utf-8")
    prompt, random = model.text.encode(prose)[:TOKENS], np.random.default_rng(0)
    logits = model.logits(prompt)
    logits = np.array([random.permutation(np.resize(row, vocab_size)) for row in logits])
    laid_out = map(LogitRows.of(logits).row, range(TOKENS))
    rows = cycle([(row >> 16).astype(np.int16).view(np.uint8) for row in laid_out])

    class StandIn(Linux):
        def wait(self, seconds: float) -> bool:
            results[:] = next(rows)
            time.sleep(pass_s) if pass_s else None
            return super().wait(seconds)

    lay_out_kernel_files(root)
    converted = with_vocabulary(model.source.converted, vocab_size, root / "model")
    compiled = CompiledModel(converted.graph, model.hardware, model.context)
    with ExitStack() as resources:
        driver = Driver(model.hardware, StandIn(root, resources), "board", timeout_s=1)
        session = Session(DeviceRunner(converted, compiled, driver), model.context)
        results = driver.view(*compiled.ddr.symbols["logits"], compiled.ddr.logits_row_bytes)
        model.text.stop_ids = frozenset()

        def microseconds(sampler: Sampler) -> float:
            decode = Generation(session, model.text, prompt, sampler, TOKENS, None).finish().decode
            return decode.host_seconds / decode.passes * 1e6

        return {name: microseconds(sampler) for name, sampler in SAMPLERS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--pass-ms", type=float, default=0)
    options = parser.parse_args()
    columns = []
    with Model(options.model) as model:
        for size in VOCABULARIES:
            with TemporaryDirectory() as root:
                columns.append(measure(model, size, Path(root), options.pass_ms / 1000))
    print(f"{'µs a pass, by vocabulary':26}" + "".join(f"{size:10,}" for size in VOCABULARIES))
    for name in columns[0]:
        print(f"{name:26}" + "".join(f"{column[name]:10.1f}" for column in columns))


if __name__ == "__main__":
    main()
