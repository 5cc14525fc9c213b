"""A checkpoint's tensors under the names, and in the form, that the common graph gives them."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from twinmac.errors import TwinmacError
from twinmac.host.progress import progress
from twinmac.models.checkpoint.tensor_files import FLOAT_TYPES, StoredTensor, read_tensors
from twinmac.models.family import Family, Stored
from twinmac.models.graph import Graph
from twinmac.models.reference import row_slices


@dataclass(frozen=True)
class _View:
    """How one tensor of the graph is made from a stored one."""

    stored: StoredTensor
    transposed: bool
    rows: slice
    offset: float
    scale: float


class CheckpointWeights:
    """Checks every name, shape and type when made, and then reads a tensor when asked."""

    def __init__(self, folder: Path, family: Family, graph: Graph, tied: bool) -> None:
        wrappers = re.compile(rf"^(({'|'.join(family.wrappers)})\.)*")
        stored: dict[str, StoredTensor] = {}
        for tensor in read_tensors(folder):
            if (twin := stored.setdefault(wrappers.sub("", tensor.name), tensor)) is not tensor:
                raise TwinmacError(
                    f"{folder} holds one tensor twice, as {twin.name} in {twin.path.name} and as "
                    f"{tensor.name} in {tensor.path.name}: remove one"
                )
        if tied:
            pair = [f"{family.modules[name].module}.weight" for name in ("embed", "head")]
            for name, twin in (pair, pair[::-1]):
                if name in stored:
                    stored.setdefault(twin, stored[name])

        self._shapes = graph.tensor_shapes
        self._views: dict[str, _View] = {}
        for name, shape in self._shapes.items():
            stored_name, source = _find_source(family, name)
            if stored_name not in stored:
                raise TwinmacError(f"{folder} lacks the tensor {stored_name}")
            self._views[name] = _view(graph, stored[stored_name], source, shape)

    def read(self, name: str, rows: slice | NDArray[np.intp] = slice(None)) -> NDArray[np.float32]:
        view = self._views[name]
        if view.transposed:
            stored = view.stored.read(np.arange(view.stored.shape[0])).T
            values = stored[view.rows][rows].astype(np.float32)
        else:
            wanted = np.arange(view.rows.start, view.rows.stop)[rows]
            values = view.stored.read(wanted).astype(np.float32, copy=False)
        if view.offset:
            values += view.offset
        if view.scale != 1:
            values *= view.scale
        return values

    def digest(self, names: Sequence[str]) -> str:
        """Read the tensors, refuse any value that is not finite, and return a hash of them."""
        digest = hashlib.sha256()
        with progress("Checking weights", sum(map(math.prod, self._shapes.values()))) as advance:
            for name in names:
                for rows in row_slices(self._shapes[name]):
                    values = np.ascontiguousarray(self.read(name, rows))
                    if not np.isfinite(values).all():
                        stored = self._views[name].stored
                        raise TwinmacError(
                            f"{stored.path}: {stored.name} has NaN or infinite values"
                        )
                    digest.update(values.data)
                    advance(values.size)
        return digest.hexdigest()


def _find_source(family: Family, name: str) -> tuple[str, Stored]:
    """The stored name of a graph's tensor, such as `embed` or `layers.3.q.bias`."""
    parts = name.split(".")
    kind = "bias" if parts[-1] == "bias" else "weight"
    if parts[0] == "layers":
        source = family.layer_modules[parts[2]]
        return f"{family.layer_prefix}.{parts[1]}.{source.module}.{kind}", source
    source = family.modules[parts[0]]
    return f"{source.module}.{kind}", source


def _view(graph: Graph, stored: StoredTensor, source: Stored, shape: tuple[int, ...]) -> _View:
    where = f"{stored.path}: {stored.name}"
    if stored.dtype not in FLOAT_TYPES:
        raise TwinmacError(
            f"{where} is {stored.dtype}, as in a quantised model: use weights in F32, F16 or BF16"
        )
    part, parts = source.part
    expected = (parts * shape[0], *shape[1:])[:: -1 if source.transposed else 1]
    if stored.shape != expected:
        raise TwinmacError(f"{where} has shape {stored.shape}, but config.json implies {expected}")
    is_weight = stored.name.endswith(".weight")
    return _View(
        stored,
        source.transposed,
        rows=slice(part * shape[0], (part + 1) * shape[0]),
        offset=source.offset if is_weight else 0.0,
        scale=source.scale(graph) if is_weight and source.scale else 1.0,
    )
