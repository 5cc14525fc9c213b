"""The emulator's speed beside llama.cpp's, on the same threads in the same run.

    python benchmarks/emulator.py HuggingFaceTB/SmolLM2-135M-Instruct q4_0.gguf

The GGUF file is the same checkpoint in Q4_0. It needs a llama-cpp-python built for this host:

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python

Each contender takes the same prompt from an empty cache, then decodes greedily, one token a pass.
They take turns, and a rate is the median of the rounds after the first. llama.cpp runs with and
without flash attention, and each ratio is to the faster of the two.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from llama_cpp import Llama, llama_get_logits_ith  # pyright: ignore[reportMissingImports]

from twinmac.devices.backends import ModelledDevice
from twinmac.devices.emulator.threads import default_threads
from twinmac.perf.usage import Usage
from twinmac.runtime.model import Model
from twinmac.runtime.runner import DeviceRunner
from twinmac.runtime.sampling import Sampler
from twinmac.runtime.session import Session

Contender = Callable[[list[int], int], int]
"""The likeliest next token of a text, given how many of its tokens are in the cache."""


def emulator(model: Model, threads: int) -> Contender:
    device = ModelledDevice(model.hardware, threads)
    session = Session(DeviceRunner(model.source.converted, model.compiled, device), model.context)

    pick = Sampler().picker(session.runner.vocab_size, session.runner.logit_bits)

    def next_token(tokens: list[int], cached: int) -> int:
        del session.cached[cached:]
        return pick(session.last_logits(tokens, Usage()), 0, len(tokens))

    return next_token


def llama_cpp(path: Path, context: int, threads: int, flash_attention: bool) -> Contender:
    options = {"n_threads": threads, "n_threads_batch": threads, "verbose": False}
    llama = Llama(str(path), n_ctx=context, flash_attn=flash_attention, **options)
    shape = (llama.n_vocab(),)

    def next_token(tokens: list[int], cached: int) -> int:
        llama.n_tokens = cached
        llama.eval(tokens[cached:])
        return int(np.ctypeslib.as_array(llama_get_logits_ith(llama.ctx, -1), shape).argmax())

    return next_token


def rates(next_token: Contender, prompt: list[int], new_tokens: int) -> tuple[float, float]:
    """Tokens a second in prefill and in decode."""
    time.sleep(0.1)  # for the last contender's threads to stop spinning
    start = time.perf_counter()
    tokens = [*prompt, next_token(prompt, 0)]
    middle = time.perf_counter()
    for _ in range(new_tokens):
        tokens.append(next_token(tokens, len(tokens) - 1))
    return len(prompt) / (middle - start), new_tokens / (time.perf_counter() - middle)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    model = Model(options.model)
    prose = (Path(__file__).with_name("texts") / "prose.txt").read_text("utf-8")
    prompt = np.resize(model.text.encode(prose), options.prompt_tokens).tolist()
    peer = options.gguf, model.context, options.threads
    contenders = {
        "twinmac emulator": emulator(model, options.threads),
        "llama.cpp": llama_cpp(*peer, flash_attention=False),
        "llama.cpp, flash attention": llama_cpp(*peer, flash_attention=True),
    }
    rounds = [
        [rates(contender, prompt, options.new_tokens) for contender in contenders.values()]
        for _ in range(1 + options.rounds)
    ]
    medians = np.median(rounds[1:], axis=0)

    print(f"{len(prompt)} + {options.new_tokens} tokens on {options.threads} threads\n")
    print(f"{'tokens/s':28}{'prefill':>10}{'decode':>10}")
    for name, (prefill, decode) in zip(contenders, medians, strict=True):
        print(f"{name:28}{prefill:10.0f}{decode:10.1f}")
    prefill, decode = medians[0] / medians[1:].max(axis=0)
    print(f"{'ratio':28}{prefill:9.2f}×{decode:9.2f}×")


if __name__ == "__main__":
    main()
