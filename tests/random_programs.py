"""Seeded random valid programs with their memory images, for comparing two devices.

    case = random_case(hardware, seed)
    assert_same(case.run(one_device), case.run(another))

A program starts by loading all the L2 that it uses and ends by storing it, and matmuls turn its
group exponents into numbers. So DDR shows all that it did, whatever L2 held before.
"""

from dataclasses import dataclass

import numpy as np

from twinmac.compiler.assembler import Assembler
from twinmac.compiler.expression import FIRST_ROW, POSITION, Run, Runs
from twinmac.spec import isa
from twinmac.spec.instruction import PLAIN_ARGUMENTS
from twinmac.spec.isa import (
    MatmulFlags,
    Opcode,
    Operand,
    Output,
    Result,
    Role,
    StoreFlags,
    VectorFlags,
    WeightCode,
)
from twinmac.spec.layout import BLOCK, GROUP, LANES, LINE_BYTES, WORD_BYTES, ceil_div, round_up
from twinmac.spec.numbers import BF16_ONE, to_bf16
from twinmac.spec.program import Program
from twinmac.spec.weights import INT4, WEIGHT_FORMATS

MAX_WORDS = 8192
SCRATCH_BYTES = 32 * 1024
PROBE_ROWS = isa.BLOCK_WORDS[Output.RAW] // 2
PROBE_WORDS = PROBE_ROWS * isa.BLOCK_WORDS[Output.RAW]
MOST_ROUNDS, TERMS = 4, 20
LISTS_AT = PLAIN_ARGUMENTS + 8 + MOST_ROUNDS * PLAIN_ARGUMENTS
EDGES = np.array([0, 1, 0x7F, 0x80, 0x81, 0xFF, 0x3F00, 0x3F80, 0x7F7E, 0x7F7F, 0x7F80, 0x7FFF])
"""BF16 magnitudes on either side of each special case."""


@dataclass(frozen=True)
class Case:
    program: Program
    arguments: list[int]
    constants: dict[int, np.ndarray]
    """Segments that the program only reads."""
    variables: dict[int, np.ndarray]
    """Segments that it writes, as they start."""

    def load(self, device):
        for segment, contents in self.constants.items():
            device.attach(segment, contents)
        for segment, contents in self.variables.items():
            device.allocate(segment, contents.size)
            device.write(segment, 0, contents)

    def results(self, device):
        return {segment: device.read(segment, 0, v.size) for segment, v in self.variables.items()}

    def run(self, device):
        """What the program leaves in the segments that it writes."""
        self.load(device)
        device.run(self.program, self.arguments)
        return self.results(device)


def assert_same(results, expected):
    for segment, contents in expected.items():
        np.testing.assert_array_equal(results[segment], contents, f"segment {segment}")


def random_case(hardware, seed, *, opcodes=tuple(Opcode), steps=16, noise=None):
    """About `steps` instructions of `opcodes`, between the loads, stores and matmuls of the frame.

    Data is any bit pattern with `noise`, and well scaled without. By default odd seeds have noise.
    """
    generator = _Generator(hardware, seed, opcodes, seed % 2 if noise is None else noise)
    for _ in range(steps):
        generator.step()
    return generator.finish()


class _Generator:
    """Its `*_reg` fields count from the start of a window of L2, which `finish` places."""

    def __init__(self, hardware, seed, opcodes, noise):
        self.hardware, self.opcodes, self.noise = hardware, list(opcodes), noise
        self.rng = np.random.default_rng(seed)
        self.constant, self.scratch, self.result = self.rng.permutation(isa.SEGMENTS)[:3].tolist()
        self.constants = bytearray(self.rng.bytes(LINE_BYTES * self.between(0, 70)))
        self.window = self.values(MAX_WORDS * LANES).reshape(MAX_WORDS, LANES)
        self.used_words = PROBE_WORDS
        self.written = []  # the first word of each result, and whether that is BF16
        self.operands = []  # the words of the instruction being made
        self.quantised = []
        self.instructions = []
        self.lists_at, self.lists = LISTS_AT + self.choose([0, 0, 100, 3000]), []

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def chance(self, probability):
        return self.rng.random() < probability

    def choose(self, options):
        return options[self.between(0, len(options) - 1)]

    def count(self, most):
        """Mostly small, and often at either limit."""
        return self.choose([1, most, self.between(1, min(most, 4)), self.between(1, most)])

    def flags(self, *members):
        return sum(member for member in members if self.chance(0.5))

    def values(self, count, scale=1.0):
        """BF16 patterns."""
        rng = self.rng
        if not self.noise:
            outliers = 2.0 ** rng.integers(-5, 4, ceil_div(count, GROUP)).repeat(GROUP)[:count]
            return to_bf16(scale * rng.normal(size=count) * outliers)
        centre = self.choose([2, 64, 127, 190, 252, self.between(0, 255)])
        band = np.clip(centre + rng.integers(-5, 5, count), 0, 255) << 7 | rng.integers(
            0, 128, count
        )
        magnitudes = self.choose([band, band, rng.integers(0, 1 << 15, count)])
        magnitudes = np.where(rng.random(count) < 0.02, rng.choice(EDGES, count), magnitudes)
        negative = rng.random(count) < self.choose([0, 0.5, 0.5, 1])
        return (magnitudes | negative << 15).astype(np.uint16)

    def scalar(self, usual):
        return usual if self.chance(0.5) else int(self.values(1)[0])

    def integers(self, size_bytes):
        """Any bytes. With noise, sometimes only those that make the largest sums."""
        if self.noise and self.chance(0.2):
            return np.full(size_bytes, self.choose([0x77, 0x78, 0x7F, 0x80, 0x88]), np.uint8)
        return self.rng.integers(0, 256, size_bytes, np.uint8)

    def place(self, words, earlier):
        """Words apart from the instruction's other operands, and whether they are unused so far."""
        reg = self.choose(earlier) if earlier else self.used_words + self.between(0, 3)
        while reg + words > MAX_WORDS or any(
            reg < taken.stop and taken.start < reg + words for taken in self.operands
        ):
            reg = self.between(PROBE_WORDS, min(self.used_words, MAX_WORDS - words))
        fresh, self.used_words = reg >= self.used_words, max(self.used_words, reg + words)
        self.operands.append(range(reg, reg + words))
        return reg, fresh

    def source(self, words, *, bf16=True, scale=1.0):
        """An earlier result, or new data."""
        earlier = [reg for reg, kind in self.written[-6:] if kind == bf16 or self.noise]
        reg, fresh = self.place(words, earlier if self.chance(0.4) else [])
        if fresh:
            size = words * LANES
            data = self.values(size, scale) if bf16 else self.integers(2 * size).view(np.uint16)
            self.window[reg : reg + words] = data.reshape(words, LANES)
        return reg

    def destination(self, words, *, bf16=True):
        """Mostly new words, so that few results are lost."""
        earlier = [reg for reg, _ in self.written[-4:]]
        reg, _ = self.place(words, earlier if self.chance(0.15) else [])
        self.written.append((reg, bf16))
        return reg

    def strides(self, outer, inner, size, unit=1):
        """The strides of rows that do not overlap, nested either way round, and their extent."""
        near = round_up(size, unit) + unit * self.choose([0, 0, 1, 2])
        swap = self.chance(0.3)
        far = near * (outer if swap else inner) + unit * self.choose([0, 1, 3])
        pitch, step = (near, far) if swap else (far, near)
        return pitch, step, (outer - 1) * pitch + (inner - 1) * step + size

    def ddr_source(self, lines):
        """What stores may have written, or new constants."""
        size_bytes = LINE_BYTES * lines
        if size_bytes <= SCRATCH_BYTES and self.chance(0.3):
            offset = LINE_BYTES * self.between(0, SCRATCH_BYTES // LINE_BYTES - lines)
            return {"segment": self.scratch, "ddr_offset": offset}
        return self.add_constants(self.integers(size_bytes))

    def add_constants(self, data):
        offset = len(self.constants)
        self.constants += data.tobytes()
        return {"segment": self.constant, "ddr_offset": offset}

    def add_list(self, entries):
        self.lists.append(entries)
        return self.lists_at + sum(map(len, self.lists[:-1]))

    def listed(self, count, paired=False):
        """Perhaps a list for an axis. Gives its fields, and how many indices the axis may take."""
        if self.chance(0.5):
            return {}, count
        entries = ceil_div(count, 1 + paired)
        limit = entries + self.between(0, 2)
        order = self.rng.permutation(limit)[:entries].tolist()
        at = self.add_list(sorted(order) if self.chance(0.4) else order)
        return {"list_at": at, "list_limit": limit}, limit * (1 + paired)

    def loop(self):
        """Its body works on what the round before left, and the rounds differ by their lists."""
        start, others = len(self.instructions), [it for it in self.opcodes if it != Opcode.LOOP]
        for _ in range(self.between(1, 4)):
            self.step(others)
        self.instructions[start:] = [(Opcode.LOOP, self.instructions[start:])]

    def step(self, opcodes=None):
        opcode, self.operands = self.choose(opcodes or self.opcodes), []
        takers = [each for each in self.opcodes if each in isa.VECTOR_OPS]
        engines = [each for each in self.opcodes if isa.FORMATS[each] is isa.MATMUL]
        if opcode == Opcode.LOOP:
            self.loop()
        elif opcode == Opcode.LOAD:
            self.load()
        elif opcode == Opcode.STORE:
            self.store()
        elif opcode in takers:
            self.vector(opcode)
        elif takers and self.chance(0.25):
            self.vector(self.choose(takers), engine_values=BLOCK * self.matmul(opcode, to_sfu=True))
        else:
            self.matmul(opcode)
            if len(engines) > 1 and self.chance(0.5):
                # Sharing no operand with the first, the other engine can work beside it.
                self.matmul(Opcode.GEMV if opcode == Opcode.GEMM else Opcode.GEMM)

    def load(self):
        planes, rows, lines = self.count(3), self.count(5), self.count(20)
        ddr_plane, ddr_pitch = self.between(0, 30), self.choose([lines, self.between(0, lines + 3)])
        plane, pitch, words = self.strides(planes, rows, 2 * lines)
        fields, indices = self.listed(rows)
        fields |= self.ddr_source((planes - 1) * ddr_plane + (indices - 1) * ddr_pitch + lines)
        fields |= {"more_planes": planes - 1, "rows": rows, "lines": lines}
        fields |= {"ddr_plane_lines": ddr_plane, "ddr_pitch_lines": ddr_pitch}
        fields |= {"dest_plane": plane, "dest_pitch": pitch}
        fields["dest_reg"] = self.destination(words, bf16=False)
        self.instructions.append((Opcode.LOAD, fields))

    def store(self):
        scalar, planes, rows = self.chance(0.3), self.count(3), self.count(5)
        row_bytes, unit = (2, 2) if scalar else (self.choose([self.count(600), 32, 64]), WORD_BYTES)
        fields, indices = self.listed(rows)
        ddr_plane, ddr_pitch, size_bytes = self.strides(planes, indices, row_bytes, unit)
        plane, pitch, words = self.strides(planes, rows, ceil_div(row_bytes, WORD_BYTES))
        offset = unit * self.between(0, (SCRATCH_BYTES - size_bytes) // unit)
        fields |= {"flags": StoreFlags.scalar * scalar, "segment": self.scratch}
        fields |= {"planes": planes, "rows": rows, "row_bytes": row_bytes, "ddr_offset": offset}
        fields |= {"ddr_plane_bytes": ddr_plane, "ddr_pitch_bytes": ddr_pitch}
        fields |= {"src_reg": self.source(words), "src_plane": plane, "src_pitch": pitch}
        self.instructions.append((Opcode.STORE, fields))

    def matmul(self, opcode, to_sfu=False):
        """Returns its blocks."""
        rows = 1 if to_sfu else self.count(self.hardware.max_rows(opcode))
        outputs = [Output.BF16, *Output] if rows <= 64 else [Output.INT8]
        output, weights = (
            Output.BF16 if to_sfu else self.choose(outputs),
            self.choose([*WeightCode]),
        )
        block_words = isa.BLOCK_WORDS[output]
        blocks = self.count(min(max(512 // (rows * block_words), 1), 5))
        groups = self.count(min(256 // rows, 12))
        paired = weights == WeightCode.VALUES
        listed, indices = self.listed(groups if paired else blocks, paired)
        axes = (blocks, indices) if paired else (indices, groups)
        block_stride, group_stride, lines = self.strides(*axes, WEIGHT_FORMATS[weights].lines)
        src_pitch, _, src_words = self.strides(rows, 1, groups)
        dest_pitch, _, dest_words = self.strides(rows, 1, blocks * block_words)
        f = MatmulFlags
        flags = self.flags(f.w_scale, f.a_scale, f.bias, f.findemax, f.settled) | f.to_sfu * to_sfu
        if not self.noise and self.chance(0.6):
            flags |= f.w_scale | f.a_scale
        cores = self.between(1, self.hardware.gemv.cores)

        fields = {"flags": flags, "weights": weights, "output": output, **self.ddr_source(lines)}
        fields |= {"rows": rows, "blocks": blocks, "groups": groups, **listed}
        fields |= {"block_stride_lines": block_stride, "group_stride_lines": group_stride}
        fields |= {"src_pitch": src_pitch, "dest_pitch": dest_pitch}
        fields |= {"parallel_lane": cores | self.flags(isa.HEAD_PARALLEL), **self.requantiser()}
        fields["src_reg"] = self.source(src_words, bf16=False)
        if flags & f.w_scale:
            fields["w_scale_reg"] = self.source(4 * blocks, scale=2**-10)
        if flags & f.a_scale:
            fields["a_scale_reg"] = self.source(rows, scale=2**-7)
        if flags & f.bias:
            fields["bias_reg"] = self.source(4 * blocks)
        if not to_sfu:
            fields["dest_reg"] = self.destination(dest_words, bf16=output == Output.BF16)
        if flags & f.findemax:
            fields["e_max_reg"] = self.destination(rows)
        self.instructions.append((opcode, fields))
        return blocks

    def requantiser(self):
        if self.noise:
            shift = self.choose([self.between(0, 255), self.between(-20, 8)])
            s, r = self.between(0, 2**18), self.between(0, 2**21) >> self.between(0, 16)
        else:
            shift, s, r = self.between(-4, 10), self.between(-8192, 8192), self.between(-9, 9) << 14
        return {"requant_shift": shift % 2**8, "requant_s": s % 2**18, "requant_r": r % 2**21}

    def vector(self, opcode, engine_values=0):
        kind, f = isa.VECTOR_OPS[opcode], VectorFlags
        tokens, heads = (1, 1) if engine_values else (self.count(6), self.count(3))
        longest = min(2000 // (tokens * heads), 700)
        length = engine_values or self.choose([self.count(longest), 16, 32, 64])
        packs = kind.result == Result.INT8
        read = 2 * ceil_div(length, GROUP) if packs else ceil_div(length, LANES)
        written = read // 2 if packs else read
        flags = self.flags(f.row_result, f.causal, f.swap_pairs, f.tree)
        flags |= f.from_engine * bool(engine_values) | f.row_result * (kind.result == Result.NONE)
        flags |= f.row_result * (opcode == Opcode.CVO_EXP_SCALE)
        operand = self.choose([*Operand][: 2 if kind.role == Role.REFERENCE else 3])
        fields = {"flags": flags, "operand": operand, "tokens": tokens, "heads": heads}
        fields |= {"length": length, "visible": self.between(0, length + 2)}
        fields |= {"window": self.choose([0, self.count(length + 2)]), "addend": self.scalar(0)}
        fields |= {"immediate": int(self.values(1, 8)[0]), "row_factor": self.scalar(BF16_ONE)}
        if flags & f.tree:
            masks = self.rng.integers(0, 2**32, (self.between(1, 3), tokens))
            fields["list_at"] = self.add_list(np.bitwise_and.reduce(masks).tolist())

        def lay_out(name, words, allocate, shared=False):
            pitch, step, extent = self.strides(tokens, heads, words)
            if shared:
                pitch, step = pitch * self.chance(0.7), step * self.chance(0.7)
            reg = allocate(extent)
            fields.update({f"{name}_reg": reg, f"{name}_pitch": pitch, f"{name}_step": step})
            return range(reg, reg + extent)

        source = None if engine_values else lay_out("src", read, self.source)
        if operand != Operand.IMMEDIATE:
            words, scale = read if operand == Operand.MATRIX else 1, 16 if packs else 1
            lay_out("b", words, lambda extent: self.source(extent, scale=scale), shared=True)
        if source and kind.role == Role.REFERENCE and self.chance(0.6):
            self.find_reference(fields, source)
        if kind.result != Result.NONE:
            if source and self.chance(0.2):
                dest = source
                fields |= {f"dest_{x}": fields[f"src_{x}"] for x in ("reg", "pitch", "step")}
            else:
                dest = lay_out("dest", written, lambda n: self.destination(n, bf16=not packs))
            if opcode == Opcode.CVO_QUANT:
                self.quantised.append(dest)
        if flags & f.row_result:
            lay_out("row", 1, self.destination)
        self.instructions.append((opcode, fields))

    def find_reference(self, fields, source):
        """Make `b` the largest magnitude that the source started with, as a model's nearly is."""
        largest = (self.window[source.start : source.stop] & 0x7FFF).max()
        fields["immediate"] = int(largest)
        if fields["operand"] == Operand.ROW:
            b = self.operands[-1]
            self.window[b.start : b.stop, 0] = largest

    def probe_exponents(self, offset):
        """Store a product of each word that `CVO_QUANT` wrote. Returns the next free offset."""
        only_gemm = Opcode.GEMM in self.opcodes and Opcode.GEMV not in self.opcodes
        tile = self.add_constants(self.rng.integers(0, 256, INT4.unit_bytes, np.uint8))
        for words in self.quantised:
            groups = ceil_div(len(words), PROBE_ROWS)
            rows = ceil_div(len(words), groups)
            probe = {"rows": rows, "blocks": 1, "groups": groups, "parallel_lane": 1, **tile}
            probe |= {"src_reg": words.stop - rows * groups, "src_pitch": groups}
            if probe["src_reg"] < PROBE_WORDS:
                probe["src_reg"] = words.start
            probe |= {"output": Output.RAW, "dest_reg": 0, "dest_pitch": PROBE_WORDS // PROBE_ROWS}
            self.instructions.append((Opcode.GEMM if only_gemm else Opcode.GEMV, probe))
            offset = self.store_window(PROBE_WORDS, offset)
        return offset

    def store_window(self, words, offset):
        fields = {"segment": self.result, "ddr_offset": offset, "planes": 1, "rows": 1}
        fields |= {"row_bytes": WORD_BYTES * words, "src_reg": 0}
        self.instructions.append((Opcode.STORE, fields))
        return offset + WORD_BYTES * words

    def finish(self):
        words = min(round_up(self.used_words + PROBE_ROWS, 2), MAX_WORDS)
        result_bytes = self.probe_exponents(self.store_window(words, 0))
        load = {"rows": 1, "lines": words // 2, "dest_reg": 0}
        load |= self.add_constants(self.window[:words])
        constants = {self.constant: np.frombuffer(bytes(self.constants), np.uint8)}
        sizes = {self.scratch: SCRATCH_BYTES, self.result: result_bytes}
        variables = {key: self.rng.integers(0, 256, size, np.uint8) for key, size in sizes.items()}

        spare = self.hardware.memory.l2_words - words
        base, position = self.choose([0, spare, self.between(0, spare)]), self.between(1, 1000)
        factors = self.rng.integers(-(10**6), 10**6, TERMS).tolist()
        runs = Runs(start=position, end=position + 1)
        assembler = Assembler(self.hardware, runs, sizes | {self.constant: len(self.constants)})
        frame = self.between(0, 8)

        def emit(opcode, fields, in_loop=False):
            form = isa.FORMATS[opcode]
            for field in form.offsets:
                if field.name.endswith("_reg"):  # An unused one may point anywhere.
                    used = field.name in fields
                    fields[field.name] = (
                        base + fields[field.name] if used else self.between(0, 65535)
                    )
            for field in form.dynamic:
                if field.name == "list_at" and in_loop and field.name in fields:
                    fields[field.name] += FIRST_ROW * (len(entries) // 2)
                elif self.chance(0.3):
                    wrapped = (POSITION - position) * self.choose(factors)
                    fields[field.name] = fields.get(field.name, 0) + wrapped
            assembler.emit(opcode, **fields)

        # Odd rounds take their lists from a second copy, in which the order of each is turned.
        entries = [it for step in (1, -1) for each in self.lists for it in each[::step]]
        rounds = Runs(start=position, end=position + 1, batch_rows=2)
        for opcode, fields in [(Opcode.LOAD, load), *self.instructions]:
            if opcode != Opcode.LOOP:
                emit(opcode, fields)
                continue
            with assembler.loop(POSITION - position + self.count(MOST_ROUNDS), rounds, frame):
                for each in fields:
                    emit(*each, in_loop=True)
        routine = assembler.routine()
        plain = routine.arguments(position)
        arguments = plain + [0] * (PLAIN_ARGUMENTS - 1 + frame - len(plain))
        for number in range(MOST_ROUNDS * bool(routine.rounds.terms)):
            arguments += routine.rounds.values(Run(1, position, row=number % 2))
        arguments += [0] * (self.lists_at - 1 - len(arguments)) + entries
        return Case(routine.program, arguments, constants, variables)
