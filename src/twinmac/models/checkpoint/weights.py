"""A checkpoint's tensors under the names, and in the form, that the common graph gives them."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from twinmac.errors import TwinmacError
from twinmac.host.progress import progress
from twinmac.models.checkpoint.adapter import Adapter
from twinmac.models.checkpoint.tensor_files import Tensor, read_tensors
from twinmac.models.family import Family, Stored
from twinmac.models.graph import Graph
from twinmac.models.reference import row_slices
from twinmac.models.settings import Settings


@dataclass(frozen=True)
class _View:
    """How one tensor of the graph is made from a stored one."""

    tensor: Tensor
    transposed: bool
    rows: slice
    offset: float
    scale: float


class CheckpointWeights:
    """Checks every name, shape and type when made, and then reads a tensor when asked."""

    def __init__(
        self, folder: Path, family: Family, config: Settings, graph: Graph, adapter: Adapter | None
    ) -> None:
        key = partial(re.compile(rf"^(({'|'.join(family.wrappers)})\.)*").sub, "")
        stored: dict[str, Tensor] = {}
        for tensor in read_tensors(folder):
            if (twin := stored.setdefault(key(tensor.name), tensor).stored) is not tensor:
                raise TwinmacError(
                    f"{folder} holds one tensor twice, as {twin.name} in {twin.path.name} and as "
                    f"{tensor.name} in {tensor.path.name}: remove one"
                )
        pair = [f"{family.modules[name].module}.weight" for name in ("embed", "head")]
        if config.flag("tie_word_embeddings", family.tied):
            for name, twin in (pair, pair[::-1]):
                if name in stored:
                    stored.setdefault(twin, stored[name])

        self._shapes = graph.tensor_shapes
        sources = {name: _find_source(family, name) for name in self._shapes}
        for names, _ in sources.values():
            stored |= {it: stored[other] for it in names for other in names if other in stored}
            if names[0] not in stored:
                raise TwinmacError(f"{folder} lacks the tensor {names[0]}")
        if adapter:
            transposed = {names[0] for names, source in sources.values() if source.transposed}
            stored = adapter.merge(stored, key, transposed.__contains__)
        self._views = {
            name: _view(name, stored[names[0]], source, config, graph)
            for name, (names, source) in sources.items()
        }

    def read(self, name: str, rows: slice | NDArray[np.intp] = slice(None)) -> NDArray[np.float32]:
        view = self._views[name]
        if view.transposed:
            stored = view.tensor.read(np.arange(view.tensor.stored.shape[0])).T
            values = stored.reshape(-1, *self._shapes[name][1:])[view.rows][rows].astype(np.float32)
        else:
            wanted = np.arange(view.rows.start, view.rows.stop)[rows]
            values = view.tensor.read(wanted).astype(np.float32, copy=False)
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
                        stored = self._views[name].tensor.stored
                        raise TwinmacError(
                            f"{stored.path}: {stored.name} has NaN or infinite values"
                        )
                    digest.update(values.data)
                    advance(values.size)
        return digest.hexdigest()


def _find_source(family: Family, name: str) -> tuple[list[str], Stored]:
    """The stored names that a graph's tensor may have, such as `embed` or `layers.3.q.bias`."""
    parts = name.split(".")
    if parts[0] == "layers":
        prefix, source = f"{family.layer_prefix}.{parts[1]}.", family.layer_modules[parts[2]]
    else:
        prefix, source = "", family.modules[parts[0]]
    suffix = "" if source.is_bare else ".bias" if parts[-1] == "bias" else ".weight"
    return [prefix + it + suffix for it in (source.module, source.formerly) if it], source


def _view(name: str, tensor: Tensor, source: Stored, config: Settings, graph: Graph) -> _View:
    shape, is_bias, transposed = (
        graph.tensor_shapes[name],
        name.endswith(".bias"),
        source.transposed,
    )
    first, length = 0, shape[0]
    if source.fused:
        prefix, own, kind = name.rsplit(".", 2)
        lengths = [graph.tensor_shapes[f"{prefix}.{it}.{kind}"][0] for it in source.fused]
        first, length = sum(lengths[: source.fused.index(own)]), sum(lengths)
    expected = (length, *shape[1:])[:: -1 if transposed else 1]
    if source.is_filter and not is_bias:
        expected, transposed = (graph.hidden_size, 1, length // graph.hidden_size), True
    tensor.stored.require_shape(expected, "config.json")
    return _View(
        tensor,
        transposed,
        rows=slice(first, first + shape[0]),
        offset=0.0 if is_bias else source.offset,
        scale=source.scale(config, graph) if source.scale else 1.0,
    )
