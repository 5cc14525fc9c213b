"""The steps of a conversion that run the converted model."""

import json
from collections.abc import Callable

from twinmac.errors import TwinmacError
from twinmac.models.checkpoint import Checkpoint
from twinmac.models.converted import ConvertedModel
from twinmac.models.reference import FloatModel
from twinmac.runtime.checking import check
from twinmac.runtime.writing import write_choices


def finish(
    checkpoint: Checkpoint,
    keep_broken: bool,
    model: ConvertedModel,
    rotated: FloatModel,
    advance: Callable[[float], None],
) -> dict[str, bytes]:
    """The tensors `check` and `choices`."""
    found = check(model, FloatModel(checkpoint.graph, checkpoint.weights), rotated)
    if not found:
        return {}
    if "fault" in found and not keep_broken:
        raise TwinmacError(
            f"{checkpoint.name} does not survive conversion: {found['fault']}. "
            "`twinmac convert --keep-broken` writes it all the same"
        )
    return {"check": json.dumps(found).encode()} | write_choices(model, advance)
