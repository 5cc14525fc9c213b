"""What guessing gains, in device cycles and in the emulator's wall time.

    python benchmarks/speculation.py [--model MODEL] [--backend rtl] [--new-tokens N] [--only NAME]

Each prompt is answered with guesses and without. The device's gain comes from guessing wherever
that saves cycles, as the RTL and the board do. The emulator guesses less, because every guess also
costs it wall time, so its gain is measured by itself.
"""

import argparse

import twinmac
from twinmac.measure.bench import SPECULATION_PROMPTS, compare_speculation
from twinmac.runtime.model import Model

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

PROMPTS = {
    "editing": SPECULATION_PROMPTS["editing"],
    "rewriting code": f"Rewrite this function with `limit` renamed to `margin`:\n\n{CODE}",
    "extracting": f"{MINUTES}\n\nList each task in these minutes, with who will do it.",
    "open: science": SPECULATION_PROMPTS["open"],
    "open: advice": "How should I prepare for a job interview?",
    "open: story": "Write a short story about a lighthouse keeper.",
    "open: history": "Why did the Roman Empire fall?",
}


def wall_gain(model: Model, prompt: str, new_tokens: int, repeats: int) -> float:
    """From the best of several runs of each, taken in turns."""
    seconds = [
        model.generate(prompt, new_tokens, speculation=on).finish().decode.seconds
        for on in [False, True] * repeats
    ]
    return min(seconds[0::2]) / min(seconds[1::2])


def main() -> None:
    parser = argparse.ArgumentParser(description="What guessing gains.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="emulator", choices=["emulator", "rtl", "board"])
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--only", choices=PROMPTS, help="one prompt: the RTL takes seconds a pass")
    parser.add_argument("--repeats", type=int, default=3, help="of the wall times; 0 for none")
    options = parser.parse_args()

    print("prompt          tokens  passes  plain tokens/s  tokens/s   gain  cycles  emulator wall")
    with twinmac.load(options.model, options.backend) as model:
        for name in [options.only] if options.only else PROMPTS:
            result = compare_speculation(model, PROMPTS[name], options.new_tokens)
            if not result["same_tokens"]:
                raise SystemExit(f"{name}: guessing changed the answer")
            plain, guessed = result["plain"], result["speculative"]
            line = (
                f"{name:15} {guessed['tokens']:6} {guessed['passes']:7} "
                f"{plain['tokens_per_s']:15.1f} {guessed['tokens_per_s']:9.1f} "
                f"{result['speedup']:5.2f}× {guessed['cycles_source']:>7}"
            )
            if options.backend == "emulator" and options.repeats:
                gain = wall_gain(model, PROMPTS[name], options.new_tokens, options.repeats)
                line += f" {gain:13.2f}×"
            print(line, flush=True)


if __name__ == "__main__":
    main()
