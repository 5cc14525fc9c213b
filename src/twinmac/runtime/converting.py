"""A conversion, with the steps that run the converted model."""

import json
from pathlib import Path

from twinmac.errors import TwinmacError
from twinmac.models.checkpoint import Checkpoint
from twinmac.models.converted import ConvertedModel
from twinmac.models.reference import FloatModel
from twinmac.quantize import Recipe, convert
from twinmac.runtime.checking import check
from twinmac.runtime.writing import open_writer


def convert_and_check(
    checkpoint: Checkpoint, output: Path, recipe: Recipe, keep_broken: bool
) -> None:
    def checked(model: ConvertedModel, rotated: FloatModel) -> dict[str, bytes]:
        found = check(model, FloatModel(checkpoint.graph, checkpoint.weights), rotated)
        if found and "fault" in found and not keep_broken:
            raise TwinmacError(
                f"{checkpoint.name} does not survive conversion: {found['fault']}. Try more "
                "`--bits`, or `twinmac convert --keep-broken` to write it all the same"
            )
        return {"check": json.dumps(found).encode()} if found else {}

    convert.convert(checkpoint, output, recipe, open_writer, checked)
