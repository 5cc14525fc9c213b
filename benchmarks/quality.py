"""How far twinmac and llama.cpp each stray from the float model, on prose, code and chat.

    python benchmarks/quality.py HuggingFaceTB/SmolLM2-135M-Instruct q4_0.gguf q4_k_m.gguf

The GGUF files are of the same checkpoint, and need llama-cpp-python. Every contender gets the same
token ids and gives its real logits: twinmac's come from the compiled program on the emulator.
"""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from llama_cpp import Llama, llama_model_size  # pyright: ignore[reportMissingImports]
from scipy.special import log_softmax

import twinmac
from twinmac.models.blocks.block import Floats
from twinmac.runtime.model import Model

TEXTS = Path(__file__).with_name("texts")
BAND_POSITIONS = 1024


@dataclass(frozen=True)
class Contender:
    name: str
    weight_bytes: int
    """What one token reads."""
    logits: Callable[[list[int]], Floats]


def held_out(model: Model) -> dict[str, list[int]]:
    texts = {kind: (TEXTS / f"{kind}.txt").read_text("utf-8") for kind in ("prose", "code")}
    tokens = {kind: model.text.encode(text) for kind, text in texts.items()}
    if model.text.has_chat_template:
        messages = json.loads((TEXTS / "chat.json").read_text("utf-8"))
        tokens["chat"] = model.text.encode_chat(messages)
    return {kind: ids[: model.context] for kind, ids in tokens.items()}


def llama_cpp(path: Path, context: int, threads: int) -> Contender:
    options = {"n_threads": threads, "n_threads_batch": threads, "verbose": False}
    llama = Llama(str(path), n_ctx=context, logits_all=True, **options)

    def logits(ids: list[int]) -> Floats:
        llama.reset()
        llama.eval(ids)
        return llama.scores[: len(ids)]

    return Contender(f"llama.cpp {path.stem}", llama_model_size(llama.model), logits)


def compare(exact: Floats, logits: Floats) -> Floats:
    """At each position: the KL from `exact`, and whether the likeliest token is the same."""
    scores = []
    for rows in zip(exact, logits, strict=True):
        wanted, found = log_softmax(np.array(rows, np.float64), axis=1)
        scores.append(
            (np.sum(np.exp(wanted) * (wanted - found)), wanted.argmax() == found.argmax())
        )
    return np.array(scores, np.float32).T


def print_table(rows: list[dict[str, str]]) -> None:
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    print(*(f"| {' | '.join(cells)} |" for cells in lines), "", sep="\n")


def report(contenders: list[Contender], scores: list[dict[str, Floats]]) -> None:
    """Each kind of text counts the same in the means. twinmac is the first contender."""
    means = [np.mean([it.mean(axis=1) for it in kinds.values()], axis=0) for kinds in scores]
    summary, positions = [], []
    for contender, kinds, (kl, agreement) in zip(contenders, scores, means, strict=True):
        summary.append(
            {"": contender.name, "MB a token": f"{contender.weight_bytes / 1e6:.1f}"}
            | {f"KL, {kind}": f"{it[0].mean():.3f}" for kind, it in kinds.items()}
            | {"Mean KL": f"{kl:.3f}", "twinmac's ÷ this": f"{means[0][0] / kl:.2f}"}
            | {"Same top token": f"{agreement:.1%}"}
        )
        prose = kinds["prose"][0]
        bands = {at: prose[at : at + BAND_POSITIONS] for at in range(0, len(prose), BAND_POSITIONS)}
        positions.append(
            {"KL of prose by position": contender.name}
            | {f"{at}…{at + len(it) - 1}": f"{it.mean():.3f}" for at, it in bands.items()}
        )
    print_table(summary)
    print_table(positions)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a Hugging Face id, a checkpoint folder or a converted file")
    parser.add_argument("gguf", nargs="*", type=Path, help="llama.cpp's files of that model")
    parser.add_argument("--threads", type=int, default=2, help="for llama.cpp")
    arguments = parser.parse_args()

    exact, ours = (twinmac.load(arguments.model, backend) for backend in ("float", "emulator"))
    contenders = [Contender("twinmac", ours.source.converted.image.nbytes, ours.logits)]
    contenders += [llama_cpp(path, ours.context, arguments.threads) for path in arguments.gguf]
    scores: list[dict[str, Floats]] = [{} for _ in contenders]
    for kind, ids in held_out(ours).items():
        print(f"{kind}: {len(ids):,} tokens", file=sys.stderr)
        wanted = exact.logits(ids)
        for contender, kinds in zip(contenders, scores, strict=True):
            kinds[kind] = compare(wanted, contender.logits(ids))
    report(contenders, scores)


if __name__ == "__main__":
    main()
