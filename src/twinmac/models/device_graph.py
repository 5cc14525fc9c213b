"""The common graph as the device runs it: what the quantiser writes and the compiler reads.

It differs from the float graph in these ways.

- Every norm is an RMS norm. A layer norm's mean is taken out of whatever writes the residual
  stream, and its bias moves into the matrices that follow.
- A pre-norm's gain is folded into the matrices that follow, unless `pre_norm_gains` keeps it.
  A block without that norm then has a gain too.
- Channels lie as `Axis.arrange` puts them, and linears that are joined are one matrix.
- The logits may be off by a constant for each token, which softmax ignores. Under a cap they are
  not, and the head gives them already divided by the cap.
- A layer's own embedding depends on the token alone, so it is worked out beforehand.

The tensors are a host table of input rows, and *sections*, which go to DDR: each matrix's
weights (`.tiles`), and BF16 vectors: its channel scales (`.scale`) and bias, and the gains.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from twinmac.models.blocks.block import RESIDUAL, Block, Floats, Linear
from twinmac.models.graph import Graph
from twinmac.spec.layout import BLOCK, GROUP, ceil_div, round_up
from twinmac.spec.weights import INT4, WeightFormat

PEAK_UNITS = 720
"""A channel's largest weight in units of its scale, in INT4. Rounding may enlarge it to 8 × 127."""
SLAB_OUTPUTS = 64 * BLOCK


class Matrix(NamedTuple):
    outputs: int
    inputs: int
    has_bias: bool
    format: WeightFormat
    linears: tuple[str, ...] = ()
    """Those of its block that it is joined from."""

    @property
    def blocks(self) -> int:
        return ceil_div(self.outputs, BLOCK)

    @property
    def groups(self) -> int:
        return ceil_div(self.inputs, GROUP)

    @property
    def size_bytes(self) -> int:
        return self.format.size_bytes(self.outputs, self.inputs)

    def vectors(self, name: str) -> dict[str, int]:
        kinds = ("scale", "bias") if self.has_bias else ("scale",)
        return {f"{name}.{kind}": self.blocks * BLOCK for kind in kinds}


def join_matrix(
    matrix: Matrix, linears: dict[str, Linear], tensors: dict[str, Floats], kind: str
) -> Floats:
    """Its linears' `weight` or `bias` as the device has them. One that is missing is zeros."""
    parts = []
    for name in matrix.linears:
        outputs, inputs, *_ = linears[name]
        values = tensors.get(f"{name}.{kind}", np.zeros(outputs.length, np.float32))
        parts.append(outputs.arrange(inputs.arrange(values.T).T if values.ndim > 1 else values))
    return np.concatenate(parts)


def split_matrix(matrix: Matrix, linears: dict[str, Linear], values: Floats) -> dict[str, Floats]:
    """The other way, by the linears' names."""
    parts, first = {}, 0
    for name in matrix.linears:
        outputs, inputs, *_ = linears[name]
        own = outputs.restore(values[first:])
        parts[name] = inputs.restore(own.T).T if values.ndim > 1 else own
        first += outputs.device_length
    return parts


class DeviceLayer(NamedTuple):
    matrices: dict[str, Matrix]
    """In the order of their use."""
    vectors: dict[str, int]
    """Each one's padded length. They lie together, so that one `LOAD` brings them to L2."""


@dataclass(frozen=True)
class DeviceGraph:
    graph: Graph
    pre_norm_gains: bool = False
    formats: Mapping[str, WeightFormat] = field(default_factory=dict)
    """Of the matrices that are not `INT4`, by names such as `layers.3.kv`, `head` and `head.0`."""

    @cached_property
    def layers(self) -> list[DeviceLayer]:
        layers = [DeviceLayer({}, {}) for _ in self.graph.layers]
        for index, (matrices, vectors) in enumerate(layers):
            for block in self.graph.layers[index]:
                for name, matrix in self._matrices(block, f"layers.{index}.").items():
                    matrices[name] = matrix
                    vectors |= matrix.vectors(name)
                vectors |= {it: round_up(size, BLOCK) for it, size in self._gains(block).items()}
        return layers

    @cached_property
    def head(self) -> Matrix:
        graph = self.graph
        has_bias = graph.head_bias or graph.norm == "layer"
        return Matrix(graph.vocab_size, graph.hidden_size, has_bias, self.formats.get("head", INT4))

    @cached_property
    def slabs(self) -> list[Matrix]:
        """The head's outputs in runs, each of which may have a format of its own."""
        head = self.head
        return [
            head._replace(
                outputs=min(SLAB_OUTPUTS, head.outputs - first),
                format=self.formats.get(f"head.{index}", head.format),
            )
            for index, first in enumerate(range(0, head.outputs, SLAB_OUTPUTS))
        ]

    @cached_property
    def matrices(self) -> dict[str, Matrix]:
        """All that can have a format, by its name there."""
        layers = enumerate(self.layers)
        named = {
            f"layers.{at}.{name}": it for at, own in layers for name, it in own.matrices.items()
        }
        return named | {f"head.{index}": it for index, it in enumerate(self.slabs)}

    @cached_property
    def sections(self) -> dict[str, int]:
        """Everything that goes to DDR in order, each with its size in bytes, a multiple of 64.

        `positions` has a row of `round_up(hidden_size, BLOCK)` BF16 values for each position.
        """
        graph = self.graph
        row_bytes = 2 * round_up(graph.hidden_size, BLOCK)
        sizes = {"positions": graph.max_positions * row_bytes} if graph.learned_positions else {}
        for index, (matrices, vectors) in enumerate(self.layers):
            sizes |= {f"layers.{index}.{name}": 2 * length for name, length in vectors.items()}
            sizes |= {
                f"layers.{index}.{name}.tiles": it.size_bytes for name, it in matrices.items()
            }
        if self.pre_norm_gains:
            sizes["final_norm.gain"] = row_bytes
        sizes |= {name: 2 * length for name, length in self.head.vectors("head").items()}
        return sizes | {"head.tiles": sum(it.size_bytes for it in self.slabs)}

    @property
    def mean_bits(self) -> float:
        """Of a weight in DDR, with its share of a sub-scale."""
        matrices = self.matrices.values()
        weights = sum(it.blocks * it.groups for it in matrices) * BLOCK * GROUP
        return 8 * sum(it.size_bytes for it in matrices) / weights

    def input_column(self, layer: int) -> int:
        """Where a layer's own embedding begins in an input row, after the token's."""
        graph = self.graph
        return round_up(graph.hidden_size, BLOCK) + layer * round_up(graph.lookup_size, BLOCK)

    @property
    def input_length(self) -> int:
        return self.input_column(len(self.graph.layers))

    def _matrices(self, block: Block, prefix: str) -> dict[str, Matrix]:
        matrices: dict[str, Matrix] = {}
        for name, linear in self.graph.linears(block).items():
            joined = linear.joined_as or name
            empty = Matrix(
                0, linear.inputs.device_length, False, self.formats.get(prefix + joined, INT4)
            )
            so_far = matrices.get(joined, empty)
            takes_norm_bias = linear.reads == RESIDUAL and self.graph.norm == "layer"
            matrices[joined] = so_far._replace(
                outputs=so_far.outputs + linear.outputs.device_length,
                has_bias=so_far.has_bias or name in block.biases or takes_norm_bias,
                linears=(*so_far.linears, name),
            )
        return matrices

    def _gains(self, block: Block) -> dict[str, int]:
        norms = {"norm": self.pre_norm_gains, "post_norm": block.post_norm}
        gains = {f"{block.kind}_{it}.gain": self.graph.hidden_size for it in norms if norms[it]}
        gains |= {f"{block.kind}_rescale.gain": 1} if block.rescale else {}
        return gains | {name: axis.device_length for name, axis in block.vectors().items()}
