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

from twinmac.models.blocks.block import RESIDUAL, Block
from twinmac.models.graph import Graph
from twinmac.spec.layout import BLOCK, GROUP, ceil_div, round_up
from twinmac.spec.weights import INT4, WeightFormat

PEAK_UNITS = 720
"""A channel's largest weight in units of its scale, in INT4. Rounding may enlarge it to 8 × 127."""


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
    """Of the matrices that are not `INT4`, by names such as `layers.3.kv` and `head`."""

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
        return sizes | {"head.tiles": self.head.size_bytes}

    @property
    def mean_bits(self) -> float:
        """Of a weight in DDR, with its share of a sub-scale."""
        matrices = [self.head, *(it for layer in self.layers for it in layer.matrices.values())]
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
