"""The emulator's speed beside llama.cpp's, on the same threads in the same run.

    python benchmarks/emulator.py HuggingFaceTB/SmolLM2-135M-Instruct q4_0.gguf

The GGUF file is the same checkpoint in Q4_0. It needs a llama-cpp-python built for this host:

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python

Each contender takes the same prompts from an empty cache, then decodes greedily, a token of each
stream a pass. They take turns, and a rate is the median of the rounds after the first. llama.cpp
runs with and without flash attention, and each ratio is to the faster of the two.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import llama_cpp as llama  # pyright: ignore[reportMissingImports]
import numpy as np

from twinmac.compiler.model import CompiledModel
from twinmac.devices.backends import ModelledDevice
from twinmac.devices.emulator.threads import default_threads
from twinmac.runtime.model import Model
from twinmac.runtime.runner import DeviceRunner
from twinmac.runtime.scheduler import Scheduler
from twinmac.runtime.stream import Stream
from twinmac.spec.layout import PAGE_SLOTS

Contender = Callable[[list[list[int]], int], Iterator[None]]
"""Given prompts and a number of new tokens, it yields after prefill and after decode."""


def emulator(model: Model, threads: int, streams: int, slots: int) -> Contender:
    converted, pages = model.source.converted, streams * (slots // PAGE_SLOTS + 1)
    compiled = CompiledModel(converted.graph, model.hardware, slots, pages)
    runner = DeviceRunner(converted, compiled, ModelledDevice(model.hardware, threads))

    def run(prompts: list[list[int]], new_tokens: int) -> Iterator[None]:
        scheduler = Scheduler(runner, streams)
        read = [scheduler.finish(scheduler.submit(Stream(it, len(it) + 1))) for it in prompts]
        yield
        for stream in [scheduler.submit(Stream(it.text, it.end + new_tokens)) for it in read]:
            scheduler.finish(stream)
        yield

    return run


def llama_cpp(path: Path, threads: int, streams: int, slots: int, flash: bool) -> Contender:
    llama.llama_backend_init()
    weights = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = threads
    settings.n_ctx, settings.n_seq_max, settings.flash_attn_type = streams * slots, streams, flash
    context, batch = (
        llama.llama_init_from_model(weights, settings),
        llama.llama_batch_init(slots, 0, 1),
    )
    shape = (llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(weights)),)

    def decode(rows: list[tuple[int, int, int, bool]]) -> list[int]:
        """Each is a token, its position, its sequence and whether it gives a token."""
        batch.n_tokens = len(rows)
        for at, row in enumerate(rows):
            batch.token[at], batch.pos[at], batch.seq_id[at][0], batch.logits[at] = row
            batch.n_seq_id[at] = 1
        if llama.llama_decode(context, batch):
            raise SystemExit("llama.cpp failed")
        logits = (llama.llama_get_logits_ith(context, at) for at, it in enumerate(rows) if it[-1])
        return [int(np.ctypeslib.as_array(it, shape).argmax()) for it in logits]

    def run(prompts: list[list[int]], new_tokens: int) -> Iterator[None]:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        length, tokens = len(prompts[0]), []
        for number, prompt in enumerate(prompts):
            tokens += decode([(it, at, number, at == length - 1) for at, it in enumerate(prompt)])
        yield
        for at in range(length, length + new_tokens):
            tokens = decode([(it, at, number, True) for number, it in enumerate(tokens)])
        yield

    return run


def rates(contender: Contender, prompts: list[list[int]], new_tokens: int) -> np.ndarray:
    """Tokens a second in prefill and in decode."""
    time.sleep(0.1)  # for the last contender's threads to stop spinning
    times = [time.perf_counter(), *(time.perf_counter() for _ in contender(prompts, new_tokens))]
    return len(prompts) * np.array([len(prompts[0]), new_tokens]) / np.diff(times)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    model = Model(options.model)
    prose = (Path(__file__).with_name("texts") / "prose.txt").read_text("utf-8")
    prompts = np.resize(model.text.encode(prose), (options.streams, options.prompt_tokens)).tolist()
    sizes = options.threads, options.streams, options.prompt_tokens + options.new_tokens + 1
    contenders = {
        "twinmac emulator": emulator(model, *sizes),
        "llama.cpp": llama_cpp(options.gguf, *sizes, flash=False),
        "llama.cpp, flash attention": llama_cpp(options.gguf, *sizes, flash=True),
    }
    rounds = [
        [rates(contender, prompts, options.new_tokens) for contender in contenders.values()]
        for _ in range(1 + options.rounds)
    ]
    medians = np.median(rounds[1:], axis=0)

    print(f"{options.streams} × ({options.prompt_tokens} + {options.new_tokens}) tokens ", end="")
    print(f"on {options.threads} threads\n\n{'tokens/s':28}{'prefill':>10}{'decode':>10}")
    for name, (prefill, decode) in zip(contenders, medians, strict=True):
        print(f"{name:28}{prefill:10.0f}{decode:10.1f}")
    prefill, decode = medians[0] / medians[1:].max(axis=0)
    print(f"{'ratio':28}{prefill:9.2f}×{decode:9.2f}×")


if __name__ == "__main__":
    main()
