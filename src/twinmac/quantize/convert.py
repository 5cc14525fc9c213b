"""From a checkpoint to a converted file, a layer at a time, twice.

The first time gives a quick draft, which writes the calibration text.
"""

import gc
import hashlib
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmac.host.outputs import replacing
from twinmac.host.progress import progress
from twinmac.host.workers import workers
from twinmac.models.checkpoint import Checkpoint
from twinmac.models.converted import ConvertedModel, Origin, tensor_bytes, write_converted
from twinmac.models.converted.input_rows import column_scales, pack_rows
from twinmac.models.device_graph import DeviceGraph
from twinmac.models.reference import FloatModel
from twinmac.models.text import Text
from twinmac.quantize import BITS, RECIPE_VERSION, Recipe
from twinmac.quantize.allocation import allocate, head_effects, typical_allocation
from twinmac.quantize.calibration import (
    Calibration,
    Writer,
    answer_choices,
    calibrate,
    calibration_shape,
    given_sequences,
    opening_tokens,
)
from twinmac.quantize.effects import Effects
from twinmac.quantize.fitting import BlockFitter, round_matrices
from twinmac.quantize.gptq import round_nearest
from twinmac.quantize.head import head_sections
from twinmac.quantize.journal import Journal, open_journal
from twinmac.quantize.layer import FloatLayer
from twinmac.quantize.rotate import Rotated, find_outliers
from twinmac.quantize.sections import input_rows, layer_sections, table_rows
from twinmac.spec.layout import BLOCK, ceil_div, round_up
from twinmac.spec.weights import WEIGHT_FORMATS

_SURVEY_SEQUENCES = 3
_EFFECT_SEQUENCES = 2
_INPUT_ROWS = 2048
_ANSWERING_BYTES = 400e6
"""A model up to this size adds its own answers to the draft's table of guesses. A larger one would
take minutes, and gains more from a small model's guesses."""
_WORK_A_SAVE = 30
"""The streams are saved once so many times as long has passed as it took to save them."""
_SHARES = {"draft": 0.07, "text": 0.2, "effects": 0.02, "layers": 0.58, "head": 0.05, "check": 0.08}
"""Of the time, for the progress bar."""

OpenWriter = Callable[[ConvertedModel, FloatModel], AbstractContextManager[Writer]]
Checker = Callable[[ConvertedModel, FloatModel], dict[str, bytes]]
"""Both get a converted model, and the float one in its basis. This gives more tensors."""


def convert(
    checkpoint: Checkpoint,
    output: Path,
    recipe: Recipe,
    open_writer: OpenWriter,
    check: Checker | None = None,
) -> None:
    """Quantise `checkpoint` into the file `output`, which appears only when it is whole.

    A conversion that was cut short carries on from where it last saved its work.
    """
    calibration = recipe.calibration and _digest(recipe.calibration)
    settings = {"recipe": RECIPE_VERSION, "calibration": calibration}
    settings |= {"bits": float(recipe.bits), "effort": recipe.effort}
    origin = Origin(checkpoint.name, checkpoint.fingerprint, settings, checkpoint.weights_digest)
    key = _digest(f"{checkpoint.fingerprint}{settings}")[:16]
    with (
        open_journal(output, key, _disk_bytes(checkpoint, recipe)) as work,
        progress(f"Converting {checkpoint.name}", 1, in_lines=True) as advance,
        workers(),
    ):
        conversion = _Conversion(checkpoint, recipe, origin, work, advance)
        finished = conversion.quantize(conversion.plan(open_writer))
        model = ConvertedModel(finished)
        more = check(model, conversion.model) if check else {}
        if sum(model.graph.sections.values()) <= _ANSWERING_BYTES:
            with open_writer(model, conversion.model) as write:
                answers = answer_choices(checkpoint.graph, conversion.text, write)
            more["choices"] = model.read("choices").tobytes() + answers.to_bytes()
        if more:
            with replacing(finished := work.folder / "whole") as scratch:
                model.save_with(scratch, more)
        advance(_SHARES["check"])
        finished.replace(output)


class _Conversion:
    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: Recipe,
        origin: Origin,
        work: Journal,
        advance: Callable[[float], None],
    ) -> None:
        self._checkpoint, self._recipe, self._origin, self._work = checkpoint, recipe, origin, work
        self._advance, self.text, graph = advance, Text(checkpoint.text), checkpoint.graph
        given_sequences(graph, self.text, recipe)  # Any fault in the user's text shows now.
        self._survey = opening_tokens(graph, self.text, _SURVEY_SEQUENCES)
        if not work.has("outliers"):
            work.save(
                "outliers", axes=find_outliers(FloatModel(graph, checkpoint.weights), self._survey)
            )
        self._rotated = Rotated(graph, checkpoint.weights, work.load("outliers")["axes"])
        self._plain = DeviceGraph(graph, self._rotated.needs_gains)
        self._layers = range(len(graph.layers))
        self.model = FloatModel(self._rotated.graph, self._rotated)

    def plan(self, open_writer: OpenWriter) -> dict[str, NDArray[Any]]:
        """The calibration's `tokens`, `importance` and `choices`, and each matrix's format."""
        if self._work.has("plan"):
            self._advance(_SHARES["draft"] + _SHARES["text"] + _SHARES["effects"])
            return self._work.load("plan")
        tokens, importance, choices = self._calibrate(open_writer)
        gc.collect()  # The emulator held all of the draft.
        device = allocate(self._plain, self._recipe.bits, self._effects(tokens))
        codes = [it.format.code for it in device.matrices.values()]
        stored = np.frombuffer(choices.to_bytes(), np.uint8)
        self._work.save("plan", tokens=tokens, importance=importance, choices=stored, codes=codes)
        return self._work.load("plan")

    def quantize(self, plan: dict[str, NDArray[Any]]) -> Path:
        """Save the sections of each layer and of the head, and join them into a file."""
        work, importance = self._work, plan["importance"]
        formats = zip(
            self._plain.matrices, map(WEIGHT_FORMATS.__getitem__, plan["codes"]), strict=True
        )
        device = replace(self._plain, formats={name: it for name, it in formats if it.code})
        flows, shared, done = [self.model.begin(plan["tokens"]) for _ in range(2)], {}, 0
        streams = {
            f"{at}.{name}": it
            for at, flow in enumerate(flows)
            for name, it in ({"hidden": flow.hidden} | flow.states).items()
        }
        if work.has("streams"):
            saved = work.load("streams")
            done, shared = int(saved.pop("done")), {it: saved[it] for it in saved if it.isdigit()}
            for name, values in streams.items():
                values[:] = saved.pop(name)
        self._advance(_SHARES["layers"] * done / len(self._layers))

        due_s = 0.0
        for index in self._layers[done:]:
            layer, rounded = FloatLayer(self._rotated, index), {}
            for block in layer.blocks:
                rounded |= BlockFitter(device, layer, block, importance).run(
                    flows[0], flows[1], shared
                )
            work.save(
                f"layer-{index}", sections=layer_sections(device.layers[index], layer, rounded)
            )
            if (started_s := time.monotonic()) > due_s or index == self._layers[-1]:
                work.save("streams", done=index + 1, **streams, **shared)
                due_s = time.monotonic() + _WORK_A_SAVE * (time.monotonic() - started_s)
            self._advance(_SHARES["layers"] / len(self._layers))
        if not work.has("head"):
            work.save("head", **head_sections(device, self.model, flows[0], (flows[1], importance)))
        self._advance(_SHARES["head"])

        names = [*(f"layer-{index}" for index in self._layers), "head"]
        others = {
            "offset": work.load("head")["offset"].tobytes(),
            "choices": plan["choices"].tobytes(),
        }
        return self._write("rounded", device, (work.load(it)["sections"] for it in names), others)

    def _calibrate(self, open_writer: OpenWriter) -> Calibration:
        draft = self._write("draft", self._plain, self._draft_sections(), {})
        with open_writer(ConvertedModel(draft), self.model) as write:
            draft.unlink()
            given = self._plain.graph, self.text, self._recipe, write
            return calibrate(*given, lambda it: self._advance(it * _SHARES["text"]))

    def _draft_sections(self) -> Iterable[NDArray[Any]]:
        device, flow, shared = self._plain, self.model.begin(self._survey), {}
        for index in self._layers:
            layer, names = FloatLayer(self._rotated, index), list(device.layers[index].matrices)
            for block in layer.blocks:
                layer.run(block, flow)
                layer.balance(block, device.pre_norm_gains, shared)
            rounded = round_matrices(
                device, layer, names, lambda it, _, own: round_nearest(it, own.format)
            )
            yield layer_sections(device.layers[index], layer, rounded)
            self._advance(_SHARES["draft"] / len(self._layers))
        yield head_sections(device, self.model, flow)["sections"]

    def _effects(self, tokens: NDArray[np.intp]) -> dict[str, float]:
        """At 4.25 bits only the head's slabs trade bits: wide layers would slow the array."""
        shares = head_effects(self._plain, tokens)
        if self._recipe.bits == BITS and not self._recipe.effort:
            self._advance(_SHARES["effects"])
            return shares
        sample = tokens[: _EFFECT_SEQUENCES * (1 + self._recipe.effort), : self._survey.shape[1]]
        effects = Effects(self.model.begin(sample))
        for index in self._layers:
            layer = FloatLayer(self._rotated, index)
            for block in layer.blocks:
                effects.run(layer, block)
            self._advance(_SHARES["effects"] / len(self._layers))
        found, head = effects.finish(self.model)
        return found | {name: head * share for name, share in shares.items()}

    def _write(
        self, name: str, device: DeviceGraph, image: Iterable[Any], others: dict[str, bytes]
    ) -> Path:
        graph, model, origin = device.graph, self.model, self._origin
        if graph.learned_positions:
            image = chain(table_rows(model, "positions", round_up(graph.hidden_size, BLOCK)), image)
        table, inputs = table_rows(model, "embed", graph.hidden_size), ()
        if graph.lookup_size:
            tokens, count = np.arange(graph.vocab_size), ceil_div(graph.vocab_size, _INPUT_ROWS)
            table = [columns := column_scales(input_rows(device, model, tokens[::count]))]
            inputs = (
                pack_rows(input_rows(device, model, it), columns, int(it[0]), origin.row_seed)
                for it in np.array_split(tokens, count)
            )
        others = {"text": self._checkpoint.text.to_json().encode()} | others
        with replacing(self._work.folder / name) as scratch:
            write_converted(scratch, device, origin, chain(image, table), others, inputs)
        return self._work.folder / name


def _disk_bytes(checkpoint: Checkpoint, recipe: Recipe) -> int:
    """The sections, and two copies each of the file and of the two float32 streams."""
    device = typical_allocation(DeviceGraph(checkpoint.graph, True), max(recipe.bits, BITS))
    tokens = int(np.prod(calibration_shape(checkpoint.graph, recipe.effort)))
    file_bytes = tensor_bytes(device) + len(checkpoint.text.to_json()) + 64 * tokens
    return 2 * file_bytes + sum(device.sections.values()) + 16 * tokens * device.graph.hidden_size


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
