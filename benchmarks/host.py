"""The host's time from an interrupt to the next doorbell, through the board's driver.

    taskset -c 0 python benchmarks/host.py HuggingFaceTB/SmolLM2-135M-Instruct

The kernel's files are stand-ins: /dev/zero for the registers and the interrupt, a plain file for
the DMA pool and /dev/null for the cache's maintenance. So each system call is made, but no cache
line is invalidated and no access crosses AXI. A pass takes no time, or `--pass-ms` of sleep, and
leaves the logits that the model gave for some prose. They are repeated to fill the vocabulary,
and shuffled, which spreads the best tokens over the most spans. With a tree, the passes instead
leave just what they left on the emulator, for some open questions.
"""

import argparse
import json
import os
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from twinmac.compiler.model import CompiledModel
from twinmac.devices.board.board import Linux
from twinmac.devices.driver import Driver
from twinmac.models.converted import ConvertedModel, tensor_bytes, write_converted
from twinmac.perf.usage import Usage
from twinmac.runtime.guessing import Guesser, Knowledge
from twinmac.runtime.logits import lay_out
from twinmac.runtime.model import Model
from twinmac.runtime.prices import PriceList
from twinmac.runtime.runner import DeviceRunner, Outcome
from twinmac.runtime.sampling import Sampler
from twinmac.runtime.scheduler import Scheduler
from twinmac.runtime.stream import Stream
from twinmac.spec.board import NAME, POOLS
from twinmac.spec.numbers import from_bf16

TEXTS = Path(__file__).with_name("texts")
VOCABULARIES = (49_152, 262_144)
SAMPLERS = {
    "greedy": Sampler(),
    "top-k 64": Sampler(0.8, top_k=64),
    "top-k 64, top-p 0.95": Sampler(0.8, 0.95, top_k=64),
    "top-p 0.95": Sampler(0.8, 0.95),
    "temperature alone": Sampler(0.8),
}
CASES = {name: (sampler, 1) for name, sampler in SAMPLERS.items()}
for _name in ("greedy", "top-k 64"):
    CASES[f"16 streams, {_name}"] = SAMPLERS[_name], 16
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


def record_trees(model: Model, sampler: Sampler) -> tuple[list[list[int]], list[np.ndarray]]:
    """Some prompts, and the BF16 logits of each pass of their answers."""
    questions = json.loads((TEXTS / "questions.json").read_bytes())["held out"][:5]
    prompts, passes, runner = [model.encode(it) for it in questions], [], model.device_runner
    finish, options = runner.finish, {"temperature": sampler.temperature, "top_k": sampler.top_k}

    def keeping() -> Outcome:
        outcome = finish()
        passes.append(outcome.logits.bits[:, : runner.vocab_size].copy())
        return outcome

    with patch.object(runner, "finish", keeping):
        for prompt in prompts:
            model.scheduler.forget()
            model.generate(prompt, TOKENS // 2, speculation="device", **options).finish()
    return prompts, passes


def as_left(logits: np.ndarray) -> np.ndarray:
    return (lay_out(logits) >> 16).astype(np.int16).view(np.uint8).ravel()


def measure(model: Model, vocab_size: int, root: Path, pass_s: float) -> dict[str, float]:
    """Microseconds a pass."""
    prompt = model.text.encode((TEXTS / "prose.txt").read_text("utf-8"))[:TOKENS]
    random, real = np.random.default_rng(0), model.source.converted
    logits = np.array(
        [random.permutation(np.resize(it, vocab_size)) for it in model.logits(prompt)]
    )
    rows, figures = as_left(logits).reshape(TOKENS, -1), {}

    class StandIn(Linux):
        def wait(self, seconds: float) -> bool:
            left = next(leaves)
            results[: len(left)] = left
            time.sleep(pass_s) if pass_s else None
            return super().wait(seconds)

    lay_out_kernel_files(root)
    converted = with_vocabulary(real, vocab_size, root / "model")
    compiled = CompiledModel(converted.graph, model.hardware, model.context, pages=160)
    with ExitStack() as resources:
        driver = Driver(model.hardware, StandIn(root, resources), "board", timeout_s=1)
        runner = DeviceRunner(converted, compiled, driver)
        results = driver.view(*compiled.ddr.symbols["logits"], 32 * len(rows[0]))

        for name, (sampler, count) in CASES.items():
            leaves = cycle([rows[at : at + count].ravel() for at in range(0, TOKENS, count)])
            scheduler, texts = Scheduler(runner, count), [[it, *prompt] for it in range(count)]
            read = [scheduler.finish(scheduler.submit(Stream(it, len(it) + 1))) for it in texts]
            streams = [scheduler.submit(Stream(it.text, it.end + TOKENS, sampler)) for it in read]
            figures[name] = scheduler.finish(streams[0]).decode

        stops = model.text.stop_ids
        runner.prices.on_device(TOKENS)  # Compiles the routines, as a guesser's own prices would.
        knowledge = Knowledge(
            real.choices, model.device_runner.prices, [converted.graph.graph], stops
        )

        def new_guesser(it: Stream) -> Guesser:
            return Guesser(knowledge, it.text, it.end, it.sampler, PriceList.on_board)

        for name in ("greedy", "top-k 64"):
            prompts, passes = record_trees(model, SAMPLERS[name])
            padding = (0, 0), (0, vocab_size - passes[0].shape[1])
            values = (
                np.pad(from_bf16(it.view("u2")), padding, constant_values=-99) for it in passes
            )
            leaves, figures[f"a tree, {name}"] = iter([*map(as_left, values)]), Usage()
            for number, ids in enumerate(prompts):
                stream = Stream(ids, len(ids) + TOKENS // 2, SAMPLERS[name], stops, new_guesser)
                scheduler = Scheduler(runner, 1)
                scheduler.finish(scheduler.submit(stream))
                if number > 1:  # The first bring the commonest embeddings.
                    figures[f"a tree, {name}"] += stream.decode
    return {name: it.host_seconds / it.passes * 1e6 for name, it in figures.items()}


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
