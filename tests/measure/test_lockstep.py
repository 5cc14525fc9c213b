import numpy as np
import pytest

from tests.compiler.harness import batch
from twinmac.measure.lockstep import MismatchError, run_in_lock_step
from twinmac.runtime.model import Model
from twinmac.spec.instruction import INSTRUCTION_BYTES
from twinmac.spec.isa import FORMATS, Opcode
from twinmac.spec.program import Program

PROMPT = list(range(10, 50))


def plant_fault(model, right, index, field, only_once=False):
    """Make the model's device read one field of one instruction wrongly."""
    device, place = model.device_runner.device, slice(index * 64, (index + 1) * 64)
    code = bytearray(right.code)
    np.frombuffer(code, FORMATS[Opcode(code[place][0])].dtype)[field][index] += 2
    healthy, faults = device.prepare, []

    def prepare(program, *rest):
        if program.code[place] == right.code[place] and not (only_once and faults):
            faults.append(index)
            program = Program(bytes(code[: len(program.code)]), program.hardware_hash)
        return healthy(program, *rest)

    device.prepare = prepare


def find(right, opcode, layer):
    opcodes = right.code[::INSTRUCTION_BYTES]
    return next(i for i, it in enumerate(right.labels) if (opcodes[i], it.layer) == (opcode, layer))


@pytest.mark.parametrize(
    ("shape", "opcode", "layer", "field"),
    [
        (("gemm", 40, 0, "last"), Opcode.GEMM, 1, "w_scale_reg"),
        (("gemm", 40, 0, "last"), Opcode.STORE, 0, "src_reg"),
        (("gemv", 1, 40, "last"), Opcode.CVO_EXP_SCALE, 1, "src_reg"),
        (("gemv", 1, 40, "last"), Opcode.CVO_SILU, 0, "b_reg"),
    ],
)
def test_a_planted_fault_is_traced_to_its_instruction(model, shape, opcode, layer, field):
    right, _ = model.compiled.prepare(batch(*shape))
    index = find(right, opcode, layer)
    plant_fault(model, right, index, field)
    with pytest.raises(MismatchError, match=rf"instruction {index} \(layer {layer} ") as caught:
        run_in_lock_step(model, PROMPT, 2)
    assert f"{shape[0]} pass" in str(caught.value)
    assert opcode.name in str(caught.value)


def test_a_fault_that_does_not_recur_is_still_reported(model):
    right, _ = model.compiled.prepare(batch("gemm", 40, 0, "last"))
    plant_fault(model, right, find(right, Opcode.GEMM, 0), "w_scale_reg", only_once=True)
    with pytest.raises(MismatchError, match=r"not when it is run again.*layers\.0\.attn\.state"):
        run_in_lock_step(model, PROMPT, 2)


def test_the_search_also_works_on_the_rtl(converted):
    with Model(converted, "rtl", "tiny", context=64) as model:
        right, _ = model.compiled.prepare(batch("gemv", 1, 3, "last"))
        index = find(right, Opcode.CVO_EXP_SCALE, 1)
        plant_fault(model, right, index, "src_reg")
        with pytest.raises(MismatchError, match=f"instruction {index} "):
            run_in_lock_step(model, PROMPT[:3], 1)
