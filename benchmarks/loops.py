"""How often greedy answers fall into a loop, beside the float model's.

python -m benchmarks.loops MODEL [CONVERTED_FILE ...]
"""

import json
import sys
from pathlib import Path

import numpy as np

import twinmac
from benchmarks.speculation import loops
from twinmac.models.reference import FloatModel
from twinmac.runtime.source import ModelSource

PROMPTS, NEW_TOKENS = 40, 192


def float_answers(source: ModelSource, prompts: list[list[int]]) -> list[list[int]]:
    """All in one batch, a token at a time, so that they share each reading of the weights."""
    model, texts = FloatModel(source.graph, source.checkpoint.weights), [list(it) for it in prompts]
    steps = max(map(len, prompts)) + NEW_TOKENS
    cache = model.new_cache(len(texts), steps)
    for step in range(steps):
        logits = model.logits(model.forward([[it[step]] for it in texts], cache))[:, 0]
        for text, token in zip(texts, logits.argmax(axis=1).tolist(), strict=True):
            text += [token] * (len(text) == step + 1)
    answers = [it[len(prompt) :][:NEW_TOKENS] for it, prompt in zip(texts, prompts, strict=True)]
    stops = source.text.stop_ids
    return [
        it[: next((at for at, token in enumerate(it) if token in stops), None)] for it in answers
    ]


def main() -> None:
    name, *files = sys.argv[1:]
    questions = json.loads((Path(__file__).with_name("texts") / "questions.json").read_bytes())
    source = ModelSource(name)
    prompts = source.text.encode_questions(questions["held out"][:PROMPTS])
    print(f"float: {np.sum([*map(loops, float_answers(source, prompts))])} of {len(prompts)} loop")
    for file in files or [name]:
        with twinmac.load(file, streams=32) as model:
            answers = [model.generate(it, NEW_TOKENS, temperature=0) for it in prompts]
            print(f"{file}: {sum(loops(it.finish().token_ids) for it in answers)} loop")


if __name__ == "__main__":
    main()
