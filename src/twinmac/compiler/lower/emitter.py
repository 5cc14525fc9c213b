"""Instructions, written in terms of buffers in L2 and symbols in DDR."""

from functools import cache
from typing import NamedTuple

from twinmac.compiler.assembler import Assembler
from twinmac.compiler.expression import Value
from twinmac.compiler.memory.l2 import L2Rows
from twinmac.spec.isa import MatmulFlags, Opcode, Operand, VectorFlags
from twinmac.spec.layout import BLOCK, LINE_BYTES, round_up
from twinmac.spec.numbers import to_bf16
from twinmac.spec.program import Label
from twinmac.spec.weights import WeightFormat


class DdrRef(NamedTuple):
    """So many bytes after one of the assembler's symbols."""

    symbol: str
    offset: Value = 0

    def after(self, size_bytes: Value) -> "DdrRef":
        return DdrRef(self.symbol, self.offset + size_bytes)


class Listed(NamedTuple):
    """A list in the argument registers, and the number that its entries lie below."""

    list_at: Value
    list_limit: int


class MatmulWeights(NamedTuple):
    """The units that a matmul reads from DDR."""

    start: DdrRef
    format: WeightFormat
    blocks: Value
    groups: Value
    block_stride_lines: int
    group_stride_lines: int

    @staticmethod
    def of_matrix(
        start: DdrRef, form: WeightFormat, groups: int, first: int, blocks: int
    ) -> "MatmulWeights":
        """Some blocks of a matrix that lies block by block."""
        start = start.after(first * groups * form.unit_bytes)
        return MatmulWeights(start, form, blocks, groups, groups * form.lines, form.lines)


@cache
def _bf16(value: float) -> int:
    return int(to_bf16(value))


class Emitter:
    """Emits instructions that work on `tokens` tokens, under the label that `step` last set."""

    def __init__(self, assembler: Assembler, engine: Opcode, tokens: Value) -> None:
        self.assembler = assembler
        self.engine = engine
        self.tokens = tokens
        self.label = Label("")

    def step(self, name: str) -> None:
        self.label = self.label._replace(step=name)

    def emit(self, opcode: Opcode, ddr: DdrRef | None, **fields: Value) -> None:
        if ddr:
            fields["ddr_offset"] = ddr.offset
        self.assembler.emit(opcode, label=self.label, symbol=ddr.symbol if ddr else None, **fields)

    def vector(
        self,
        opcode: Opcode,
        a: L2Rows,
        b: L2Rows | float = 0.0,
        *,
        to: L2Rows | None = None,
        row: L2Rows | None = None,
        factor: float = 1.0,
        addend: float = 0.0,
        flags: int = 0,
        **fields: Value,
    ) -> None:
        """`a` gives the shape. `y` goes to `to`, and the row result times `factor` to `row`."""
        matrix = b if isinstance(b, L2Rows) else None
        places: dict[str, Value] = {}
        for name, rows in {"src": a, "b": matrix, "dest": to, "row": row}.items():
            if rows:
                places |= {f"{name}_reg": rows.reg, f"{name}_pitch": rows.pitch}
                places[f"{name}_step"] = rows.step
        if isinstance(b, L2Rows):
            places["operand"] = Operand.ROW if b.length == 1 else Operand.MATRIX
        else:
            places["immediate"] = _bf16(b)
        if row:
            flags |= VectorFlags.row_result
            places["row_factor"] = _bf16(factor)
        shape = {"tokens": self.tokens, "heads": a.heads, "length": a.length}
        self.emit(opcode, None, flags=flags, addend=_bf16(addend), **shape | places | fields)

    def matmul(
        self,
        weights: MatmulWeights,
        a: L2Rows,
        to: L2Rows | None,
        *,
        token_scales: L2Rows | None = None,
        channel_scales: L2Rows | None = None,
        biases: L2Rows | None = None,
        peaks: L2Rows | None = None,
        flags: int = 0,
        **fields: Value,
    ) -> None:
        """The result goes down the direct FIFO if `to` is `None`."""
        for flag, name, rows in (
            (MatmulFlags.a_scale, "a_scale_reg", token_scales),
            (MatmulFlags.w_scale, "w_scale_reg", channel_scales),
            (MatmulFlags.bias, "bias_reg", biases),
            (MatmulFlags.findemax, "e_max_reg", peaks),
        ):
            if rows:
                flags |= flag
                fields[name] = rows.reg
        if to:
            fields |= {"dest_reg": to.reg, "dest_pitch": to.pitch}
        if self.engine == Opcode.GEMV:
            fields["parallel_lane"] = self.assembler.hardware.gemv.cores
        self.emit(
            self.engine,
            weights.start,
            flags=flags if to else flags | MatmulFlags.to_sfu,
            weights=weights.format.code,
            blocks=weights.blocks,
            groups=weights.groups,
            block_stride_lines=weights.block_stride_lines,
            group_stride_lines=weights.group_stride_lines,
            src_reg=a.reg,
            src_pitch=a.pitch,
            **{"rows": self.tokens} | fields,
        )

    def load(
        self,
        source: DdrRef,
        to: L2Rows,
        rows: Value,
        lines: Value,
        pitch_bytes: int = 0,
        **fields: Value,
    ) -> None:
        self.emit(
            Opcode.LOAD,
            source,
            rows=rows,
            lines=lines,
            ddr_pitch_lines=pitch_bytes // LINE_BYTES,
            dest_reg=to.reg,
            dest_pitch=to.pitch,
            **fields,
        )

    def load_vector(self, source: DdrRef, to: L2Rows, length: int) -> None:
        """`length` BF16 values, a multiple of 32."""
        self.load(source, to, 1, 2 * length // LINE_BYTES)

    def load_rows(
        self, table: DdrRef, first: Value, row_bytes: int, to: L2Rows, length: int | None = None
    ) -> None:
        """A row for each token from row `first` of a table on, or `length` BF16 values of it."""
        size_bytes = 2 * round_up(length, BLOCK) if length else row_bytes
        self.load(
            table.after(first * row_bytes), to, self.tokens, size_bytes // LINE_BYTES, row_bytes
        )

    def gather_rows(self, table: DdrRef, indices: Listed, row_bytes: int, to: L2Rows) -> None:
        """For each token, the row of a table that a list names."""
        self.load(table, to, self.tokens, row_bytes // LINE_BYTES, row_bytes, **indices._asdict())

    def store(
        self,
        source: L2Rows,
        target: DdrRef,
        row_bytes: int,
        pitch_bytes: int,
        plane_bytes: int = 0,
        **fields: Value,
    ) -> None:
        """Each of `source`'s heads is a plane, with a row for each token."""
        self.emit(
            Opcode.STORE,
            target,
            row_bytes=row_bytes,
            ddr_plane_bytes=plane_bytes,
            ddr_pitch_bytes=pitch_bytes,
            planes=source.heads,
            src_reg=source.reg,
            src_plane=source.step,
            src_pitch=source.pitch,
            **{"rows": self.tokens} | fields,
        )
