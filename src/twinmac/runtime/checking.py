"""The end of a conversion: the compiled program beside the float model, on a text of our own.

What its bits should give depends on the model. So where the loss is more than is ordinary, the
yardstick is the same checkpoint with each weight simply rounded to as many bits.
"""

from contextlib import closing
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmac.compiler.batches import plan_batches
from twinmac.compiler.model import CompiledModel
from twinmac.devices.backends import ModelledDevice
from twinmac.errors import TwinmacError
from twinmac.models.blocks.block import Floats
from twinmac.models.converted import ConvertedModel
from twinmac.models.divergence import compare
from twinmac.models.graph import Weights
from twinmac.models.reference import FloatModel
from twinmac.models.rows import text_rows
from twinmac.models.text import Text
from twinmac.runtime.diagnosis import Diagnosis
from twinmac.runtime.runner import DeviceRunner
from twinmac.spec.config import PRESETS
from twinmac.spec.layout import GROUP

MOST_TOKENS = 576
"""Enough to pass a window of 512."""
ORDINARY_KL = 0.1
"""At 4.25 bits, for the smallest real models. One more bit divides it by four."""
ARITHMETIC_KL = 0.02
"""Five times what INT8 activations, the KV cache and BF16 cost a real model."""
FAR_BEYOND = 1.5
"""Times the loss of plain rounding, which a sound conversion does not reach."""


def trial_text() -> str:
    return files("twinmac.runtime").joinpath("trial.txt").read_text("utf-8")


def check(model: ConvertedModel, exact: FloatModel, rotated: FloatModel) -> dict[str, Any] | None:
    """`kl`, `top1_agreement`, `tokens`, and any `fault`; or None, if it is too wide to run.

    `rotated` is the float model in the converted one's basis.
    """
    graph, hardware = model.graph.graph, PRESETS["kv260"]
    tokens = Text(model.text).encode(trial_text())[: min(MOST_TOKENS, graph.max_positions)]
    try:
        compiled = CompiledModel(model.graph, hardware, len(tokens))
    except TwinmacError:
        return None

    def logits(it: FloatModel) -> Floats:
        return it.logits(it.forward([tokens])[0])

    wanted, rows = logits(exact), text_rows(tokens, 0, "all", is_long=len(tokens) > graph.long_from)
    with closing(ModelledDevice(hardware)) as device:
        runner = DeviceRunner(model, compiled, device)
        batches = plan_batches(rows, runner.max_tokens)
        kl, agreement = compare(
            wanted, np.concatenate([runner.run(it).logits.values() for it in batches])
        )
        found: dict[str, Any] = {"kl": kl, "top1_agreement": agreement, "tokens": len(tokens)}
        bits = model.graph.mean_bits
        if kl <= ORDINARY_KL * 4 ** (4.25 - bits) + ARITHMETIC_KL:
            return found
        plain, _ = compare(wanted, logits(FloatModel(graph, _PlainlyRounded(exact.weights, bits))))
        blind, _ = compare(wanted, np.zeros_like(wanted))
        if kl > FAR_BEYOND * plain + ARITHMETIC_KL:
            yardstick = f"plain rounding to {bits:.2f} bits gives {plain:.3g}"
        elif kl > blind / 2:
            yardstick = f"a blind guess gives {blind:.3g}"
        else:
            return found
        place = Diagnosis(model, rotated, runner, device, rows, wanted).place(kl)
    return found | {"fault": f"its KL from the float model is {kl:.3g}, where {yardstick}. {place}"}


@dataclass
class _PlainlyRounded:
    """Each 32 weights share a step, which takes the largest of them to the last level."""

    weights: Weights
    bits: float

    def read(self, name: str, rows: slice | NDArray[np.intp] = slice(None)) -> Floats:
        values = self.weights.read(name, rows)
        if not name.endswith(".weight"):
            return values
        groups = np.pad(values, ((0, 0), (0, -values.shape[1] % GROUP))).reshape(
            len(values), -1, GROUP
        )
        step = np.abs(groups).max(axis=-1, keepdims=True) / np.float32(
            2 ** (self.bits - 1.25) - 0.5
        )
        rounded = np.rint(groups / np.where(step, step, 1)) * step
        return rounded.reshape(len(values), -1)[:, : values.shape[1]]
