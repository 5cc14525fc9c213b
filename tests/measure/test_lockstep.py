import numpy as np
import pytest

from tests.compiler.harness import batch
from twinmac.measure.lockstep import MismatchError, run_in_lock_step
from twinmac.runtime.model import Model
from twinmac.spec.instruction import INSTRUCTION_BYTES
from twinmac.spec.isa import FORMATS, Opcode
from twinmac.spec.program import Program
from twinmac.spec.table import flatten

PROMPT = list(range(10, 50))


def plant_fault(model, shape, opcode, layer, field, only_once=False):
    """Make the device misread one field of a layer's first such instruction. Returns its number."""
    device, (right, arguments) = model.device_runner.device, model.compiled.prepare(batch(*shape))
    healthy, faults = device.prepare, []

    def find(program):
        pairs = zip(program.code[::INSTRUCTION_BYTES], program.labels, strict=False)
        return [i for i, (it, label) in enumerate(pairs) if (it, label.layer) == (opcode, layer)]

    def prepare(program, *rest):
        is_target = program.labels in (right.labels, flatten(right, arguments).labels)
        if is_target and find(program) and not (only_once and faults):
            faults.append(code := bytearray(program.code))
            np.frombuffer(code, FORMATS[opcode].dtype)[field][find(program)[0]] += 2
            program = Program(bytes(code), program.hardware_hash)
        return healthy(program, *rest)

    device.prepare = prepare
    return find(right)[0]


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
    index = plant_fault(model, shape, opcode, layer, field)
    with pytest.raises(MismatchError, match=rf"instruction {index} \(layer {layer} ") as caught:
        run_in_lock_step(model, PROMPT, 2)
    assert f"{shape[0]} pass" in str(caught.value)
    assert opcode.name in str(caught.value)


def test_a_fault_that_does_not_recur_is_still_reported(model):
    plant_fault(model, ("gemm", 40, 0, "last"), Opcode.GEMM, 0, "w_scale_reg", only_once=True)
    with pytest.raises(MismatchError, match=r"not when it is run again.*layers\.0\.attn\.state"):
        run_in_lock_step(model, PROMPT, 2)


def test_the_search_also_works_on_the_rtl(converted):
    with Model(converted, "rtl", "tiny", context=64) as model:
        index = plant_fault(model, ("gemv", 1, 3, "last"), Opcode.CVO_EXP_SCALE, 1, "src_reg")
        with pytest.raises(MismatchError, match=f"instruction {index} "):
            run_in_lock_step(model, PROMPT[:3], 1)
