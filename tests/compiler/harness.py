"""Run a compiled model on a device whose memory is full of noise."""

import numpy as np

from twinmac.compiler.batches import Batch, plan_batches
from twinmac.compiler.checks import check_instructions, check_order, check_segments
from twinmac.compiler.footprints import Extents, required_waits
from twinmac.compiler.matmul import RESULTS
from twinmac.compiler.memory.ddr import EXCHANGE, STATE
from twinmac.compiler.model import CompiledModel
from twinmac.devices.backends import ModelledDevice
from twinmac.models.rows import text_rows
from twinmac.runtime.runner import DeviceRunner
from twinmac.spec.table import decode


def batch(engine, tokens, position, logits):
    return Batch(engine, text_rows([0] * tokens, position, logits))


def segment_bytes(model):
    return {segment.number: segment.size_bytes for segment in model.ddr.segments}


def check_run(program, arguments, hardware, sizes=None):
    """The assembler's checks, on one run of a program that is already encoded."""
    program.require_loadable(hardware.hash)
    table = decode(program, arguments)
    places = check_instructions(table, hardware)
    check_order(table, required_waits(Extents.between(places, places, table), table))
    if sizes is not None:
        check_segments(table, places, sizes)


def run_rows(runner, rows, engine=None):
    """The logits of a pass."""
    batches = plan_batches(rows, runner.max_tokens, engine)
    return np.concatenate([runner.run(each).logits.values() for each in batches])


class Harness:
    def __init__(self, converted, hardware, context, seed=0, pages=None):
        self.model = CompiledModel(converted.graph, hardware, context, pages)
        self.device = device = ModelledDevice(hardware)
        self.runner = DeviceRunner(converted, self.model, device)
        rng = np.random.default_rng(seed)
        for segment in self.model.ddr.segments:
            if segment.name in (STATE, EXCHANGE):
                device.write(segment.number, 0, rng.integers(0, 256, segment.size_bytes, np.uint8))
        device.l2[:] = rng.integers(0, 256, device.l2.shape, np.uint8)
        device.exponents[:] = rng.integers(0, 8, device.exponents.shape, np.uint8)
        healthy = device.prepare
        device.prepare = lambda code, args, trace: healthy(self.rewrite(code, args), args, trace)

    def rewrite(self, program, arguments):
        return program

    def run(self, ids, position, engine="gemm", logits="all"):
        rows = text_rows(ids, position, logits, is_long=self.model.context > self.runner.long_from)
        return self.runner.run(Batch(engine, rows)).logits.values()

    def logits(self, ids, sizes=(), engine="gemm"):
        """In batches of `sizes` while they last, and then in the largest that fit."""
        parts, position, sizes = [], 0, iter(sizes)
        while position < len(ids):
            most = 1 if engine == "gemv" else self.model.max_tokens(position)
            batch = ids[position : position + min(next(sizes, most), most)]
            parts.append(self.run(batch, position, engine))
            position += len(batch)
        return np.concatenate(parts)


def run_product(device, compiled, a, w):
    """The values, and the clocks that they took."""
    for segment, contents in compiled.inputs(a, w).items():
        device.attach(segment, contents)
    device.allocate(RESULTS, compiled.result_bytes)
    cycles = sum(device.run(program).cycles for program in compiled.programs)
    return compiled.values(device.read(RESULTS, 0, compiled.result_bytes)), cycles
