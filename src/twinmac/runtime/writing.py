"""The last step of a conversion: the model writes some text, and its top choices are noted."""

from collections.abc import Callable
from contextlib import closing
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmac.compiler.model import CompiledModel
from twinmac.devices.backends import ModelledDevice
from twinmac.errors import TwinmacError
from twinmac.host.native import Kernel
from twinmac.models.converted import ConvertedModel
from twinmac.models.converted.choices import CHOICES, TopChoices
from twinmac.models.text import Text
from twinmac.quantize import openers
from twinmac.runtime.runner import DeviceRunner
from twinmac.runtime.sampling import Sampler, new_scratch
from twinmac.runtime.scheduler import Scheduler
from twinmac.runtime.stream import Stream
from twinmac.spec.config import PRESETS
from twinmac.spec.layout import PAGE_SLOTS, ceil_div

MOST_TOKENS = 24_576
"""Or half as many as the vocabulary has, which spares a toy model the time."""
ANSWER_TOKENS, STREAMS, CONTEXT, TEMPERATURE = 96, 32, 256, 0.7

_top_choices = Kernel("runtime/trees.py", "top_choices", vectorise=True)


class _Noted(Stream):
    """Has the top choices before each token of its answer."""

    def __init__(self, prompt: list[int], end: int, seed: int, text: Text, note: Any) -> None:
        super().__init__(prompt, end, Sampler(TEMPERATURE, seed=seed, top_k=64), text.stop_ids)
        self.tokens, self.shares = np.zeros((end, CHOICES), "i4"), np.zeros((end, CHOICES), "f4")
        self._note = note

    def accept(self, tokens: list[int], bits: NDArray[Any], row: int) -> int:
        last = len(self.text) - 1
        self._note(bits[row], self.tokens[last], self.shares[last])
        return super().accept(tokens, bits, row)

    def choices(self) -> TopChoices:
        """From the prompt's last few tokens on."""
        part = slice(max(self.prompt_length - 3, 0), len(self.text) - 1)
        return TopChoices(np.array(self.text[part], "i4"), self.tokens[part], self.shares[part])


def write_choices(model: ConvertedModel, advance: Callable[[float], None]) -> dict[str, bytes]:
    """The tensor, unless the model is too wide to run. `advance` is told each share of the work."""
    graph, hardware, text = model.graph.graph, PRESETS["kv260"], Text(model.text)
    context, wanted = min(CONTEXT, graph.max_positions), min(MOST_TOKENS, graph.vocab_size // 2)
    try:
        pages = STREAMS * ceil_div(context, PAGE_SLOTS)
        compiled = CompiledModel(model.graph, hardware, context, pages)
    except TwinmacError:
        return {}
    note = _top_choices.with_arguments(new_scratch(graph.vocab_size), graph.vocab_size)
    prompts = cycle(it[-(context // 2) :] for it in openers.for_choices(text))
    streams: list[_Noted] = []
    with closing(ModelledDevice(hardware)) as device:
        scheduler = Scheduler(DeviceRunner(model, compiled, device), STREAMS)
        while (left := wanted - sum(len(it.text) - it.prompt_length for it in streams)) > 0:
            done = len(streams)
            for prompt in (next(prompts) for _ in range(ceil_div(left, ANSWER_TOKENS))):
                end = min(len(prompt) + ANSWER_TOKENS, context)
                streams.append(_Noted(prompt, max(end, len(prompt) + 1), len(streams), text, note))
                scheduler.submit(streams[-1])
            for stream in streams[done:]:
                scheduler.finish(stream)
                advance((len(stream.text) - stream.prompt_length) / wanted)
    parts = zip(*(it.choices() for it in streams), strict=True)
    return {"choices": TopChoices(*map(np.concatenate, parts)).to_bytes()} if streams else {}
