"""Fit the weights of the guesser's clues, and print them for `runtime/guessing.py`.

    python benchmarks/tune_guessing.py MODEL [--draft MODEL]

The model answers the tuning questions and some tasks that reuse their prompts, greedily and at a
temperature. At each pass the clues are noted along the true text, as far as the tree foresaw it.
The weights are those under which the true tokens are likeliest. With `--draft`, only that source's
weights move.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

from twinmac.host.native import Kernel
from twinmac.runtime import guessing
from twinmac.runtime.guessing import DRAFT, LOOK_UPS, WEIGHTS, Guesser, Guesses
from twinmac.runtime.model import Model

TEXTS = Path(__file__).with_name("texts")
TASKS = ("Correct any mistakes in this text:", "Rewrite this:", "List the facts in this:")
UNITS = np.eye(WEIGHTS.size, dtype=np.float32).reshape(-1, *WEIGHTS.shape)
"""A score is linear in the weights, so each of these gives one clue."""
_scores_after = Kernel("runtime/trees.py", "scores_after", vectorise=True)

Example = tuple[np.ndarray, int]
"""Each candidate's clues, and which was right."""


def prompts() -> list[str]:
    questions = json.loads((TEXTS / "questions.json").read_text("utf-8"))["tuning"]
    prose, code = ((TEXTS / it).read_text("utf-8") for it in ("prose.txt", "code.txt"))
    tasks = [f"{TASKS[it % 3]}\n\n{prose[1300 * it :][:450]}" for it in range(15)]
    edits = [f"Add comments to this code:\n\n{it}" for it in code.split("\n\n\n") if len(it) < 600]
    return [*questions, *tasks, *edits[:6]]


def examples(model: Model, prompt_ids: list[int], answer: list[int], **sampling) -> list[Example]:  # noqa: ANN003
    found: list[Example] = []
    truth, guess = np.array(prompt_ids + answer, np.int32), Guesser.guess

    def noting(self: Guesser, *limits: int) -> Guesses:
        guesses, length, node = guess(self, *limits), len(self._text), 0
        children = {it: index for index, it in enumerate(zip(*guesses, strict=True), 1)}
        spare, stored = self._trees[1:].copy(), model._knowledge.table
        while node is not None and length < len(truth):
            score = _scores_after.with_arguments(spare, self._table, stored, truth, length)
            clues = np.transpose([spare["shares"][0, : score(it)].copy() for it in UNITS])
            right = np.flatnonzero(spare["found"][0, 1 : len(clues)] == truth[length])
            found.append((clues, right[0] + 1 if len(right) else 0))
            node, length = children.get((truth[length], node)), length + 1
        return guesses

    Guesser.guess = noting
    model.generate(prompt_ids, len(answer), speculation="device", **sampling).finish()
    Guesser.guess = guess
    return found


def fit(data: list[Example], moves: np.ndarray) -> np.ndarray:
    clues, sizes = np.concatenate([it for it, _ in data]), [len(it) for it, _ in data]
    starts = np.cumsum([0, *sizes[:-1]])
    right = clues[starts + [it for _, it in data]].sum(0)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds = np.exp(clues @ weights)
        totals = np.add.reduceat(odds, starts)
        value = np.log(totals).sum() - right @ weights + weights @ weights / 2
        return value, ((odds / np.repeat(totals, sizes)) @ clues - right + weights) * moves

    start = WEIGHTS.astype(float).ravel()
    best = minimize(loss, start, jac=True, method="L-BFGS-B")
    print(f"{len(data):,} tokens; nats each: {loss(start)[0] / len(data):.3f} before, ", end="")
    print(f"{best.fun / len(data):.3f} after")
    return best.x


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit the weights of the guesser's clues.")
    parser.add_argument("model")
    parser.add_argument("--draft")
    parser.add_argument("--new-tokens", type=int, default=128)
    options = parser.parse_args()

    data: list[Example] = []
    with Model(options.model, streams=16, draft=options.draft) as model:
        settings = [
            {"temperature": 0.7 * (it % 4 == 3), "seed": it} for it in range(len(prompts()))
        ]
        answers = [
            model.generate(prompt, options.new_tokens, speculation=False, **sampling)
            for prompt, sampling in zip(prompts(), settings, strict=True)
        ]
        for answer, sampling in zip([it.finish() for it in answers], settings, strict=True):
            data += examples(model, answer.prompt_ids, answer.token_ids, **sampling)

    is_draft = np.repeat([*(source == DRAFT for source, _ in LOOK_UPS), False], WEIGHTS.shape[1])
    weights = fit(data, is_draft == bool(options.draft)).round(2).reshape(WEIGHTS.shape).tolist()
    names = {getattr(guessing, it): it for it in ("STORED", "RECYCLED", "TEXT", "DRAFT")}
    for (source, order), own in zip(LOOK_UPS, weights[:-1], strict=True):
        print(f"    ({names[source]}, {order}): {tuple(own)},")
    print(f"_OTHER_WEIGHTS = {tuple(weights[-1])}")


if __name__ == "__main__":
    main()
