"""What guessing gains, in the NPU's cycles and in the emulator's wall time.

    python benchmarks/speculation.py [--model MODEL] [--draft MODEL] [--temperature T] [--wall]

Each prompt is answered with guesses and without, guessing as the board would. The open questions
played no part in the tables or the tuning. An answer that loops would flatter the result, so it is
left out: one in which the same 12 tokens come twice. With `--wall`, the emulator guesses at its own
prices, and its wall time is what counts.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import numpy as np

import twinmac
from twinmac.measure.bench import SPECULATION_PROMPTS
from twinmac.perf.usage import Usage
from twinmac.runtime.model import Model

LOOP_TOKENS = 12

CODE = """def summarise(readings, limit):
    kept = [value for value in readings if value is not None]
    if not kept:
        return {"count": 0, "mean": None, "alarms": []}
    mean = sum(kept) / len(kept)
    alarms = [index for index, value in enumerate(kept) if abs(value - mean) > limit]
    return {"count": len(kept), "mean": mean, "alarms": alarms}"""

MINUTES = (
    "The committee met on Tuesday. Dr Amara Okafor will order new shelves for the reading room "
    "before the end of March. The heating was discussed at length. Mr Tomas Lindqvist will ask "
    "three builders for a price to repair the roof over the east stairs. Tea was served at four. "
    "Ms Priya Raman will write to the council about the broken street lamp by the entrance."
)

TASKS = {
    "editing": SPECULATION_PROMPTS["editing"],
    "rewriting code": f"Rewrite this function with `limit` renamed to `margin`:\n\n{CODE}",
    "extracting": f"{MINUTES}\n\nList each task in these minutes, with who will do it.",
    "repeating": f"Repeat this text, but change Tuesday to Friday:\n\n{MINUTES}",
    "commenting": f"Add a docstring to this function:\n\n{CODE}",
    "summarising": f"Summarise these minutes:\n\n{MINUTES}",
}


def loops(tokens: list[int]) -> bool:
    runs = Counter(zip(*(tokens[it:] for it in range(LOOP_TOKENS)), strict=False))
    return max(runs.values(), default=0) > 1


def compare(
    model: Model, prompts: list[str], options: argparse.Namespace, may_loop: bool
) -> list[tuple[Usage, Usage]]:
    """Decode without guesses and with them, in turns."""
    pairs = []
    for seed, prompt in enumerate(prompts):
        settings = {"max_tokens": options.new_tokens, "temperature": options.temperature}
        plain = model.generate(prompt, speculation=False, seed=seed, **settings).finish()
        if may_loop or not loops(plain.token_ids):
            how = options.wall or "device"
            guessed = model.generate(prompt, speculation=how, seed=seed, **settings).finish()
            if guessed.token_ids != plain.token_ids:
                raise SystemExit(f"guessing changed the answer to: {prompt}")
            pairs.append((plain.decode, guessed.decode))
        if len(pairs) == options.answers:
            break
    return pairs


def describe(pairs: list[tuple[Usage, Usage]], wall: bool, clock_mhz: float) -> str:
    plain, guessed = (sum(it, Usage()) for it in zip(*pairs, strict=True))
    gains = [a.seconds / b.seconds if wall else a.cycles / b.cycles for a, b in pairs if a.tokens]
    gain = plain.seconds / guessed.seconds if wall else plain.cycles / guessed.cycles
    rates = [it.figures(clock_mhz) for it in (plain, guessed)]
    return (
        f"{len(pairs):7} {guessed.tokens:6} {guessed.passes:6} {gain:5.2f}× "
        f"{min(gains):5.2f} {np.median(gains):6.2f} {max(gains):5.2f} "
        + " ".join(f"{it['tokens_per_s']:7.1f} {it['tokens_per_s_with_host']:6.1f}" for it in rates)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="What guessing gains.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft")
    parser.add_argument("--backend", default="emulator", choices=["emulator", "rtl", "board"])
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--answers", type=int, default=30, help="to open questions")
    parser.add_argument("--questions", default="held out", choices=["held out", "tuning"])
    parser.add_argument("--wall", action="store_true")
    options = parser.parse_args()
    questions = json.loads((Path(__file__).with_name("texts") / "questions.json").read_bytes())

    print(f"{'':15}answers tokens passes   gain least median  most   plain +host  guessed +host")
    with twinmac.load(options.model, options.backend, draft=options.draft) as model:
        compare(model, [TASKS["editing"]], options, may_loop=True)  # For all that is done once.
        sets = {"open questions": questions[options.questions]}
        for name, prompts in (sets | {name: [it] for name, it in TASKS.items()}).items():
            pairs = compare(model, prompts, options, may_loop=name in TASKS)
            print(f"{name:14}", describe(pairs, options.wall, model.hardware.clocks.core_mhz))


if __name__ == "__main__":
    main()
