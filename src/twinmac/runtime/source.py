"""What the user calls a model: a checkpoint, converted on first use, or a converted file."""

import shutil
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from twinmac.compiler.model import CompiledModel
from twinmac.errors import TwinmacError
from twinmac.host.cache import cache_folder, cached
from twinmac.host.outputs import writing_file
from twinmac.host.progress import say
from twinmac.models.checkpoint import Checkpoint, open_checkpoint, read_graph
from twinmac.models.checkpoint.files import CONVERTED_SUFFIX, is_part_of
from twinmac.models.checkpoint.hub import find_converted, local_path
from twinmac.models.converted import FORMAT_VERSION, SIGNATURE, ConvertedModel, is_converted
from twinmac.models.device_graph import DeviceGraph
from twinmac.models.text import Text
from twinmac.quantize import BITS, RECIPE_VERSION, Recipe
from twinmac.quantize.allocation import typical_allocation
from twinmac.runtime.context import choose_context
from twinmac.runtime.places import recall_place, remember_place
from twinmac.spec.hardware_file import HardwareLike, load_hardware


class ModelSource:
    """Opening one converts nothing, so a mistake in a prompt is found before that long wait.

    `reference` is the float checkpoint of a converted file, where it is not found by itself.
    """

    def __init__(
        self, model: str | Path, reference: str | Path | None = None, recipe: Recipe | None = None
    ) -> None:
        self._model, self._reference, self._recipe = model, reference, recipe or Recipe()
        self._opened = _open_converted(model, recipe) or open_checkpoint(model)
        if isinstance(self._opened, Checkpoint):
            self.name, self.graph = self._opened.name, self._opened.graph
            self._fingerprint = self._opened.fingerprint
        else:
            self.name, self.graph = self._opened.origin.name, self._opened.graph.graph
            self._fingerprint = self._opened.origin.fingerprint
            if "fault" in (check := self._opened.check or {}):
                say(f"Warning: {model} is broken: {check['fault']}.")

    @cached_property
    def text(self) -> Text:
        return Text(self._opened.text)

    @cached_property
    def converted(self) -> ConvertedModel:
        if isinstance(self._opened, ConvertedModel):
            return self._opened
        opened: list[ConvertedModel] = []

        def opens(path: Path) -> bool:
            opened.extend(filter(None, [self._open_cached()]))
            return bool(opened)

        def build(path: Path) -> None:
            say(f"Converting {self.name}: only its first use takes this long")
            self.convert(path)

        path = cached("models", self._cached_file.name, build, opens)
        return opened[0] if opened else ConvertedModel.open(path)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        if isinstance(self._opened, Checkpoint) and not self._reference:
            return self._opened
        place = self._reference or recall_place(self._fingerprint) or self.name
        try:
            checkpoint = open_checkpoint(place)
        except TwinmacError as error:
            raise TwinmacError(
                f"{self._model} needs its float checkpoint (`eval --reference` names one), "
                f"but {error}"
            ) from None
        opened = self._opened
        if not (
            opened.fingerprint == checkpoint.fingerprint
            if isinstance(opened, Checkpoint)
            else opened.was_made_from(checkpoint)
        ):
            raise TwinmacError(f"{place} is not the checkpoint that {self._model} was made from")
        return checkpoint

    def convert(self, output: Path, keep_broken: bool = False) -> None:
        """Write a converted file: a copy of the cache's, if that has the same settings."""
        if not isinstance(self._opened, Checkpoint):
            raise TwinmacError(f"{self._model} is already converted: give its float checkpoint")
        path = local_path(self._model)
        remember_place(self._fingerprint, path.resolve() if path else self._model)
        if self._recipe == Recipe(self._recipe.bits) and self._open_cached():
            shutil.copyfile(self._cached_file, output)
        else:
            from twinmac.runtime.converting import convert_and_check  # SciPy is slow to import.

            convert_and_check(self._opened, output, self._recipe, keep_broken)
        say(_verdict(ConvertedModel.open(output).check))

    def checkpoint_holds(self, path: Path) -> bool:
        return isinstance(self._opened, Checkpoint) and any(
            is_part_of(it, path) for it in self._opened.folders
        )

    def _open_cached(self) -> ConvertedModel | None:
        """The cache's conversion, unless it is missing, damaged or another model's."""
        with suppress(TwinmacError):
            model = ConvertedModel.open(self._cached_file)
            if model.origin.fingerprint == self._fingerprint:
                return model
        return None

    @property
    def _cached_file(self) -> Path:
        bits = float(self._recipe.bits)
        name = f"{self._fingerprint}.{bits}.{RECIPE_VERSION}.{FORMAT_VERSION}.twinmac"
        return cache_folder("models") / name


def convert(
    model: str | Path,
    output: Path,
    recipe: Recipe | None = None,
    force: bool = False,
    keep_broken: bool = False,
) -> None:
    """Convert to a file of the user's. `force` replaces any that is not of the checkpoint."""
    with writing_file(output, SIGNATURE, force) as scratch:
        source = ModelSource(model, recipe=recipe)
        if not is_converted(output) and source.checkpoint_holds(output):
            raise TwinmacError(f"{output} belongs to the checkpoint: write somewhere else")
        source.convert(scratch, keep_broken)


def recipe_for(bits: float | None) -> Recipe | None:
    return None if bits is None else Recipe(bits)


def _verdict(check: dict[str, Any] | None) -> str:
    if not check:
        return "It is too wide for kv260, so it was not compared with the float model."
    broken = f"\nWarning: it is broken: {check['fault']}." if "fault" in check else ""
    return (
        f"Beside the float model, on {check['tokens']} tokens that calibration did not see: "
        f"KL {check['kl']:.3g}, top-1 agreement {check['top1_agreement']:.1%}.{broken}"
    )


def read_shape(model: str | Path, bits: float | None = None) -> DeviceGraph:
    """From a converted file, or from config.json alone."""
    if converted := _open_converted(model, recipe_for(bits)):
        return converted.graph
    return typical_allocation(DeviceGraph(read_graph(model)), bits or BITS)


def compile_shape(model: str | Path, hardware: HardwareLike, context: int | None) -> CompiledModel:
    """Programs without weights."""
    hardware, shape = load_hardware(hardware), read_shape(model)
    return CompiledModel(shape, hardware, choose_context(shape.graph, context))


def _open_converted(model: str | Path, recipe: Recipe | None) -> ConvertedModel | None:
    path = local_path(model) or find_converted(model)
    if path and (is_converted(path) or (path.suffix == CONVERTED_SUFFIX and path.is_file())):
        opened = ConvertedModel.open(path)
        if recipe and recipe.bits != (bits := opened.origin.settings.get("bits", BITS)):
            raise TwinmacError(
                f"{model} is already converted, to {bits:g} bits: give its float checkpoint"
            )
        return opened
    return None
